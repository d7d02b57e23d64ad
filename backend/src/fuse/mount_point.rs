//! The file that a mount covers.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use fuser::{Config, Filesystem, MountOption, Session, SessionACL};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use snapblk_cache::{Code, Context, Result};

use super::file::FileOptions;

const REMEDY: &str = "FUSE needs /dev/fuse, and without root, fusermount3 from the fuse3 package";

/// A file to mount over. Dropping it takes the mount away, and the file too if we made it.
#[derive(Debug)]
pub struct MountPoint {
    path: PathBuf,
    /// Whether we made the file, and have yet to remove it.
    owns_file: bool,
    is_mounted: bool,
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
            is_mounted: false,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_mounted(&self) -> bool {
        self.is_mounted
    }

    /// Serves `file` here on a thread, which calls `on_unmount` once the mount is gone and nobody has
    /// the file open.
    pub fn mount(
        &mut self,
        file: impl Filesystem,
        options: FileOptions,
        on_unmount: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let session = Session::new(file, &self.path, &mount_config(options)).map_err(|error| {
            let path = self.path.display();
            let cause = error.to_string();
            let cause = cause.trim_end();
            Code::Failed.error(format!("cannot mount {path}: {cause}; {REMEDY}"))
        })?;
        self.is_mounted = true;

        thread::Builder::new().name("fuse".into()).spawn(move || {
            if let Err(error) = session.run() {
                tracing::error!("FUSE: {error}");
            }
            on_unmount();
        })?;
        Ok(())
    }

    /// Notes that someone else has unmounted it, so that whatever is mounted there next is left alone.
    pub fn note_unmounted(&mut self) {
        self.is_mounted = false;
    }

    /// Takes the mount from its path. Whoever has the file open can go on using it.
    pub fn detach(&mut self) {
        if self.is_mounted {
            self.is_mounted = false;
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

fn mount_config(options: FileOptions) -> Config {
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName("snapblk".into()),
        MountOption::DefaultPermissions,
    ];
    if options.is_read_only {
        config.mount_options.push(MountOption::RO);
    }
    config.acl = match options.for_user {
        Some(_) => SessionACL::All,
        None => SessionACL::Owner,
    };
    config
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
