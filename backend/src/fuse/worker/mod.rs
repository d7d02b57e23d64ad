//! The worker of a mounted file.

mod device;
mod parked;
mod standby;
mod write_back;

use std::fs::File;

use snapblk_cache::Result;

use self::device::MountedFile;
pub use self::write_back::write_back;
use crate::Options;
use crate::disk::driver::Loader;
use crate::options::FileOptions;
use crate::worker::KeeperChannel;

/// Serves the kernel's requests until the keeper has gone.
pub fn serve(
    keeper: &KeeperChannel,
    file: FileOptions,
    options: Options,
    files: Vec<File>,
) -> Result<()> {
    let (startup, [connection, inflight]) = keeper.start_up(options, files)?;
    let front_end = MountedFile {
        file,
        connection: connection.into(),
        inflight,
    };
    let loader = if file.is_frozen {
        Loader::frozen()
    } else {
        Loader::default()
    };
    keeper.serve(front_end, startup, loader)
}
