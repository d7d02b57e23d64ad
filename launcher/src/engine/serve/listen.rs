//! Finds or makes the socket that a server listens on.

use std::path::{Path, PathBuf};

use listenfd::ListenFd;
use snapblk_cache::ipc::socket::{MAX_ADDRESS_BYTES, Socket};
use snapblk_cache::{Code, Context, Result};

use crate::engine::host;

/// The socket for VMMs, or how to make it.
pub enum Listen {
    /// The socket is listening already.
    Bound(Socket),
    /// The socket is bound only once the disk is ours. A second server then reports that the disk
    /// is busy, and not merely that the socket is.
    Deferred {
        /// `None` stands for the disk's socket in the root.
        path: Option<PathBuf>,
        owner: Option<(u32, u32)>,
    },
}

impl Listen {
    /// Call this before the root is opened, which may switch to the user who owns it.
    pub fn new(root: &Path, path: Option<PathBuf>, owner: Option<(u32, u32)>) -> Result<Self> {
        let Some(path) = path else {
            return Ok(match inherited()? {
                Some(socket) => Self::Bound(socket),
                None => Self::Deferred { path: None, owner },
            });
        };

        if let Some(next_user) = host::other_owner(root) {
            // We are about to stop being the superuser, who alone may write in a jailer's chroot.
            let socket = bind(&path, Some(owner.unwrap_or(next_user)))?;
            return Ok(Self::Bound(socket));
        }
        Ok(Self::Deferred {
            path: Some(path),
            owner,
        })
    }

    /// Binds the socket if that was deferred.
    pub(super) fn into_socket(self, default_path: PathBuf) -> Result<Socket> {
        match self {
            Self::Bound(socket) => Ok(socket),
            Self::Deferred { path, owner } => match path {
                Some(path) => bind(&path, owner),
                None => bind(check_reachable(&default_path)?, owner),
            },
        }
    }
}

/// The socket that a service manager has passed to this process, if any.
pub fn inherited() -> Result<Option<Socket>> {
    let listener = ListenFd::from_env()
        .take_unix_listener(0)
        .context(|| "cannot use the inherited socket")?;
    let Some(listener) = listener else {
        return Ok(None);
    };
    // The service manager may have made it non-blocking.
    listener.set_nonblocking(false)?;
    Ok(Some(listener.into()))
}

/// A path that the user has chosen may be longer, since a jailed VMM sees only its end.
fn check_reachable(path: &Path) -> Result<&Path> {
    if path.as_os_str().len() <= MAX_ADDRESS_BYTES {
        return Ok(path);
    }
    Err(Code::Usage.error(format!(
        "no VMM could connect to {}, since a socket's path has at most {MAX_ADDRESS_BYTES} bytes; give --socket",
        path.display()
    )))
}

fn bind(path: &Path, owner: Option<(u32, u32)>) -> Result<Socket> {
    let socket = Socket::bind(&std::path::absolute(path)?)?;
    if let Some((user, group)) = owner {
        std::os::unix::fs::lchown(path, Some(user), Some(group))
            .context(|| format!("cannot give {} to {user}:{group}", path.display()))?;
    }
    Ok(socket)
}
