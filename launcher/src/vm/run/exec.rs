//! `exec`: runs one more command in the VM of a `run`.

use std::time::Duration;

use snapblk_cache::catalog::Kind;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};

use super::console::{self, Ending, Role};
use super::control;
use super::options::CommandOptions;
use super::terminal::{self, SavedTerminal};
use crate::engine::host::Host;
use crate::vm::guest::protocol::{TIMED_OUT, Task, printable};

/// How much longer than a command's timeout we wait for a guest that says nothing.
const TIMEOUT_GRACE: Duration = Duration::from_secs(10);

/// Returns the command's exit status.
pub fn exec(host: &Host, disk: &Reference, options: &CommandOptions) -> Result<u8> {
    try_exec(host, disk, options).context(|| format!("cannot run the command in \"{disk}\""))
}

fn try_exec(host: &Host, disk: &Reference, options: &CommandOptions) -> Result<u8> {
    let disk = host.get(disk, Kind::Disk)?;
    let mut start = options.to_start(&disk.record)?;
    start.terminal = terminal::current();

    let guest = control::open_task(host, disk.record.id, Task::Exec(start))?;
    guest.set_read_timeout(options.timeout.map(|timeout| timeout + TIMEOUT_GRACE))?;

    let _saved_terminal = SavedTerminal::save();
    match console::relay(guest, Role::Exec)? {
        Ending::CommandExited(status) => Ok(status),
        Ending::RunFailed(why) => Err(Code::Failed.error(printable(&why))),
        Ending::TimedOut => {
            host.warn("the guest does not answer, so the command may still be running");
            Ok(TIMED_OUT)
        }
        Ending::Left | Ending::Disconnected => {
            Err(Code::Failed
                .error("the VM stopped, or was suspended, before the command had ended"))
        }
    }
}
