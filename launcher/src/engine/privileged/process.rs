//! What `/proc` tells of another process, to its own user and to the superuser.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use snapblk_backend::fuse::mounter;
use snapblk_cache::host::process;

/// The start time's place among the fields of `stat` that follow the program's name.
const START_TIME_FIELD: usize = 19;

/// A process's folder in `/proc`. It never leads to a later process that gets the same ID.
pub struct ProcessFolder {
    folder: File,
}

impl ProcessFolder {
    pub fn open(pid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}")).map(Self::from)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        process::path_for_us(&self.folder).join(name)
    }

    /// Our path to the file that the process knows by `path`.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        match path.strip_prefix("/") {
            Ok(from_root) => self.path("root").join(from_root),
            Err(_) => self.path("cwd").join(path),
        }
    }

    /// A text that differs between any two processes that have had this ID, even across reboots.
    pub fn birth(&self) -> io::Result<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let stat = fs::read(self.path("stat"))?;
        let stat = String::from_utf8_lossy(&stat);
        // The name is in parentheses, and may have more of them.
        let (_, fields) = stat.rsplit_once(") ").unwrap_or_default();
        let start_time = fields.split(' ').nth(START_TIME_FIELD);
        let start_time = start_time.ok_or(io::ErrorKind::InvalidData)?;
        Ok(format!("{} {start_time}", boot.trim()))
    }

    /// Whether its `path` leads to the mount with this device number, and it has that mount open.
    ///
    /// The path alone proves nothing, since the process may still use an earlier mount there.
    pub fn has_open(&self, path: &Path, device: u64) -> io::Result<bool> {
        let is_on_mount =
            |path: &PathBuf| mounter::device_of(path).is_ok_and(|found| found == device);
        let mut meanings = vec![self.resolve(path)];
        if let Ok(own_entry) = path.strip_prefix("/proc/self") {
            meanings.push(self.path(own_entry));
        }
        if !meanings.iter().any(is_on_mount) {
            return Ok(false);
        }

        for descriptor in fs::read_dir(self.path("fd"))? {
            if is_on_mount(&descriptor?.path()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl From<File> for ProcessFolder {
    fn from(folder: File) -> Self {
        Self { folder }
    }
}

impl AsFd for ProcessFolder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}
