//! `attach`, `stop` and `suspend`: how a command reaches the `run` that has a disk's VM.

use std::net::Shutdown;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use snapblk_backend::owner::control::Keeper;
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::channel::{Channel, is_hang_up};
use snapblk_cache::ipc::socket;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Error, Result};
use snapblk_snapshotter::jobs::Annotations;

use super::console::{self, Role, SavedTerminal};
use crate::engine::host::Host;
use crate::engine::snapshot::{self, Taken};
use crate::vm::guest::protocol::Frame;

/// Why a VM whose drive is served over vhost-user cannot be suspended, and what to do.
pub const NOT_SUSPENDABLE: &str = "its disk is a vhost-user drive, and stock Firecracker refuses to snapshot a VM that has \
    one; next time start it with \"snapblk run --suspendable\", or on a file from \"snapblk mount\". \
    \"snapblk snapshot\" captures the disk alone";

/// One request, on a connection of its own. Each is answered with a `Result`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// After the answer, the connection carries the console's frames.
    Attach,
    /// Answers with the command's exit status, once the disk is at rest.
    Stop,
    /// Answers with [`Taken`]. Unless the VM is to keep running, the disk is at rest by then.
    Suspend {
        name: Name,
        #[serde(rename = "marks")]
        annotations: Annotations,
        keeps_running: bool,
    },
    /// The disk has grown.
    Grown,
}

#[derive(Debug, Serialize)]
pub struct Stopped {
    #[serde(flatten)]
    pub entry: Entry,
    /// That of the VM's command.
    pub exit_code: u8,
}

pub fn stop(host: &Host, disk: &Reference) -> Result<Stopped> {
    let stop = || {
        let entry = host.get(disk, Kind::Disk)?;
        let (exit_code, _) = call(host, entry.record.id, &Request::Stop)?;
        Result::Ok(Stopped {
            exit_code,
            entry: Entry {
                record: host.catalog.reload(entry.record.id)?,
                ..entry
            },
        })
    };
    stop().context(|| format!("cannot stop \"{disk}\""))
}

pub fn suspend(
    host: &Host,
    disk: &Reference,
    name: &Name,
    annotations: Annotations,
    keeps_running: bool,
    push: bool,
) -> Result<Taken> {
    let request = Request::Suspend {
        name: name.clone(),
        annotations,
        keeps_running,
    };
    let suspend = || call(host, host.get(disk, Kind::Disk)?.record.id, &request);
    let (taken, _) = suspend().context(|| format!("cannot suspend \"{disk}\""))?;
    snapshot::then_push(host, taken, push)
}

/// Returns the command's exit status, or 0 if we leave before it has ended.
pub fn attach(host: &Host, disk: &Reference) -> Result<u8> {
    let attach = || {
        call(
            host,
            host.get(disk, Kind::Disk)?.record.id,
            &Request::Attach,
        )
    };
    let ((), Channel(supervisor)) = attach().context(|| format!("cannot attach to \"{disk}\""))?;
    if console::terminal().is_some() {
        host.note("attached; Ctrl-] leaves the VM running");
    }
    let (mut signals, leaving) = (
        Signals::new([SIGINT, SIGTERM, SIGHUP])?,
        supervisor.try_clone()?,
    );
    std::thread::spawn(move || {
        signals
            .forever()
            .for_each(|_| _ = leaving.shutdown(Shutdown::Both))
    });
    let _cooked = SavedTerminal::remember();
    match console::relay(supervisor, Role::Visitor)? {
        Some(Frame::Exit(status)) => Ok(status),
        Some(Frame::Failed(why)) => Err(Code::Failed.error(why)),
        _ => Ok(0),
    }
}

/// Grows a disk, and tells its VM if a `run` has one.
pub fn resize(host: &Host, disk: &Reference, size_bytes: u64) -> Result<Entry> {
    let resize = || -> Result<Entry> {
        let entry = crate::engine::resize::resize(host, disk, size_bytes)?;
        // The edit lock is free by now. The supervisor may have been waiting for it, in order to suspend the VM.
        try_call::<()>(host, entry.record.id, &Request::Grown)?;
        Ok(entry)
    };
    resize().context(|| format!("cannot resize \"{disk}\""))
}

fn call<T: DeserializeOwned>(
    host: &Host,
    disk: RecordId,
    request: &Request,
) -> Result<(T, Channel)> {
    try_call(host, disk, request)?.ok_or_else(|| no_vm(host, disk, request))
}

fn try_call<T: DeserializeOwned>(
    host: &Host,
    disk: RecordId,
    request: &Request,
) -> Result<Option<(T, Channel)>> {
    let Some(channel) =
        socket::connect(&host.root().run_file(disk, RunFile::VmSocket))?.map(Channel)
    else {
        return Ok(None);
    };
    match channel.send(request) {
        Err(error) if is_hang_up(&error) => return Ok(None),
        other => other?,
    }
    Ok(channel
        .receive::<Result<T>>()?
        .transpose()?
        .map(|answer| (answer, channel)))
}

fn no_vm(host: &Host, disk: RecordId, request: &Request) -> Error {
    let server = Keeper::connect(host.root(), disk)
        .ok()
        .flatten()
        .and_then(|keeper| keeper.status().ok()?);
    match (server, request) {
        (Some(server), Request::Suspend { .. }) if server.file.is_none() => {
            Code::Usage.error(NOT_SUSPENDABLE)
        }
        (Some(_), Request::Suspend { .. }) => Code::Usage.error(
            "its VM is your own; pause it, have Firecracker write its snapshot, and then give both files to \
             \"snapblk snapshot --memory FILE --vm-state FILE\"",
        ),
        _ => Code::NotFound.error("\"snapblk run\" has no VM on it"),
    }
}

#[cfg(test)]
mod tests {
    use snapblk_tests::messages::assert_released;

    use super::*;

    #[test]
    fn a_vm_that_the_first_release_runs_can_still_be_asked() {
        let suspend = r#"{"Suspend":{"name":"a","keeps_running":false,"marks":{"labels":{"k":"v"},"ttl":null}}}"#;
        assert_released::<Request>(&[r#""Attach""#, r#""Stop""#, r#""Grown""#, suspend]);
    }
}
