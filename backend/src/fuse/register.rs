//! The root's register of mounts, by which commands find those of snapshots, and those that have died.
//!
//! Each mount has a file in the root's `run` folder, which holds the mounted path. The keeper locks it,
//! and removes it when it ends in order. So an entry without a lock is that of a keeper that has died.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use snapblk_cache::Result;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::id::random_bits;

const PREFIX: &str = "mount-";
const ENTRY_EXTENSION: &str = "path";
const CONTROL_EXTENSION: &str = "control";

/// The entry of this process's mount. Dropping it removes it.
pub struct Registration {
    entry: PathBuf,
    _lock: Lock,
}

impl Registration {
    /// Makes an empty entry, which needs no space on the disk.
    pub fn new(root: &Root) -> Result<Self> {
        let name = format!("{PREFIX}{:032x}.{ENTRY_EXTENSION}", random_bits());
        let entry = root.run().join(name);
        let lock = Lock::wait(&entry)?;
        Ok(Self { entry, _lock: lock })
    }

    pub fn set_file(&self, file: &Path) {
        if let Err(error) = fs::write(&self.entry, file.as_os_str().as_bytes()) {
            tracing::warn!("\"snapblk doctor\" will not notice if this mount dies: {error}");
        }
    }

    /// Where the mount takes commands, unless it is a disk's. A disk has a socket of its own.
    pub fn control_socket(&self) -> PathBuf {
        self.entry.with_extension(CONTROL_EXTENSION)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // An entry that stays is removed by the next `gc`.
        let _ = fs::remove_file(&self.entry);
    }
}

/// An entry, as another process finds it.
struct Entry {
    path: PathBuf,
    file: PathBuf,
    has_keeper: bool,
}

/// The control sockets that mounts of snapshots and of suspended VMs may be listening on.
pub fn frozen_mount_sockets(root: &Root) -> Result<Vec<PathBuf>> {
    files_with_extension(root, CONTROL_EXTENSION)
}

/// A file whose keeper has died, and on which no other mount has been made since.
#[derive(Debug, PartialEq, Eq)]
pub struct DeadMount {
    /// The path that it was mounted on.
    pub file: PathBuf,
    /// Whether it is still there. Whoever had it open gets errors either way.
    pub is_at_path: bool,
}

/// The mounts that have died, as far as [`forget_ended_mounts`] has left them.
pub fn dead_mounts(root: &Root) -> Result<Vec<DeadMount>> {
    let entries = read_entries(root)?;
    let mut dead = Vec::new();
    for entry in &entries {
        let was_mounted = !entry.file.as_os_str().is_empty();
        if !was_mounted || is_served(&entry.file, &entries) {
            continue;
        }
        let mount = DeadMount {
            file: entry.file.clone(),
            is_at_path: has_dead_mount(&entry.file),
        };
        if !dead.contains(&mount) {
            dead.push(mount);
        }
    }
    Ok(dead)
}

/// Removes the entries of keepers that have died, once their mounts are gone too.
pub fn forget_ended_mounts(root: &Root) -> Result<()> {
    let entries = read_entries(root)?;
    for entry in &entries {
        let is_still_mounted = !is_served(&entry.file, &entries) && has_dead_mount(&entry.file);
        if entry.has_keeper || is_still_mounted {
            continue;
        }
        // A keeper may have made this entry just now, and be about to lock it.
        if let Some(_lock) = Lock::try_take(&entry.path)? {
            if_present(fs::remove_file(
                entry.path.with_extension(CONTROL_EXTENSION),
            ))?;
            if_present(fs::remove_file(&entry.path))?;
        }
    }
    Ok(())
}

fn is_served(file: &Path, entries: &[Entry]) -> bool {
    entries
        .iter()
        .any(|entry| entry.has_keeper && entry.file == file)
}

fn has_dead_mount(file: &Path) -> bool {
    match rustix::fs::statfs(file) {
        Err(Errno::NOTCONN) => true,
        // The file is in a folder that we may not enter, such as a jail.
        Err(Errno::ACCESS) => is_in_mount_table(file),
        _ => false,
    }
}

fn is_in_mount_table(file: &Path) -> bool {
    // The table writes these bytes in octal.
    let mut field = Vec::new();
    for &byte in file.as_os_str().as_bytes() {
        match byte {
            b' ' | b'\t' | b'\n' | b'\\' => field.extend(format!("\\{byte:03o}").bytes()),
            _ => field.push(byte),
        }
    }
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    table
        .split(|&byte| byte == b'\n')
        .any(|line| line.split(|&byte| byte == b' ').nth(1) == Some(&field))
}

fn read_entries(root: &Root) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for path in files_with_extension(root, ENTRY_EXTENSION)? {
        let Some(handle) = if_present(File::open(&path))? else {
            continue;
        };
        let has_keeper = handle.try_lock_shared().is_err();
        let Some(bytes) = if_present(fs::read(&path))? else {
            continue;
        };
        entries.push(Entry {
            path,
            file: OsString::from_vec(bytes).into(),
            has_keeper,
        });
    }
    Ok(entries)
}

fn files_with_extension(root: &Root, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for file in fs::read_dir(root.run())? {
        let file = file?;
        let is_ours = file.file_name().as_bytes().starts_with(PREFIX.as_bytes());
        let path = file.path();
        if is_ours && path.extension().is_some_and(|found| found == extension) {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}
