//! Finds the socket that a server listens on.

use std::path::{Path, PathBuf};

use listenfd::ListenFd;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::{Context, Result};

use crate::engine::host;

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
            (Some(path), Some(roots_owner)) => {
                bind(&path, owner.or(Some(roots_owner))).map(Self::Ready)
            }
            (Some(path), None) => Ok(Self::Later {
                path: Some(path),
                owner,
            }),
            (None, _) => Ok(inherited()?.map_or(Self::Later { path: None, owner }, Self::Ready)),
        }
    }

    /// `default` is where to listen if no place was given.
    pub(super) fn finish(self, default: PathBuf) -> Result<Socket> {
        match self {
            Self::Ready(socket) => Ok(socket),
            Self::Later { path, owner } => bind(&path.unwrap_or(default), owner),
        }
    }
}

/// The socket that a service manager has passed on, if any.
pub fn inherited() -> Result<Option<Socket>> {
    let listener = ListenFd::from_env()
        .take_unix_listener(0)
        .context(|| "cannot use the inherited socket")?;
    // A service manager may have made it non-blocking.
    listener
        .map(|listener| Ok(listener.set_nonblocking(false).map(|()| listener.into())?))
        .transpose()
}

fn bind(path: &Path, owner: Option<(u32, u32)>) -> Result<Socket> {
    let socket = Socket::bind(&std::path::absolute(path)?)?;
    if let Some((user, group)) = owner {
        std::os::unix::fs::lchown(path, Some(user), Some(group))
            .context(|| format!("cannot give {} to {user}:{group}", path.display()))?;
    }
    Ok(socket)
}
