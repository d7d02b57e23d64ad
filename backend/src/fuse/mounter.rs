//! The act of mounting, for this process or for one that has privileges which this one lacks.

use std::ffi::CString;
use std::fmt::Debug;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use snapblk_cache::{Code, Result};

/// What the table of mounts shows as the source of ours.
pub(super) const SOURCE: &str = "snapblk";

/// What the kernel allows on a mount, whatever its server says.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MountAccess {
    /// Whether it refuses writes.
    pub is_read_only: bool,
    /// Whether users other than its server's may use it, as far as the file's mode lets them.
    pub admits_others: bool,
}

impl MountAccess {
    /// The options that the kernel and `fusermount3` spell alike.
    pub(super) fn options(self) -> &'static str {
        if self.admits_others {
            "default_permissions,allow_other"
        } else {
            "default_permissions"
        }
    }
}

/// A mount that nobody serves yet.
#[derive(Debug)]
pub struct Mounted {
    /// Its descriptor of `/dev/fuse`.
    pub connection: OwnedFd,
    /// Its device number.
    pub device: u64,
}

/// Someone who mounts on one file for us, since we may not.
pub trait Mounter: Debug + Send {
    /// The file, which this process may be unable to reach.
    fn path(&self) -> &Path;

    /// Makes the file if there is none, and mounts on it.
    fn mount(&self, access: MountAccess) -> Result<Mounted>;

    /// Takes away the mount if it is still there, and the file if it was made for the mount.
    fn detach(&self);
}

/// Refuses anything but a regular file that has no mount on it.
pub fn check_mount_point(path: &Path) -> Result<()> {
    let status = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    let is_mount = status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    let is_file = match fs::metadata(path) {
        Ok(metadata) => metadata.is_file(),
        // Another user's mount tells us nothing.
        Err(_) if is_mount => true,
        Err(error) => return Err(error.into()),
    };

    if !is_file {
        let message = "it is not a regular file; name one, or a path that is free";
        return Err(Code::Usage.error(message));
    }
    if is_mount {
        let message = "something is mounted there; stop that, or name another file";
        return Err(Code::Busy.error(message));
    }
    Ok(())
}

/// Makes a connection for [`mount_connection`].
pub fn open_connection() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/fuse")
}

/// Mounts on a file, which takes root. `server` is the user and the group that will serve it.
pub fn mount_connection(
    connection: &File,
    path: &Path,
    access: MountAccess,
    (user, group): (u32, u32),
) -> io::Result<()> {
    let data = CString::new(format!(
        "fd={},rootmode={:o},user_id={user},group_id={group},{}",
        connection.as_raw_fd(),
        libc::S_IFREG,
        access.options()
    ))?;

    let mut flags = MountFlags::NODEV | MountFlags::NOSUID;
    flags.set(MountFlags::RDONLY, access.is_read_only);
    Ok(rustix::mount::mount(
        SOURCE,
        path,
        "fuse",
        flags,
        data.as_c_str(),
    )?)
}

/// The device number of the filesystem that has a file.
///
/// The kernel answers this without asking the server, even for a mount that is another user's.
pub fn device_of(path: &Path) -> io::Result<u64> {
    let status = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok(rustix::fs::makedev(
        status.stx_dev_major,
        status.stx_dev_minor,
    ))
}
