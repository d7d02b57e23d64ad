//! The file that a mount covers.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use fuser::{Config, Filesystem, MountOption, Session, SessionACL};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use snapblk_cache::{Code, Context, Result};

const REMEDY: &str = "FUSE needs /dev/fuse, and without root, fusermount3 from the fuse3 package";

/// A file that is mounted over. Dropping it takes the mount away, and the file too if it was made for that.
#[derive(Debug)]
pub struct Point {
    path: PathBuf,
    is_ours: bool,
    is_mounted: bool,
}

impl Point {
    /// Makes the file if there is none. A mount that a killed process has left on it is replaced.
    pub fn claim(path: &Path) -> Result<Self> {
        let claim =
            || {
                detach_if_dead(path);
                let is_ours = match File::create_new(path) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        return Err(Code::NotFound.error("its folder does not exist"));
                    }
                    made => made.map(|_| true)?,
                };
                if !fs::metadata(path)?.is_file() {
                    return Err(Code::Usage
                        .error("it is not a regular file; name one, or a path that is free"));
                }
                if rustix::fs::statx(
                    rustix::fs::CWD,
                    path,
                    rustix::fs::AtFlags::empty(),
                    rustix::fs::StatxFlags::empty(),
                )?
                .stx_attributes
                .contains(rustix::fs::StatxAttributes::MOUNT_ROOT)
                {
                    return Err(Code::Busy
                        .error("something is mounted there; stop that, or name another file"));
                }
                Ok(Self {
                    path: fs::canonicalize(path)?,
                    is_ours,
                    is_mounted: false,
                })
            };
        claim().context(|| format!("cannot use {}", path.display()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Serves `file` there on a thread, which calls `ended` once the mount is gone and nobody has it open.
    pub fn mount(
        &mut self,
        file: impl Filesystem,
        is_read_only: bool,
        is_for_others: bool,
        ended: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName("snapblk".into()),
            MountOption::DefaultPermissions,
        ];
        config
            .mount_options
            .extend(is_read_only.then_some(MountOption::RO));
        config.acl = if is_for_others {
            SessionACL::All
        } else {
            SessionACL::Owner
        };
        let session = Session::new(file, &self.path, &config).map_err(|error| {
            let cause = error.to_string();
            Code::Failed.error(format!(
                "cannot mount {}: {}; {REMEDY}",
                self.path.display(),
                cause.trim_end()
            ))
        })?;
        self.is_mounted = true;
        std::thread::Builder::new()
            .name("fuse".into())
            .spawn(move || {
                session
                    .run()
                    .unwrap_or_else(|error| tracing::error!("FUSE: {error}"));
                ended();
            })?;
        Ok(())
    }

    /// Notes that someone else has unmounted it, so that whatever is mounted there next is left alone.
    pub fn note_unmounted(&mut self) {
        self.is_mounted = false;
    }

    /// Takes the mount from its path. Whoever has the file open goes on with it. Says whether it was there.
    pub fn detach(&mut self) -> bool {
        let was_mounted = std::mem::take(&mut self.is_mounted);
        if was_mounted {
            detach(&self.path);
        }
        if std::mem::take(&mut self.is_ours) {
            let _ = fs::remove_file(&self.path);
        }
        was_mounted
    }
}

impl Drop for Point {
    fn drop(&mut self) {
        self.detach();
    }
}

/// Takes away the mount on a file, if the process that served it has died.
pub fn detach_if_dead(path: &Path) {
    if rustix::fs::statfs(path).is_err_and(|errno| errno == Errno::NOTCONN) {
        detach(path);
    }
}

fn detach(path: &Path) {
    if rustix::mount::unmount(path, UnmountFlags::DETACH) == Err(Errno::PERM) {
        let _ = Command::new("fusermount3")
            .args(["-uzq", "--"])
            .arg(path)
            .stdin(Stdio::null())
            .status();
    }
}

/// Takes away the mounts that killed processes have left in a folder, so that it can be deleted.
pub fn detach_dead_mounts(folder: &Path) {
    let Ok(entries) = std::fs::read_dir(folder) else {
        return;
    };
    for entry in entries.flatten() {
        detach_if_dead(&entry.path());
    }
}
