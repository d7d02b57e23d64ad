//! The file that a mount covers.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{getgid, getuid};
use snapblk_cache::ipc::channel;
use snapblk_cache::{Code, Context, Result};

use super::connection::KernelConnection;
use crate::options::FileOptions;

/// What the table of mounts shows as the source of ours.
const SOURCE: &str = "snapblk";
const REMEDY: &str = "FUSE needs /dev/fuse, and without root, fusermount3 from the fuse3 package";

/// A file to mount over. Dropping it takes the mount away, and the file too if we made it.
#[derive(Debug)]
pub struct MountPoint {
    path: PathBuf,
    /// Whether we made the file, and have yet to remove it.
    owns_file: bool,
    /// The device number of our mount, while that is at the path.
    device: Option<u64>,
}

impl MountPoint {
    /// Makes the file if there is none. A mount that a killed process has left on it is replaced.
    pub fn claim(path: &Path) -> Result<Self> {
        Self::try_claim(path).context(|| format!("cannot use {}", path.display()))
    }

    fn try_claim(path: &Path) -> Result<Self> {
        detach_if_dead(path);
        let owns_file = create_if_missing(path)?;

        if !fs::metadata(path)?.is_file() {
            let message = "it is not a regular file; name one, or a path that is free";
            return Err(Code::Usage.error(message));
        }
        if has_mount(path)? {
            let message = "something is mounted there; stop that, or name another file";
            return Err(Code::Busy.error(message));
        }

        Ok(Self {
            path: fs::canonicalize(path)?,
            owns_file,
            device: None,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_mounted(&self) -> bool {
        self.device.is_some()
    }

    pub fn device(&self) -> Option<u64> {
        self.device
    }

    /// Mounts a file here. Whoever touches it waits until the connection is served or closed.
    pub fn mount(&mut self, options: FileOptions) -> Result<KernelConnection> {
        self.try_mount(options).map_err(|error| {
            let path = self.path.display();
            Code::Failed.error(format!("cannot mount {path}: {error}; {REMEDY}"))
        })
    }

    fn try_mount(&mut self, options: FileOptions) -> io::Result<KernelConnection> {
        let descriptor = match mount_directly(&self.path, options) {
            // Without root, only the setuid helper may mount.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                mount_with_helper(&self.path, options)?
            }
            mounted => mounted?,
        };

        // With these arguments, the kernel answers without asking us.
        let status = rustix::fs::statx(
            CWD,
            &self.path,
            AtFlags::STATX_DONT_SYNC,
            StatxFlags::empty(),
        )?;
        self.device = Some(rustix::fs::makedev(
            status.stx_dev_major,
            status.stx_dev_minor,
        ));
        KernelConnection::greet(descriptor, options.cache)
    }

    /// Notes that someone else has unmounted it, so that whatever is mounted there next is left alone.
    pub fn note_unmounted(&mut self) {
        self.device = None;
    }

    /// Takes the mount from its path. Whoever has the file open can go on using it.
    pub fn detach(&mut self) {
        if self.device.take().is_some() {
            detach(&self.path);
        }
        if self.owns_file {
            self.owns_file = false;
            // An empty file that stays behind does no harm.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for MountPoint {
    fn drop(&mut self) {
        self.detach();
    }
}

/// Takes away the mount on a file, if the process that served it has died.
pub fn detach_if_dead(path: &Path) {
    if matches!(rustix::fs::statfs(path), Err(Errno::NOTCONN)) {
        detach(path);
    }
}

/// Takes away the mounts that killed processes have left in a folder, so that it can be deleted.
pub fn detach_dead_mounts(folder: &Path) {
    let Ok(entries) = fs::read_dir(folder) else {
        return;
    };
    for entry in entries.flatten() {
        detach_if_dead(&entry.path());
    }
}

/// Says whether it has made the file.
fn create_if_missing(path: &Path) -> Result<bool> {
    match File::create_new(path) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(Code::NotFound.error("its folder does not exist"))
        }
        Err(error) => Err(error.into()),
    }
}

fn has_mount(path: &Path) -> Result<bool> {
    let status = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())?;
    Ok(status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// The options that the kernel and the helper spell alike.
fn access_options(options: FileOptions) -> &'static str {
    match options.for_user {
        Some(_) => "default_permissions,allow_other",
        None => "default_permissions",
    }
}

fn mount_directly(path: &Path, options: FileOptions) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let data = CString::new(format!(
        "fd={},rootmode={:o},user_id={},group_id={},{}",
        device.as_raw_fd(),
        libc::S_IFREG,
        getuid().as_raw(),
        getgid().as_raw(),
        access_options(options)
    ))?;

    let mut flags = MountFlags::NODEV | MountFlags::NOSUID;
    flags.set(MountFlags::RDONLY, options.is_read_only);
    rustix::mount::mount(SOURCE, path, "fuse", flags, data.as_c_str())?;
    Ok(device.into())
}

/// `fusermount3` sends the descriptor over a socket, whose number it finds in its environment.
fn mount_with_helper(path: &Path, options: FileOptions) -> io::Result<OwnedFd> {
    let (our_end, its_end) = UnixStream::pair()?;
    let mode = if options.is_read_only { "ro" } else { "rw" };
    let output = Command::new("fusermount3")
        .arg("-o")
        .arg(format!(
            "fsname={SOURCE},{mode},{}",
            access_options(options)
        ))
        .arg("--")
        .arg(path)
        .env("_FUSE_COMMFD", "0")
        .stdin(OwnedFd::from(its_end))
        .output()?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(complaint.trim_end()));
    }

    let mut descriptors = Vec::new();
    channel::receive(&our_end, &mut [0], &mut descriptors)?;
    descriptors
        .pop()
        .ok_or_else(|| io::Error::other("fusermount3 sent no descriptor"))
}

fn detach(path: &Path) {
    // Without root, only the setuid helper may unmount.
    if rustix::mount::unmount(path, UnmountFlags::DETACH) == Err(Errno::PERM) {
        // If that fails too, the mount stays, and whoever next uses the path tries again.
        let _ = Command::new("fusermount3")
            .args(["-uzq", "--"])
            .arg(path)
            .stdin(Stdio::null())
            .status();
    }
}
