//! What a command does as the superuser, so as to reach into a VM's jail.
//!
//! A command that the superuser starts becomes the owner of the root, who cannot enter a jail. So
//! it first opens the files that its command line names. For what has to be done later, it starts a
//! [`helper`]: a process that stays the superuser, and has one task.

mod drive_update;
mod hatch;
mod helper;
mod jail;
mod mount;
mod new_file;
mod place;
mod process;

use snapblk_cache::Result;
use snapblk_cache::ipc::channel::Channel;

pub use self::drive_update::DriveUpdater;
pub use self::helper::{Task, our_user};
pub use self::jail::{Jail, SHARED_MEMORY};
pub use self::mount::MountHelper;
pub use self::new_file::NewFile;
pub use self::place::{connect, open_path};
pub use self::process::ProcessFolder;
use crate::sys;

/// The whole life of a helper.
pub fn run_helper(task: Task) -> Result<()> {
    sys::outlast_stop_signals()?;
    let command = Channel::from_stdin()?;
    match task {
        Task::NewFile => new_file::serve(&command),
        Task::Mount => mount::serve(&command),
        Task::Jail => jail::serve(&command),
        Task::DriveUpdate => drive_update::serve(&command),
    }
}
