//! The file that a mount covers.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use rustix::process::{getgid, getuid};
use snapblk_cache::ipc::channel;
use snapblk_cache::{Code, Context, Result};

use super::connection::KernelConnection;
use super::mounter::{self, MountAccess, Mounted, Mounter, SOURCE};
use crate::options::FileOptions;

const REMEDY: &str = "FUSE needs /dev/fuse, and without root, fusermount3 from the fuse3 package";

/// Where to mount.
#[derive(Debug)]
pub enum MountSite {
    /// A file to cover, or to make.
    Path(PathBuf),
    /// The file that someone else mounts on for us.
    Delegated(Box<dyn Mounter>),
}

/// A file to mount over. Dropping it takes the mount away, and the file too if we made it.
#[derive(Debug)]
pub struct MountPoint {
    path: PathBuf,
    /// Whether we made the file, and have yet to remove it.
    owns_file: bool,
    /// The device number of our mount, while that is at the path.
    device: Option<u64>,
    /// `None` if we mount and unmount by ourselves.
    mounter: Option<Box<dyn Mounter>>,
}

impl MountPoint {
    /// Makes the file if there is none. A mount that a killed process has left on it is replaced.
    pub fn claim(site: MountSite) -> Result<Self> {
        match site {
            MountSite::Path(path) => {
                Self::claim_path(&path).context(|| format!("cannot use {}", path.display()))
            }
            MountSite::Delegated(mounter) => Ok(Self {
                path: mounter.path().to_owned(),
                owns_file: false,
                device: None,
                mounter: Some(mounter),
            }),
        }
    }

    fn claim_path(path: &Path) -> Result<Self> {
        detach_if_dead(path);
        let owns_file = create_if_missing(path)?;
        mounter::check_mount_point(path)?;
        Ok(Self {
            path: fs::canonicalize(path)?,
            owns_file,
            device: None,
            mounter: None,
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
        let access = MountAccess {
            is_read_only: options.is_read_only,
            admits_others: options.for_user.is_some() || options.is_shared,
        };
        let mounted = match &self.mounter {
            Some(mounter) => mounter.mount(access),
            None => mount(&self.path, access)
                .map_err(|error| Code::Failed.error(format!("{error}; {REMEDY}"))),
        };

        let failed = || format!("cannot mount {}", self.path.display());
        let Mounted { connection, device } = mounted.context(failed)?;
        self.device = Some(device);
        KernelConnection::greet(connection, options.cache).context(failed)
    }

    /// Notes that someone else has unmounted it, so that whatever is mounted there next is left alone.
    pub fn note_unmounted(&mut self) {
        self.device = None;
    }

    /// Takes the mount from its path, unless someone else has. Whoever has the file open can go on using it.
    pub fn detach(&mut self) {
        let device = self.device.take();
        if let Some(mounter) = self.mounter.take() {
            mounter.detach();
        } else if device.is_some() && device == mounter::device_of(&self.path).ok() {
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

fn mount(path: &Path, access: MountAccess) -> io::Result<Mounted> {
    let connection = match mount_directly(path, access) {
        // Without root, only the setuid helper may mount.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            mount_with_helper(path, access)?
        }
        mounted => mounted?,
    };
    let device = mounter::device_of(path)?;
    Ok(Mounted { connection, device })
}

fn mount_directly(path: &Path, access: MountAccess) -> io::Result<OwnedFd> {
    let connection = mounter::open_connection()?;
    let server = (getuid().as_raw(), getgid().as_raw());
    mounter::mount_connection(&connection, path, access, server)?;
    Ok(connection.into())
}

/// `fusermount3` sends the descriptor over a socket, whose number it finds in its environment.
fn mount_with_helper(path: &Path, access: MountAccess) -> io::Result<OwnedFd> {
    let (our_end, its_end) = UnixStream::pair()?;
    let mode = if access.is_read_only { "ro" } else { "rw" };
    let output = Command::new("fusermount3")
        .arg("-o")
        .arg(format!("fsname={SOURCE},{mode},{}", access.options()))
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
