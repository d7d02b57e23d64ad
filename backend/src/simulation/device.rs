//! The files and folders of a root as the device has them, and what a power cut leaves of them.
//!
//! Until its folder is synced, each name may lead where it did before, or where it does now.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::fstat;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::format::PREAMBLE_BYTES;
use snapblk_cache::model::id::LayerId;

use super::contents::Contents;

/// The inode that each file name leads to.
type Names = BTreeMap<OsString, u64>;

struct Folder {
    path: PathBuf,
    /// Whether its own name is durable.
    is_named: bool,
    durable: Names,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A layer's blocks, which also change through mappings and by punching.
    Data,
    Catalog,
    Other,
}

/// A file that the device knows of.
pub struct TrackedFile {
    pub role: Role,
    pub contents: Contents,
}

impl TrackedFile {
    fn new(role: Role) -> Self {
        Self {
            role,
            contents: Contents::default(),
        }
    }
}

pub struct Device {
    root: Root,
    /// In the order of their making, since random IDs would keep a seed from replaying.
    folders: Vec<Folder>,
    /// By inode.
    files: HashMap<u64, TrackedFile>,
}

impl Device {
    /// Takes the root's catalog and its one layer as durable.
    pub fn new(root: &Root, base: LayerId) -> Self {
        let mut device = Self {
            root: root.clone(),
            folders: Vec::new(),
            files: HashMap::new(),
        };

        for path in [root.path().into(), root.layer(base)] {
            let durable = names_in(&path);
            for name in durable.keys() {
                device.observe(&path.join(name)).sync();
            }
            device.folders.push(Folder {
                path,
                is_named: true,
                durable,
            });
        }
        device
    }

    /// Notes the folder of a new layer.
    pub fn add_folder(&mut self, path: PathBuf) {
        self.folders.push(Folder {
            path,
            is_named: false,
            durable: Names::new(),
        });
    }

    pub fn file(&mut self, file: BorrowedFd<'_>) -> &mut TrackedFile {
        let inode = fstat(file).unwrap().st_ino;
        self.files
            .entry(inode)
            .or_insert_with(|| TrackedFile::new(role_of(&path_of(file), &self.root)))
    }

    pub fn sync_folder(&mut self, folder: BorrowedFd<'_>) {
        let path = path_of(folder);
        let names_layers = path == self.root.layers();
        for folder in &mut self.folders {
            folder.is_named |= names_layers;
            if folder.path == path {
                folder.durable = names_in(&path);
            }
        }
    }

    /// Makes the real files into one of the states that the next boot could find. None may be open.
    pub fn cut_power(&mut self, random: &mut Rng) {
        for folder in std::mem::take(&mut self.folders) {
            if !folder.path.exists() {
                continue;
            }
            if !folder.is_named && random.bool() {
                fs::remove_dir_all(&folder.path).unwrap();
                continue;
            }

            self.rebuild_folder(&folder, random);
            for name in ["live", "filled"] {
                self.age_stamp(&folder.path.join(name));
            }
            self.folders.push(Folder {
                durable: names_in(&folder.path),
                path: folder.path,
                is_named: true,
            });
        }
    }

    fn rebuild_folder(&mut self, folder: &Folder, random: &mut Rng) {
        let cached = names_in(&folder.path);
        for name in cached.keys() {
            self.observe(&folder.path.join(name));
        }

        let names: BTreeSet<_> = cached.keys().chain(folder.durable.keys()).collect();
        for name in names {
            let cached_inode = cached.get(name).copied();
            let surviving_inode = if random.bool() {
                cached_inode
            } else {
                folder.durable.get(name).copied()
            };
            let path = folder.path.join(name);
            self.rebuild_file(&path, cached_inode, surviving_inode, random);
        }
    }

    fn rebuild_file(
        &mut self,
        path: &Path,
        cached_inode: Option<u64>,
        surviving_inode: Option<u64>,
        random: &mut Rng,
    ) {
        let Some(inode) = surviving_inode else {
            remove_if_present(path);
            return;
        };
        let survivor = self.files.entry(inode);
        let contents = &mut survivor.or_insert(TrackedFile::new(Role::Other)).contents;
        contents.write_back_some(random);
        if cached_inode == surviving_inode && contents.is_durable() {
            return;
        }

        remove_if_present(path);
        let file = File::create(path).unwrap();
        contents.restore(&file);
        // The new file may have the number of an inode that is gone.
        self.files.remove(&file.metadata().unwrap().ino());
        self.observe(path).sync();
    }

    /// Makes the stamp of a map, if the layer has that map, name an earlier boot.
    fn age_stamp(&mut self, path: &Path) {
        if let Ok(map) = File::options().write(true).open(path) {
            map.write_all_at(b"!", PREAMBLE_BYTES as u64).unwrap();
            self.observe(path).sync();
        }
    }

    fn observe(&mut self, path: &Path) -> &mut Contents {
        let file = File::open(path).unwrap();
        let contents = &mut self.file(file.as_fd()).contents;
        contents.observe(file.as_fd());
        contents
    }
}

fn role_of(path: &Path, root: &Root) -> Role {
    if path.ends_with("data") {
        Role::Data
    } else if path.parent() == Some(root.path()) {
        Role::Catalog
    } else {
        Role::Other
    }
}

fn remove_if_present(path: &Path) {
    if path.exists() {
        fs::remove_file(path).unwrap();
    }
}

/// SQLite's shared index is left out: the first connection rebuilds it.
fn names_in(folder: &Path) -> Names {
    let mut names = Names::new();
    for entry in fs::read_dir(folder).unwrap() {
        let entry = entry.unwrap();
        if entry.file_type().unwrap().is_file() && entry.file_name() != "catalog.db-shm" {
            names.insert(entry.file_name(), entry.ino());
        }
    }
    names
}

fn path_of(file: BorrowedFd<'_>) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap()
}
