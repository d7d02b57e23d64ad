//! Calls the `run` of a disk's VM: for `attach`, `stop`, `suspend` and `resize`, and to open a task.

use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use snapblk_backend::owner::control::{OwnerConnection, Status};
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::channel::{Channel, is_hang_up};
use snapblk_cache::ipc::socket;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Error, Result};
use snapblk_snapshotter::jobs::Annotations;

use super::console::{self, Ending, Role};
use super::request::{self, Request, SuspendRequest};
use super::terminal::{self, SavedTerminal};
use crate::engine::apply;
use crate::engine::commands::snapshot::{self, Taken, With};
use crate::engine::host::Host;
use crate::vm::guest::protocol::Task;

#[derive(Debug)]
pub struct Stopped {
    pub entry: Entry,
    /// The exit status of the VM's command.
    pub exit_code: u8,
}

/// A supervisor's answer, and the connection that it came on.
struct Answer<T> {
    value: T,
    channel: Channel,
}

/// Ends the VM's command, and returns once the disk's backend has stopped.
pub fn stop(host: &Host, disk: &Reference) -> Result<Stopped> {
    let doing = || format!("cannot stop \"{disk}\"");
    let mut entry = host.get(disk, Kind::Disk).context(doing)?;
    let answer = call(host, entry.record.id, &Request::Stop).context(doing)?;
    match host.catalog.reload(entry.record.id) {
        Ok(record) => entry.record = record,
        // It was run with --rm.
        Err(error) if error.code == Code::NotFound => {}
        Err(error) => return Err(error).context(doing),
    }
    Ok(Stopped {
        entry,
        exit_code: answer.value,
    })
}

/// Has the supervisor suspend the VM. It does so itself, so killing us cannot leave the VM paused.
pub fn suspend(
    host: &Host,
    disk: &Reference,
    name: &Name,
    with: Vec<With>,
    annotations: Annotations,
    keep_running: bool,
    push: bool,
) -> Result<Taken> {
    let doing = || format!("cannot suspend \"{disk}\"");
    let entry = host.get(disk, Kind::Disk).context(doing)?;
    let request = SuspendRequest {
        name: name.clone(),
        annotations,
        keep_running,
        with,
    };
    let request = if request.with.is_empty() {
        Request::Suspend(request)
    } else {
        // A `run` of the first release could only say that it does not understand.
        if let Some(server) = OwnerConnection::connect(host.root(), entry.record.id)? {
            apply::check_is_of_this_release(server).context(doing)?;
        }
        Request::SuspendWith(request)
    };
    let taken = call(host, entry.record.id, &request).context(doing)?.value;
    snapshot::then_push(host, taken, push)
}

/// Becomes the VM's console. Returns the command's exit status, or 0 if we leave before it ends.
pub fn attach(host: &Host, disk: &Reference) -> Result<u8> {
    let doing = || format!("cannot attach to \"{disk}\"");
    let entry = host.get(disk, Kind::Disk).context(doing)?;
    let answer = call::<()>(host, entry.record.id, &Request::Attach).context(doing)?;
    let Channel(supervisor) = answer.channel;

    if terminal::is_present() {
        host.note("attached; press Ctrl-] to disconnect and leave the VM running");
    }

    let saved_terminal = SavedTerminal::save();
    match console::relay(supervisor, Role::Visitor)? {
        Ending::CommandExited(status) => Ok(status),
        Ending::RunFailed(why) => Err(Code::Failed.error(why)),
        Ending::Left | Ending::TimedOut => Ok(0),
        Ending::Disconnected => {
            drop(saved_terminal);
            // A `run` that lives on hangs up on a console only for the next one.
            if connect(host, entry.record.id)?.is_some() {
                host.note("disconnected, since another \"attach\" has taken over the console");
            } else {
                host.note("disconnected, since the VM's \"run\" has gone");
            }
            Ok(0)
        }
    }
}

/// Has the guest begin a task, and returns the task's stream.
pub(super) fn open_task(host: &Host, disk: RecordId, task: Task) -> Result<UnixStream> {
    let answer = call::<()>(host, disk, &Request::Task(task)).map_err(explain_refused_task)?;
    Ok(answer.channel.0)
}

/// A `run` of the first release can only say that it cannot parse the request.
pub(super) fn explain_refused_task(error: Error) -> Error {
    if !error.message.contains("unknown variant `Task`") {
        return error;
    }
    Code::Unsupported.error(
        "the first release of snapblk runs its VM, and cannot do this; stop the VM, and run it again",
    )
}

/// Returns `None` if no `run` has the disk.
pub(super) fn connect(host: &Host, disk: RecordId) -> Result<Option<Channel>> {
    let path = host.root().run_file(disk, RunFile::VmSocket);
    Ok(socket::connect(&path)?.map(Channel))
}

/// Tells the `run` that has a disk that the disk has grown. Returns false if there is none.
///
/// The disk's edit lock must be free: the supervisor may be waiting for it in a suspend.
pub fn announce_size(host: &Host, disk: RecordId) -> Result<bool> {
    Ok(try_call::<()>(host, disk, &Request::Grown)?.is_some())
}

fn call<T: DeserializeOwned>(host: &Host, disk: RecordId, request: &Request) -> Result<Answer<T>> {
    match try_call(host, disk, request)? {
        Some(answer) => Ok(answer),
        None => Err(no_run_error(host, disk, request)),
    }
}

/// Returns `None` if no `run` has the disk, or if it exits before it answers.
fn try_call<T: DeserializeOwned>(
    host: &Host,
    disk: RecordId,
    request: &Request,
) -> Result<Option<Answer<T>>> {
    let Some(channel) = connect(host, disk)? else {
        return Ok(None);
    };

    match channel.send(request) {
        Ok(()) => {}
        Err(error) if is_hang_up(&error) => return Ok(None),
        Err(error) => return Err(error.into()),
    }
    match channel.receive::<Result<T>>()? {
        Some(Ok(value)) => Ok(Some(Answer { value, channel })),
        Some(Err(error)) => Err(error),
        None => Ok(None),
    }
}

/// Says that no `run` has the disk. Someone who wants to suspend a VM of their own is told how.
fn no_run_error(host: &Host, disk: RecordId, request: &Request) -> Error {
    if matches!(request, Request::Suspend(_) | Request::SuspendWith(_))
        && let Some(server) = server_status(host, disk)
    {
        if server.file.is_none() {
            return request::not_suspendable();
        }
        return Code::Usage.error(
            "its VM is your own, and not one that \"snapblk run\" started; name its Firecracker \
             with --firecracker-api",
        );
    }
    Code::NotFound.error("\"snapblk run\" has no VM on it")
}

/// Returns `None` if the disk has no server that answers.
fn server_status(host: &Host, disk: RecordId) -> Option<Status> {
    let server = OwnerConnection::connect(host.root(), disk).ok()??;
    server.status().ok()?
}
