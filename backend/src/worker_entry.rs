//! The entry point of a worker process, whose first command says which front end it serves.

use snapblk_cache::Result;

use crate::worker::protocol::{Command, Notice};
use crate::worker::{KeeperChannel, out_of_turn};
use crate::{fuse, vhost};

/// Runs a worker whose standard input is the channel to its keeper.
pub fn run_worker() -> Result<()> {
    snapblk_cache::sys::sigbus::install();
    snapblk_cache::host::process::prepare_to_serve();

    let keeper = KeeperChannel::greet()?;
    match follow(&keeper) {
        Ok(()) => Ok(()),
        Err(error) => keeper.notices.fail(error),
    }
}

fn follow(keeper: &KeeperChannel) -> Result<()> {
    let Some((command, files)) = keeper.receive()? else {
        return Ok(());
    };
    match command {
        Command::Start { disk, options } => vhost::worker::serve(keeper, disk, options, files),
        Command::StartMount { file, options } => fuse::worker::serve(keeper, file, options, files),
        Command::WriteBack(file) => {
            let result = fuse::worker::write_back(&file);
            keeper.notices.send(&Notice::WrittenBack(result));
            Ok(())
        }
        _ => Err(out_of_turn()),
    }
}
