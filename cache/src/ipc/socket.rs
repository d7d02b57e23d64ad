//! Unix sockets at paths of any length.
//!
//! A socket address holds 107 bytes, which a deep root or a jailer's chroot soon uses up. Going
//! through a descriptor of the folder leaves only the file's name to fit.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use crate::model::error::if_present;
use crate::{Code, Context, Result};

/// The longest path that another program can connect to.
pub const MAX_ADDRESS_BYTES: usize = 107;

/// Calls `act` with a path that leads to the same file as `path`, and fits in a socket address.
fn with_short_path<T>(path: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    if path.as_os_str().len() > MAX_ADDRESS_BYTES
        && let Some(folder) = path.parent()
        && let Some(name) = path.file_name()
    {
        let folder = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(folder)?;
        let short_folder = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
        return act(&short_folder.join(name));
    }
    act(path)
}

/// Connects to the socket at `path`, or returns `None` if nobody listens there.
pub fn connect(path: &Path) -> io::Result<Option<UnixStream>> {
    match with_short_path(path, |path| UnixStream::connect(path)) {
        Ok(stream) => Ok(Some(stream)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether a live socket is bound to `path`.
///
/// The probe has the wrong socket type on purpose. The kernel's answer then tells whether there is
/// a listener, without disturbing one that is waiting for its only VMM.
fn is_bound(path: &Path) -> io::Result<bool> {
    let probe = UnixDatagram::unbound()?;
    match with_short_path(path, |path| probe.connect(path)) {
        Ok(()) => Ok(true),
        Err(error) if error.raw_os_error() == Some(libc::EPROTOTYPE) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
        Err(error) => Err(error),
    }
}

/// Removes a socket that its owner has left behind. Fails if anything else is at `path`.
fn remove_stale_socket(path: &Path) -> Result<()> {
    let Some(existing) = if_present(fs::symlink_metadata(path))? else {
        return Ok(());
    };
    if !existing.file_type().is_socket() {
        return Err(Code::Usage.error("a file that is no socket is there; choose another path"));
    }
    if is_bound(path)? {
        return Err(Code::Busy.error("another process listens there; choose another path"));
    }
    fs::remove_file(path)?;
    Ok(())
}

/// A listening socket. If we bound it, dropping it removes its file.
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

    /// Listens at `path`. It replaces a socket that its owner has left behind, but nothing else.
    pub fn bind(path: &Path) -> Result<Self> {
        let failed = || format!("cannot listen on {}", path.display());
        remove_stale_socket(path).context(failed)?;
        let listener = with_short_path(path, |path| UnixListener::bind(path)).context(failed)?;
        Ok(Self {
            listener,
            path: Some(path.into()),
        })
    }

    /// Hands the socket over to a process that outlives us. Its file stays until the next `bind`.
    pub fn into_listener(mut self) -> io::Result<UnixListener> {
        self.path = None;
        self.listener.try_clone()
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
        if let Some(path) = &self.path {
            // A file that stays does no harm, since the next `bind` replaces it.
            let _ = fs::remove_file(path);
        }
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
