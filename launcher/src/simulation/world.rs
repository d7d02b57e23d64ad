//! The folders of three hosts and a store, and the processes that run on them.

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use snapblk_snapshotter::jobs::Collect;
use tempfile::TempDir;

use super::commands::Command;
use super::faults::{Conditions, Fault};
use super::observe::{Observation, Observer};
use super::paths::Paths;
use super::report::Report;
use super::{damage, images, process};
use crate::engine::commands::gc;
use crate::engine::host::HostConfig;

pub const HOSTS: usize = 3;
const DAY_SECONDS: i64 = 24 * 60 * 60;
/// No two hosts agree on the time.
const CLOCK_OFFSETS: [i64; HOSTS] = [0, DAY_SECONDS, -DAY_SECONDS];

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
        let store = folder.path().join("store");
        fs::create_dir(&store).unwrap();

        let paths = Paths {
            mount_point: store.clone(),
            store,
            export: folder.path().join("export"),
            layout: folder.path().join("layout"),
            observer_root: folder.path().join("observer"),
        };
        Self { folder, paths }
    }

    pub fn add_images(&self) {
        images::write_layout(&self.paths.layout);
    }

    pub fn root(&self, host: usize) -> PathBuf {
        self.folder.path().join(format!("host-{host}"))
    }

    pub fn run(&self, host: usize, command: &Command, fault: Option<Fault>) -> Vec<Report> {
        let conditions = self.conditions(CLOCK_OFFSETS[host], fault);
        process::run(conditions, |sender| {
            command.run(&self.root(host), &self.paths, sender);
        })
    }

    /// This runs in a forked process too, since only those may open catalogs.
    pub fn observe(&self) -> Observation {
        let mut messages = process::run(self.conditions(0, None), |sender| {
            let mut observer = Observer::new(&self.paths);
            let mut hosts = Vec::new();
            for host in 0..HOSTS {
                hosts.push(observer.observe_host(&self.root(host)));
            }
            let store = observer.observe_store();
            sender.send(&Observation { hosts, store });
        });
        messages.pop().unwrap()
    }

    fn conditions(&self, clock_offset_seconds: i64, fault: Option<Fault>) -> Conditions {
        let collector_root = self.folder.path().join("collector");
        let store = self.paths.mount_point.clone();
        Conditions {
            store: store.clone(),
            fault,
            clock_offset_seconds,
            collect_garbage: Box::new(move || collect_as_new_host(&collector_root, &store)),
        }
    }

    pub fn is_store_mounted(&self) -> bool {
        self.paths.store == self.paths.mount_point
    }

    /// Moves the store away, and leaves an empty mount point.
    pub fn unmount_store(&mut self) {
        self.paths.store = self.folder.path().join("unmounted");
        fs::rename(&self.paths.mount_point, &self.paths.store).unwrap();
        fs::create_dir(&self.paths.mount_point).unwrap();
    }

    /// Moves the store away, and puts an empty one with another ID in its place.
    pub fn swap_store(&mut self) {
        self.unmount_store();
        let identity = format!(r#"{{"version": 1, "requires": [], "id": "{:032x}"}}"#, 1);
        fs::write(self.paths.mount_point.join("store.json"), identity).unwrap();
    }

    pub fn remount_store(&mut self) {
        fs::remove_dir_all(&self.paths.mount_point).unwrap();
        fs::rename(&self.paths.store, &self.paths.mount_point).unwrap();
        self.paths.store.clone_from(&self.paths.mount_point);
    }

    /// Loses all that the store has, for good.
    pub fn empty_store(&self) {
        fs::remove_dir_all(&self.paths.store).unwrap();
        fs::create_dir(&self.paths.store).unwrap();
    }

    /// See [`damage::damage_object`].
    pub fn damage_object(&self, random: &mut Rng) -> Option<&'static str> {
        damage::damage_object(&self.paths.store, random)
    }

    /// Keeps a copy of a host's catalog, which [`Self::damage_catalog`] may put back.
    pub fn back_up_catalog(&self, host: usize) {
        let backup = self.backup(host);
        fs::create_dir_all(&backup).unwrap();
        damage::copy_catalog(&self.root(host), &backup);
    }

    /// See [`damage::damage_catalog`].
    pub fn damage_catalog(&self, host: usize, random: &mut Rng) -> &'static str {
        damage::damage_catalog(&self.root(host), &self.backup(host), random)
    }

    fn backup(&self, host: usize) -> PathBuf {
        self.folder.path().join(format!("backup-{host}"))
    }
}

/// Collects the store's garbage with no grace period. A host that has no history accepts whichever
/// store is at the URL, so this starts from an empty root each time.
fn collect_as_new_host(root: &Path, store: &Path) {
    // The first time, there is no root to delete.
    let _ = fs::remove_dir_all(root);
    let host_config = HostConfig::new(Some(root), store.to_str(), None).unwrap();
    let host = host_config.open().unwrap();
    gc::gc_remote(&host, Collect::default(), |_| Ok(())).unwrap();
}
