//! The folders of three hosts and a store, and the harm that an operator or a store can do to them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;
use tempfile::TempDir;

use super::commands::{Command, Report};
use super::observe::{Observation, Observer};
use super::process::{self, ARCHIVED_MODE, Conditions, Trouble};
use crate::engine;
use crate::engine::host::Site;

pub const HOSTS: usize = 3;
const DAY_SECONDS: i64 = 24 * 60 * 60;
const CLOCK_OFFSETS: [i64; HOSTS] = [0, DAY_SECONDS, -DAY_SECONDS];
const CATALOG_FILES: [&str; 2] = ["catalog.db", "catalog.db-wal"];

#[derive(Clone)]
pub struct Paths {
    /// Where the hosts look for the store.
    pub mount_point: PathBuf,
    /// Where it is.
    store: PathBuf,
    pub export: PathBuf,
    scratch_root: PathBuf,
}

impl Paths {
    pub fn observer(&self) -> Observer {
        Observer::new(&self.store, &self.scratch_root)
    }
}

pub struct World {
    folder: TempDir,
    paths: Paths,
}

impl World {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("snapblk-hosts-")
            .tempdir_in("/dev/shm")
            .unwrap();
        let [mount_point, export, scratch_root] =
            ["store", "export", "scratch"].map(|name| folder.path().join(name));
        fs::create_dir(&mount_point).unwrap();
        Self {
            folder,
            paths: Paths {
                store: mount_point.clone(),
                mount_point,
                export,
                scratch_root,
            },
        }
    }

    pub fn root(&self, host: usize) -> PathBuf {
        self.folder.path().join(format!("host-{host}"))
    }

    pub fn run(&self, host: usize, command: &Command, trouble: Option<Trouble>) -> Vec<Report> {
        let conditions = self.conditions(CLOCK_OFFSETS[host], trouble);
        process::run(conditions, |reporter| {
            command.run(&self.root(host), &self.paths, reporter)
        })
    }

    pub fn observe(&self) -> Observation {
        let mut said = process::run(self.conditions(0, None), |reporter| {
            let mut observer = self.paths.observer();
            let hosts = (0..HOSTS)
                .map(|host| observer.host(&self.root(host)))
                .collect();
            reporter.say(&Observation {
                hosts,
                store: observer.store(),
            });
        });
        said.pop().unwrap()
    }

    fn conditions(&self, clock_offset_seconds: i64, trouble: Option<Trouble>) -> Conditions {
        let (store, root) = (
            self.paths.mount_point.clone(),
            self.folder.path().join("collector"),
        );
        let collect = Box::new(move || {
            // A host with no history takes whatever is at the URL.
            let _ = fs::remove_dir_all(&root);
            let host = Site::new(Some(&root), store.to_str(), None)
                .unwrap()
                .open()
                .unwrap();
            engine::commands::gc::gc_remote(&host, Duration::ZERO, Vec::new(), false).unwrap();
        });
        Conditions {
            store: self.paths.mount_point.clone(),
            trouble,
            clock_offset_seconds,
            collect,
        }
    }

    pub fn is_mounted(&self) -> bool {
        self.paths.store == self.paths.mount_point
    }

    /// Leaves an empty mount point, or with `is_swapped`, another store in its place.
    pub fn unmount(&mut self, is_swapped: bool) {
        self.paths.store = self.folder.path().join("away");
        fs::rename(&self.paths.mount_point, &self.paths.store).unwrap();
        fs::create_dir(&self.paths.mount_point).unwrap();
        if is_swapped {
            let identity = format!(r#"{{"version": 1, "requires": [], "id": "{:032x}"}}"#, 1);
            fs::write(self.paths.mount_point.join("store.json"), identity).unwrap();
        }
    }

    pub fn remount(&mut self) {
        fs::remove_dir_all(&self.paths.mount_point).unwrap();
        fs::rename(&self.paths.store, &self.paths.mount_point).unwrap();
        self.paths.store.clone_from(&self.paths.mount_point);
    }

    /// Loses the store for good.
    pub fn empty_store(&self) {
        fs::remove_dir_all(&self.paths.store).unwrap();
        fs::create_dir(&self.paths.store).unwrap();
    }

    /// Archives, truncates, deletes or alters one layer's object. Says which, if the store has any.
    pub fn harm_an_object(&self, random: &mut Rng) -> Option<&'static str> {
        let (place, kind) = (random.usize(..), random.u8(..4));
        let entries = walkdir::WalkDir::new(self.paths.store.join("layers"))
            .into_iter()
            .flatten();
        let mut objects: Vec<_> = entries
            .filter(|entry| entry.path().extension() == Some("vhs".as_ref()))
            .collect();
        // Their names are random, so only their ages can follow from the seed.
        objects.sort_by_key(|object| object.metadata().unwrap().modified().unwrap());
        let path = objects.get(place.checked_rem(objects.len())?)?.path();
        let file = File::options().write(true).open(path).unwrap();
        Some(
            match kind {
                0 => file
                    .set_permissions(Permissions::from_mode(ARCHIVED_MODE))
                    .map(|()| "archived"),
                1 => file
                    .set_len(file.metadata().unwrap().len() / 2)
                    .map(|()| "truncated"),
                2 => fs::remove_file(path).map(|()| "deleted"),
                // Within the first frame, so that only a full read shows it.
                _ => file.write_all_at(b"damage", 32).map(|()| "altered"),
            }
            .unwrap(),
        )
    }

    pub fn back_up_catalog(&self, host: usize) {
        for name in CATALOG_FILES {
            fs::copy(self.root(host).join(name), self.backup(host, name)).unwrap();
        }
    }

    /// Deletes, empties or overwrites a host's catalog, takes its log away, or puts an old copy back. Says which.
    pub fn harm_catalog(&self, host: usize, random: &mut Rng) -> &'static str {
        let [database, log] = CATALOG_FILES.map(|name| self.root(host).join(name));
        let _ = fs::remove_file(database.with_extension("db-shm"));
        let put_back =
            |name| fs::copy(self.backup(host, name), self.root(host).join(name)).map(drop);
        match random.u8(..6) {
            0 => fs::remove_file(database).map(|()| "catalog deleted"),
            1 => fs::write(database, []).map(|()| "catalog emptied"),
            2 => fs::remove_file(log)
                .and(fs::write(database, [7; 9999]))
                .map(|()| "catalog overwritten"),
            3 => fs::remove_file(log).map(|()| "log deleted"),
            _ => CATALOG_FILES
                .into_iter()
                .try_for_each(put_back)
                .map(|()| "catalog rolled back"),
        }
        .unwrap()
    }

    fn backup(&self, host: usize, name: &str) -> PathBuf {
        self.folder.path().join(format!("backup-{host}-{name}"))
    }
}

/// Replaces a root with a copy of another, as a machine image does.
pub fn copy_root(from: &Path, to: &Path) {
    fs::remove_dir_all(to).unwrap();
    assert!(
        std::process::Command::new("cp")
            .arg("-a")
            .args([from, to])
            .status()
            .unwrap()
            .success()
    );
}
