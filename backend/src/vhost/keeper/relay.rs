//! Lends a VMM's connection to one worker after another, each through a relay of its own.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use snapblk_cache::ipc::socket::{self, Socket};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::{Code, Result};

use super::session::Session;
use crate::Options;
use crate::keeper::{Connection, Opening, START_TIMEOUT};
use crate::worker::protocol::Command;

/// The VMM that is attached.
pub struct Vmm {
    pub session: Session,
    pub disk: RecordId,
    /// Where a relay's socket has its name for a moment.
    pub relay_path: PathBuf,
}

impl Connection for Vmm {
    /// The keeper's end of the relay, over which it passes vhost-user messages to the worker.
    type Handover = UnixStream;

    const TAKES_REVISION_0: bool = true;

    /// `vhost-user-backend` takes its connection only from a listener. So the worker gets one that has
    /// ours waiting on it, and no name by which anyone else could connect.
    fn open_for_worker(&self, options: Options) -> Result<(Opening, UnixStream)> {
        // Dropping this removes the socket's name.
        let bound = Socket::bind(&self.relay_path)?;
        let Some(relay) = socket::connect(&self.relay_path)? else {
            return Err(Code::Failed.error(format!("{} vanished", self.relay_path.display())));
        };
        relay.set_read_timeout(Some(START_TIMEOUT))?;

        let opening = Opening {
            command: Command::Start {
                disk: self.disk,
                options,
            },
            connection: bound.listener.try_clone()?.into(),
            inflight: self.session.inflight().try_clone_to_owned()?,
        };
        Ok((opening, relay))
    }

    fn prepare(&self, relay: &UnixStream) -> io::Result<()> {
        self.session.replay_connection(relay)
    }

    fn switch_to(&mut self, relay: UnixStream) -> io::Result<()> {
        self.session.switch_to(relay)
    }

    fn forget_worker(&mut self) {
        self.session.forget_worker();
    }

    fn set_size(&mut self, size_bytes: u64) {
        self.session.set_size(size_bytes);
    }
}
