//! Unix sockets at paths of any length.
//!
//! A socket address holds 107 bytes, which a deep root or a jailer's chroot soon uses up. Going
//! through a descriptor of the folder leaves only the file's name to fit.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use crate::model::error::if_present;
use crate::{Code, Context, Result};

const MAX_ADDRESS_BYTES: usize = 107;

fn with_short_path<T>(path: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.as_os_str().len() > MAX_ADDRESS_BYTES => {
            let folder = File::options()
                .read(true)
                .custom_flags(libc::O_PATH)
                .open(folder)?;
            act(&Path::new("/proc/self/fd")
                .join(folder.as_raw_fd().to_string())
                .join(name))
        }
        _ => act(path),
    }
}

/// Connects to the socket at `path`, or returns `None` if nobody listens there.
pub fn connect(path: &Path) -> io::Result<Option<UnixStream>> {
    match if_present(with_short_path(path, |path| UnixStream::connect(path))) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(None),
        other => other,
    }
}

/// Whether a live socket is bound to `path`. Connecting with the wrong socket type tells that
/// without disturbing the listener, which may be waiting for its only VMM.
fn is_bound(path: &Path) -> io::Result<bool> {
    let probe = std::os::unix::net::UnixDatagram::unbound()?;
    match with_short_path(path, |path| probe.connect(path)) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
        Err(error) if error.raw_os_error() != Some(libc::EPROTOTYPE) => Err(error),
        _ => Ok(true),
    }
}

/// A listening socket that, if we bound it, removes its file when dropped.
#[derive(Debug)]
pub struct Socket {
    /// The socket.
    pub listener: UnixListener,
    path: Option<PathBuf>,
}

impl Socket {
    /// Where it listens, if we bound it.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Listens at `path`, replacing a socket that its owner left behind, but nothing else.
    pub fn bind(path: &Path) -> Result<Self> {
        let bind = || {
            if let Some(existing) = if_present(fs::symlink_metadata(path))? {
                if !existing.file_type().is_socket() {
                    return Err(
                        Code::Usage.error("a file that is no socket is there; choose another path")
                    );
                }
                if is_bound(path)? {
                    return Err(
                        Code::Busy.error("another process listens there; choose another path")
                    );
                }
                fs::remove_file(path)?;
            }
            Ok(Self {
                listener: with_short_path(path, |path| UnixListener::bind(path))?,
                path: Some(path.into()),
            })
        };
        bind().context(|| format!("cannot listen on {}", path.display()))
    }
}

impl From<UnixListener> for Socket {
    fn from(listener: UnixListener) -> Self {
        Self {
            listener,
            path: None,
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.path.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stale_socket_is_replaced_and_at_any_depth() {
        let folder = tempfile::tempdir().unwrap();
        let deep = folder.path().join("d".repeat(200));
        fs::create_dir(&deep).unwrap();
        let path = deep.join("socket");

        drop(with_short_path(&path, |path| UnixListener::bind(path)).unwrap());
        assert!(connect(&path).unwrap().is_none());
        let bound = Socket::bind(&path).unwrap();

        assert_eq!(Socket::bind(&path).unwrap_err().code, Code::Busy);
        bound.listener.set_nonblocking(true).unwrap();
        assert!(
            bound.listener.accept().is_err(),
            "the probe must not look like a client"
        );
        assert!(connect(&path).unwrap().is_some());

        drop(bound);
        fs::write(&path, "precious").unwrap();
        assert_eq!(Socket::bind(&path).unwrap_err().code, Code::Usage);
        assert_eq!(fs::read(&path).unwrap(), b"precious");
    }
}
