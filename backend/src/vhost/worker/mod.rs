//! The worker of a vhost-user connection.
//!
//! Four kinds of thread run here: the main one takes the keeper's commands, one answers vhost-user
//! messages, one serves the queues, and one syncs.

mod backend;
mod commands;
mod device;
mod queues;
mod syncer;
mod timer;

use std::fs::File;
use std::os::fd::OwnedFd;

use snapblk_cache::Result;
use snapblk_cache::model::id::RecordId;

use self::backend::VhostUser;
use crate::Options;
use crate::disk::driver::Loader;
use crate::vhost::virtio::inflight::Record;
use crate::worker::KeeperChannel;

/// Serves one VMM's connection until the keeper has gone.
pub fn serve(
    keeper: &KeeperChannel,
    disk: RecordId,
    options: Options,
    files: Vec<File>,
) -> Result<()> {
    let (startup, [listener, inflight]) = keeper.start_up(options, files)?;
    let front_end = VhostUser {
        disk,
        listener: OwnedFd::from(listener).into(),
        inflight: Record::map(&inflight)?,
    };
    let loader = if keeper.notices.keeper_is_revision_0() {
        Loader::for_revision_0_keeper()
    } else {
        Loader::default()
    };
    keeper.serve(front_end, startup, loader)
}
