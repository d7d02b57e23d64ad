//! Reaches a Firecracker that the user has started: its API, its process and its jail.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{PidfdFlags, geteuid};
use snapblk_cache::{Code, Context, Result};

use crate::engine::host::Host;
use crate::engine::privileged::{self, Jail, ProcessFolder};
use crate::sys;
use crate::vm::handover::Handover;
use crate::vm::vmm::{Api, Scratch};

/// How long a Firecracker that has just been started has to listen on its API socket.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const START_POLL_INTERVAL: Duration = Duration::from_millis(1);

pub struct OwnFirecracker {
    /// It has one connection, so every call reaches the same process.
    pub(super) api: Api,
    /// A second connection, for a guard.
    pub(super) spare_connection: UnixStream,
    pub(super) pid: u32,
    pub(super) pidfd: OwnedFd,
    /// See [`ProcessFolder::birth`].
    pub(super) birth: String,
    folder: ProcessFolder,
    /// `None` if it runs as our user, outside any jail.
    jail: Option<Jail>,
}

impl OwnFirecracker {
    /// Call this before the root is opened, which makes this process `next_user`.
    ///
    /// With `may_be_starting`, it waits a while for the socket.
    pub fn reach(
        socket: &Path,
        jail: Option<&Path>,
        may_be_starting: bool,
        next_user: Option<(u32, u32)>,
    ) -> Result<Self> {
        let failed = || format!("cannot reach Firecracker at {}", socket.display());
        let connection = connect(socket, may_be_starting).context(failed)?;
        Self::with_connection(connection, socket, jail, next_user).context(failed)
    }

    fn with_connection(
        connection: UnixStream,
        socket: &Path,
        jail: Option<&Path>,
        next_user: Option<(u32, u32)>,
    ) -> Result<Self> {
        let peer = sys::peer_of(&connection)?;
        let Some(peer_pid) = peer.pid else {
            return Err(Code::Usage.error(
                "its process cannot be seen from here; run snapblk in the host's PID namespace",
            ));
        };
        let pid = peer_pid.as_raw_pid().cast_unsigned();
        let pidfd = rustix::process::pidfd_open(peer_pid, PidfdFlags::empty())?;
        let folder = ProcessFolder::open(pid)?;

        // An answer proves that the process has lived until now, and so that the ID was still its.
        let api = Api::connected(connection);
        api.version()?;
        let spare_connection = connect(socket, false)?;

        let command_user = next_user.unwrap_or_else(privileged::our_user);
        let is_other_user = peer.user.0 != command_user.0;
        if (is_other_user || jail.is_some()) && !geteuid().is_root() {
            return Err(Code::Usage.error(
                "only root can give files to a Firecracker that is in a jail or runs as another \
                 user; run this command as root",
            ));
        }
        check_root_folder(&folder, jail)?;

        let shared_folder = match jail {
            Some(_) => Some("/".to_owned()),
            None if is_other_user => Some(folder_of(socket)?),
            None => None,
        };
        let jail = shared_folder
            .map(|shared_folder| Jail::open(&folder, shared_folder, peer.user, command_user))
            .transpose()?;
        Ok(Self {
            api,
            spare_connection,
            pid,
            pidfd,
            birth: folder.birth()?,
            folder,
            jail,
        })
    }

    /// See [`ProcessFolder::has_open`].
    pub(super) fn has_open(&self, path: &str, device: u64) -> Result<bool> {
        match &self.jail {
            Some(jail) => jail.has_open(path, device),
            None => Ok(self.folder.has_open(Path::new(path), device)?),
        }
    }

    pub(super) fn handover(&self, host: &Host) -> Result<Box<dyn Handover + '_>> {
        match &self.jail {
            Some(jail) => Ok(Box::new(jail)),
            None => Ok(Box::new(Scratch::new(host.root())?)),
        }
    }
}

fn connect(socket: &Path, may_be_starting: bool) -> Result<UnixStream> {
    let started = Instant::now();
    loop {
        if let Some(connection) = privileged::connect(socket)? {
            return Ok(connection);
        }
        if !may_be_starting || started.elapsed() >= START_TIMEOUT {
            return Err(Code::NotFound.error(
                "nothing listens there; give the path that its API socket has on the host",
            ));
        }
        thread::sleep(START_POLL_INTERVAL);
    }
}

/// Checks that the process has `jail` as its root folder, or else the same one as we have.
fn check_root_folder(process: &ProcessFolder, jail: Option<&Path>) -> Result<()> {
    let expected = jail.unwrap_or(Path::new("/"));
    let Some(folder) = privileged::open_path(expected)? else {
        return Err(Code::NotFound.error(format!("{} does not exist", expected.display())));
    };
    let folder = folder.metadata()?;
    let root = fs::metadata(process.path("root"))?;
    if (root.dev(), root.ino()) == (folder.dev(), folder.ino()) {
        return Ok(());
    }

    Err(Code::Usage.error(match jail {
        Some(jail) => format!(
            "{} is not its jail; give --jail the folder that it has as \"/\", or leave the flag \
             out if it is not jailed",
            jail.display()
        ),
        None => "it is in a jail; give --jail the folder that it has as \"/\"".into(),
    }))
}

/// A folder that a Firecracker outside any jail can surely reach.
fn folder_of(socket: &Path) -> Result<String> {
    let socket = fs::canonicalize(socket)?;
    match socket.parent().and_then(Path::to_str) {
        Some(folder) => Ok(folder.to_owned()),
        None => Err(Code::Usage.error("the path of its folder is not UTF-8, as Firecracker needs")),
    }
}
