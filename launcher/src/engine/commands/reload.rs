//! `reload`: has servers replace their workers with the installed program.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use snapblk_backend::fuse;
use snapblk_backend::owner::control::{self, OwnerConnection, Status};
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::socket;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result};

use crate::engine::host::Host;
use crate::sys;

/// How long a keeper of the first release gets to act on its signal.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(10);
const SIGNAL_POLL_PERIOD: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub struct Reloaded {
    pub servers: Vec<Server>,
}

/// A server that has replaced its worker, or that has none because no VMM is attached.
#[derive(Debug)]
pub struct Server {
    /// The mount of a snapshot or of a suspended VM has none.
    pub disk: Option<Name>,
    pub status: Status,
}

/// A control socket on which a server may be listening.
struct Candidate {
    disk: Option<Name>,
    socket: PathBuf,
}

impl Candidate {
    fn of_disk(host: &Host, disk: Entry) -> Self {
        Self {
            socket: host.root().run_file(disk.record.id, RunFile::ControlSocket),
            disk: Some(disk.name),
        }
    }
}

/// Reloads the server of one disk.
pub fn reload(host: &Host, disk: &Reference) -> Result<Reloaded> {
    let candidate = Candidate::of_disk(host, host.get(disk, Kind::Disk)?);
    let Some(server) = reload_if_served(candidate)? else {
        return Err(Code::NotFound.error(format!(
            "nothing serves \"{disk}\", so it has no worker to replace"
        )));
    };
    Ok(Reloaded {
        servers: vec![server],
    })
}

/// Reloads every server of the root, one after another.
///
/// A failure does not stop the others. The first failure is returned, and the rest are noted.
pub fn reload_all(host: &Host) -> Result<Reloaded> {
    let mut candidates = Vec::new();
    for disk in host.catalog.disks()? {
        candidates.push(Candidate::of_disk(host, disk));
    }
    for socket in fuse::frozen_mount_sockets(host.root())? {
        candidates.push(Candidate { disk: None, socket });
    }

    let mut servers = Vec::new();
    let mut errors = Vec::new();
    for candidate in candidates {
        match reload_if_served(candidate) {
            Ok(server) => servers.extend(server),
            Err(error) => errors.push(error),
        }
    }

    let Some((first_error, other_errors)) = errors.split_first() else {
        return Ok(Reloaded { servers });
    };
    for error in other_errors {
        host.note(error);
    }
    Err(first_error.clone())
}

/// Returns `None` if no server listens there, or if it exits meanwhile.
fn reload_if_served(candidate: Candidate) -> Result<Option<Server>> {
    let Candidate { disk, socket } = candidate;
    let doing =
        |status: Option<&Status>| match (&disk, status.and_then(|status| status.file.as_ref())) {
            (Some(disk), _) => format!("cannot reload \"{disk}\""),
            (None, Some(file)) => format!("cannot reload the mount on {file}"),
            (None, None) => "cannot reload a mount".into(),
        };

    let Some(before) = ask_status(&socket).context(|| doing(None))? else {
        return Ok(None);
    };
    replace_worker(&socket, &before).context(|| doing(Some(&before)))?;
    let after = ask_status(&socket).context(|| doing(Some(&before)))?;
    Ok(after.map(|status| Server { disk, status }))
}

fn replace_worker(socket: &Path, status: &Status) -> Result<()> {
    if !status.can_replace_worker {
        return signal_first_release(socket, status);
    }
    if let Some(server) = OwnerConnection::connect_to(socket)? {
        server.replace_worker()?;
    }
    Ok(())
}

/// A keeper of the first release replaces its worker at a SIGHUP, and does not say how that went.
fn signal_first_release(socket: &Path, before: &Status) -> Result<()> {
    if before.file.is_some() {
        return Err(Code::Unsupported
            .error("a mount of the first release has no worker; stop its VM, and mount it again"));
    }
    if before.worker_pid.is_none() {
        return Ok(());
    }
    rustix::process::kill_process(keeper_process(socket)?, Signal::HUP)?;

    let started = Instant::now();
    while started.elapsed() < SIGNAL_TIMEOUT {
        match ask_status(socket)? {
            Some(now) if now.worker_pid == before.worker_pid => thread::sleep(SIGNAL_POLL_PERIOD),
            _ => return Ok(()),
        }
    }
    Err(Code::Failed.error("the old worker goes on; the server's log says why"))
}

/// We ask the kernel, since the ID that a keeper reports may be that of another PID namespace.
fn keeper_process(control_socket: &Path) -> Result<Pid> {
    let connection = socket::connect(control_socket)?.ok_or_else(control::server_exited)?;
    sys::peer_of(&connection)?.pid.ok_or_else(|| {
        Code::Unsupported.error(
            "its keeper is of the first release, and runs in another container; send it SIGHUP there",
        )
    })
}

fn ask_status(socket: &Path) -> Result<Option<Status>> {
    match OwnerConnection::connect_to(socket)? {
        Some(server) => server.status(),
        None => Ok(None),
    }
}
