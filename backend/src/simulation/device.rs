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

pub struct Device {
    root: Root,
    /// In the order of their making, since random IDs would keep a seed from replaying.
    folders: Vec<Folder>,
    files: HashMap<u64, (Role, Contents)>,
}

impl Device {
    /// Takes the root's catalog as durable. Its layers are left out, and so never change.
    pub fn new(root: &Root) -> Self {
        let mut device = Self {
            root: root.clone(),
            folders: Vec::new(),
            files: HashMap::new(),
        };
        let durable = names_in(root.path());
        durable
            .keys()
            .for_each(|name| device.observe(&root.path().join(name)).sync());
        device.folders.push(Folder {
            path: root.path().into(),
            is_named: true,
            durable,
        });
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

    pub fn file(&mut self, file: BorrowedFd<'_>) -> (Role, &mut Contents) {
        let (role, contents) = self
            .files
            .entry(fstat(file).unwrap().st_ino)
            .or_insert_with(|| {
                let role = match path_of(file) {
                    path if path.ends_with("data") => Role::Data,
                    path if path.parent() == Some(self.root.path()) => Role::Catalog,
                    _ => Role::Other,
                };
                (role, Contents::default())
            });
        (*role, contents)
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

    /// Makes the real files into one of the states that the next boot could find. None is open.
    pub fn cut_power(&mut self, random: &mut Rng) {
        for Folder {
            path,
            is_named,
            durable,
        } in std::mem::take(&mut self.folders)
        {
            if !path.exists() || !is_named && random.bool() {
                let _ = fs::remove_dir_all(path);
                continue;
            }
            let cached = names_in(&path);
            cached
                .keys()
                .for_each(|name| _ = self.observe(&path.join(name)));
            for name in cached.keys().chain(durable.keys()).collect::<BTreeSet<_>>() {
                let survivor = if random.bool() {
                    cached.get(name)
                } else {
                    durable.get(name)
                };
                self.rebuild(&path.join(name), cached.get(name), survivor, random);
            }
            // The stamp of a live map now names an earlier boot.
            if let Ok(live) = File::options().write(true).open(path.join("live")) {
                live.write_all_at(b"!", PREAMBLE_BYTES as u64).unwrap();
                self.observe(&path.join("live")).sync();
            }
            self.folders.push(Folder {
                durable: names_in(&path),
                path,
                is_named: true,
            });
        }
    }

    fn rebuild(
        &mut self,
        path: &Path,
        cached: Option<&u64>,
        survivor: Option<&u64>,
        random: &mut Rng,
    ) {
        let contents = survivor.map(|&inode| {
            let (_, contents) = self
                .files
                .entry(inode)
                .or_insert((Role::Other, Contents::default()));
            contents.write_back_some(random);
            contents
        });
        if cached == survivor
            && contents
                .as_ref()
                .is_some_and(|contents| contents.is_durable())
        {
            return;
        }
        let _ = fs::remove_file(path);
        if let Some(contents) = contents {
            let file = File::create(path).unwrap();
            contents.restore(&file);
            self.files.remove(&file.metadata().unwrap().ino());
            self.observe(path).sync();
        }
    }

    fn observe(&mut self, path: &Path) -> &mut Contents {
        let file = File::open(path).unwrap();
        let (_, contents) = self.file(file.as_fd());
        contents.observe(file.as_fd());
        contents
    }
}

/// SQLite's shared index is left out: the first connection rebuilds it.
fn names_in(folder: &Path) -> Names {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let files = entries.filter(|entry| entry.file_type().unwrap().is_file());
    files
        .map(|entry| (entry.file_name(), entry.ino()))
        .filter(|(name, _)| name != "catalog.db-shm")
        .collect()
}

fn path_of(file: BorrowedFd<'_>) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap()
}
