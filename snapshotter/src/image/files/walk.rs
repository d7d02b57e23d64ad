//! Goes through the folders of a filesystem, one level at a time.

use std::cmp::Ordering;
use std::collections::HashSet;

use snapblk_cache::{Code, Result};

use crate::image::ext4::damaged;
use crate::image::ext4::view::{Listing, OpenInode, View};
use crate::image::quote::quoted;

pub const ROOT_PATH: &[u8] = b"/";
/// Four times `PATH_MAX`, which a guest can exceed only with relative paths.
const MAX_PATH_BYTES: usize = 16 << 10;

/// A file under one of its names.
pub struct NamedFile {
    pub path: Vec<u8>,
    pub inode: OpenInode,
}

/// Reads each folder at most once.
pub struct Walker<'v, 'a> {
    pub view: &'v mut View<'a>,
    listed_folders: HashSet<u32>,
}

impl<'v, 'a> Walker<'v, 'a> {
    pub fn new(view: &'v mut View<'a>) -> Self {
        Self {
            view,
            listed_folders: HashSet::new(),
        }
    }

    pub fn root(&mut self) -> Result<NamedFile> {
        Ok(NamedFile {
            path: ROOT_PATH.to_vec(),
            inode: self.view.root()?,
        })
    }

    pub fn listings(&mut self, folders: &[&OpenInode]) -> Result<Vec<Listing>> {
        for folder in folders {
            if !self.listed_folders.insert(folder.number) {
                return Err(damaged("a folder has two names, or lies inside itself"));
            }
        }
        self.view.listings(folders)
    }

    /// Reads the inodes of some paths.
    pub fn open(&mut self, names: Vec<(Vec<u8>, u32)>) -> Result<Vec<NamedFile>> {
        let (paths, numbers): (Vec<_>, Vec<_>) = names.into_iter().unzip();
        let files = paths.into_iter().zip(self.view.inodes(&numbers)?);
        Ok(files
            .map(|(path, inode)| NamedFile { path, inode })
            .collect())
    }

    /// Returns these files, followed by all that lies below them.
    pub fn with_descendants(&mut self, mut files: Vec<NamedFile>) -> Result<Vec<NamedFile>> {
        let mut level_start = 0;
        while level_start < files.len() {
            let level = files[level_start..].iter();
            let folders = Vec::from_iter(level.filter(|file| file.inode.is_folder()));
            let inodes = Vec::from_iter(folders.iter().map(|folder| &folder.inode));

            let mut names = Vec::new();
            for (folder, listing) in folders.iter().zip(self.listings(&inodes)?) {
                for (name, number) in listing.entries {
                    names.push((join(self.view, &folder.path, &name)?, number));
                }
            }
            level_start = files.len();
            files.extend(self.open(names)?);
        }
        Ok(files)
    }
}

/// Every file, in [`path_order`].
pub fn all_files(view: &mut View<'_>) -> Result<Vec<NamedFile>> {
    let mut walker = Walker::new(view);
    let root = walker.root()?;
    let mut files = walker.with_descendants(vec![root])?;
    files.sort_by(|one, other| path_order(&one.path, &other.path));
    Ok(files)
}

pub fn join(view: &mut View<'_>, folder: &[u8], name: &[u8]) -> Result<Vec<u8>> {
    let prefix = if folder == ROOT_PATH { &[] } else { folder };
    let path = [prefix, b"/", name].concat();
    if path.len() > MAX_PATH_BYTES {
        return Err(Code::Unsupported.error(format!(
            "the path {} has more than {MAX_PATH_BYTES} bytes; shorten or remove it in a VM",
            quoted(&path)
        )));
    }
    view.spend(path.len())?;
    Ok(path)
}

/// Splits a path into its folder and its name. The root is its own folder.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let slash = path.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
    (&path[..slash.max(1)], &path[slash + 1..])
}

/// Orders paths by name, with the contents of each folder straight after it.
pub fn path_order(one: &[u8], other: &[u8]) -> Ordering {
    let rank = |&byte: &u8| if byte == b'/' { 0 } else { byte };
    one.iter().map(rank).cmp(other.iter().map(rank))
}
