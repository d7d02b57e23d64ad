//! `serve`: finds the socket, and runs the disk's keeper in this process.

use std::path::{Path, PathBuf};

use listenfd::ListenFd;
use rustix::process::{Resource, Rlimit};
use serde::Serialize;
use snapblk_backend::Options;
use snapblk_backend::keeper::{Drive, Keeper, Plan};
use snapblk_cache::catalog::Kind;
use snapblk_cache::id::RecordId;
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::root::RunFile;
use snapblk_cache::socket::Socket;
use snapblk_cache::{Context, Result};

use super::{merge, transfer};
use crate::host::{self, Host};

/// The line that says the socket is listening.
#[derive(Debug, Serialize)]
pub struct Ready {
    pub event: &'static str,
    pub name: Name,
    pub id: RecordId,
    pub size_bytes: u64,
    pub socket: Option<String>,
    pub pid: u32,
}

/// The socket for VMMs, or how to make it.
pub enum Listen {
    Ready(Socket),
    /// Bound only once the disk is ours, so that a second server says what it is really up against.
    Later {
        path: Option<PathBuf>,
        owner: Option<(u32, u32)>,
    },
}

impl Listen {
    /// Binds at once if we are about to give up being root, who alone may write in a jailer's chroot.
    pub fn new(root: &Path, path: Option<PathBuf>, owner: Option<(u32, u32)>) -> Result<Self> {
        match (path, host::other_owner(root)) {
            (Some(path), Some(roots_owner)) => bind(&path, owner.or(Some(roots_owner))).map(Self::Ready),
            (Some(path), None) => Ok(Self::Later { path: Some(path), owner }),
            (None, _) => match ListenFd::from_env()
                .take_unix_listener(0)
                .context(|| "cannot use the inherited socket")?
            {
                Some(listener) => Ok(Self::Ready(listener.into())),
                None => Ok(Self::Later { path: None, owner }),
            },
        }
    }
}

fn bind(path: &Path, owner: Option<(u32, u32)>) -> Result<Socket> {
    let socket = Socket::bind(&std::path::absolute(path)?)?;
    if let Some((user, group)) = owner {
        std::os::unix::fs::lchown(path, Some(user), Some(group))
            .context(|| format!("cannot give {} to {user}:{group}", path.display()))?;
    }
    Ok(socket)
}

pub fn serve(
    host: Host,
    disk: &Reference,
    listen: Listen,
    once: bool,
    drive: Option<Drive>,
    options: Options,
    announce: impl FnOnce(&Ready),
) -> Result<()> {
    // A deep stack and a VMM with many queues need more than the usual 1024 descriptors between them.
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let open = || {
        let entry = host.get(disk, Kind::Disk)?;
        transfer::mend(&host, &entry.record.layers)?;
        let (id, default_path) =
            (entry.record.id, host.root().run_file(entry.record.id, RunFile::VhostSocket));
        let mut worker = vec![std::env::current_exe()?.into_os_string(), "worker".into()];
        worker.extend(host.quiet.then(|| "--quiet".into()));
        let merges = merge::Background::new(&host, id);
        let keeper =
            Keeper::open(host.catalog, Plan { disk: id, once, worker, drive, options }, || match listen {
                Listen::Ready(socket) => Ok(socket),
                Listen::Later { path, owner } => bind(&path.unwrap_or(default_path), owner),
            })?;
        Result::Ok((entry, merges, keeper))
    };
    let (entry, mut merges, keeper) = open().context(|| format!("cannot serve disk \"{disk}\""))?;
    let (status, record) = (keeper.status(), entry.record);
    announce(&Ready {
        event: "ready",
        name: entry.name,
        id: record.id,
        size_bytes: record.size_bytes,
        socket: status.socket,
        pid: status.pid,
    });
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    keeper.run(|layers| merges.deepened(layers))
}
