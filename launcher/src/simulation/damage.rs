//! The damage that an operator, or a store that misbehaves, can do to files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use walkdir::WalkDir;

use super::faults::ARCHIVED_MODE;

const DATABASE: &str = "catalog.db";
const LOG: &str = "catalog.db-wal";
const SHARED_MEMORY: &str = "catalog.db-shm";
/// This lies within an object's first frame, so only a full read finds damage there.
const OFFSET_IN_FIRST_FRAME: u64 = 32;

/// Archives, truncates, deletes or alters one layer's object, if the store has any. Returns which
/// of those it did.
pub fn damage_object(store: &Path, random: &mut Rng) -> Option<&'static str> {
    let choice = random.usize(..);
    let kind = random.u8(..4);
    let objects = objects_by_age(store);
    if objects.is_empty() {
        return None;
    }

    let path = &objects[choice % objects.len()];
    let file = File::options().write(true).open(path).unwrap();
    match kind {
        0 => {
            let mode = Permissions::from_mode(ARCHIVED_MODE);
            file.set_permissions(mode).unwrap();
            Some("archived")
        }
        1 => {
            let length = file.metadata().unwrap().len();
            file.set_len(length / 2).unwrap();
            Some("truncated")
        }
        2 => {
            fs::remove_file(path).unwrap();
            Some("deleted")
        }
        _ => {
            file.write_all_at(b"damage", OFFSET_IN_FIRST_FRAME).unwrap();
            Some("altered")
        }
    }
}

/// The objects' names are random, so only the order of their ages follows from the seed.
fn objects_by_age(store: &Path) -> Vec<PathBuf> {
    let mut objects = Vec::new();
    for entry in WalkDir::new(store.join("layers")).into_iter().flatten() {
        if entry.path().extension() == Some("vhs".as_ref()) {
            objects.push(entry.into_path());
        }
    }
    objects.sort_by_key(|object| object.metadata().unwrap().modified().unwrap());
    objects
}

/// Copies a catalog's files from one folder to another.
pub fn copy_catalog(from: &Path, to: &Path) {
    for name in [DATABASE, LOG] {
        fs::copy(from.join(name), to.join(name)).unwrap();
    }
}

/// Deletes, empties or overwrites a root's catalog, deletes its log, or puts the old copy in
/// `backup` back. Returns which of those it did.
pub fn damage_catalog(root: &Path, backup: &Path, random: &mut Rng) -> &'static str {
    let database = root.join(DATABASE);
    let log = root.join(LOG);
    // SQLite makes this file again from the log, and it need not exist.
    let _ = fs::remove_file(root.join(SHARED_MEMORY));

    match random.u8(..6) {
        0 => {
            fs::remove_file(database).unwrap();
            "catalog deleted"
        }
        1 => {
            fs::write(database, []).unwrap();
            "catalog emptied"
        }
        2 => {
            let garbage = [7; 9999];
            fs::remove_file(log).unwrap();
            fs::write(database, garbage).unwrap();
            "catalog overwritten"
        }
        3 => {
            fs::remove_file(log).unwrap();
            "log deleted"
        }
        _ => {
            copy_catalog(backup, root);
            "catalog rolled back"
        }
    }
}

/// Replaces a root with a copy of another, as a machine image does.
pub fn copy_root(from: &Path, to: &Path) {
    fs::remove_dir_all(to).unwrap();
    let status = Command::new("cp").arg("-a").args([from, to]).status();
    assert!(status.unwrap().success());
}
