//! What a command does as the superuser, so as to reach into a VM's jail.
//!
//! A command that the superuser starts becomes the owner of the root, who cannot enter a jail. So
//! it first opens the files that its command line names. For what has to be done later, it starts a
//! [`helper`]: a process that stays the superuser, and has one task.

mod helper;
mod new_file;
mod place;

use snapblk_cache::Result;
use snapblk_cache::ipc::channel::Channel;

pub use self::helper::Task;
pub use self::new_file::NewFile;
pub use self::place::open_path;

/// The whole life of a helper.
pub fn run_helper(task: Task) -> Result<()> {
    helper::outlast_signals()?;
    let command = Channel::from_stdin()?;
    match task {
        Task::NewFile => new_file::serve(&command),
    }
}
