//! `run`: pairs a backend with a VM, runs one command in it, and leaves nothing behind.

mod backend;
mod relay;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::time::SystemTime;

use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::name::Reference;
use snapblk_cache::{Code, Context, Result};

use self::backend::Backend;
use self::relay::Relay;
use super::{create, transfer};
use crate::guest::protocol::Start;
use crate::host::Host;
use crate::vmm::{Machine, Vm};

/// Returns the command's exit status.
pub fn run(
    host: &Host,
    disk: &Reference,
    from: Option<&Reference>,
    machine: &Machine,
    command: Vec<OsString>,
) -> Result<u8> {
    if from.is_none() {
        host.get(disk, Kind::Disk).context(|| format!("cannot run \"{disk}\" without --from"))?;
    }
    let vm = Vm::prepare(host, machine)?;
    let disk = find_or_create(host, disk, from)?;
    transfer::mend(host, &disk.record.layers)?;

    // From here on, a signal is an event like any other, and what was started gets stopped in order.
    let relay = Relay::new()?;
    let backend = Backend::start(host, &disk, &vm)?;
    host.note(vm.description());
    let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let start = Start {
        command,
        hostname: disk.name.as_str().replace(['/', '_'], "-"),
        terminal: has_terminal.then(|| std::env::var("TERM").unwrap_or_else(|_| "vt100".into())),
        now: SystemTime::now(),
    };
    let status = relay.run(&vm, &start);
    backend.stop().and(status)
}

fn find_or_create(host: &Host, disk: &Reference, from: Option<&Reference>) -> Result<Entry> {
    if let (Reference::Name(name), Some(_)) = (disk, from) {
        match create::create(host, name, from, None) {
            Err(error) if error.code == Code::Exists => {}
            created => return created,
        }
    }
    host.get(disk, Kind::Disk)
}
