//! Finds a file by its path, and lists or reads it.

use serde::{Deserialize, Serialize};
use snapblk_cache::{Code, Result};

use super::walk::{ROOT_PATH, join};
use crate::image::ext4::FileType;
use crate::image::ext4::view::{OpenInode, View};
use crate::image::quote::quoted;

/// Linux has the same limit.
const MAX_SYMLINK_HOPS: usize = 40;
/// A file that is larger than its filesystem is mostly holes. Up to this size it is read all the same.
const MAX_SPARSE_BYTES: u64 = 1 << 30;

/// What a listing says of one file.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileInfo {
    /// Its absolute path, without symbolic links on the way.
    pub path: Vec<u8>,
    /// Its type.
    pub file_type: FileType,
    /// The permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its length.
    pub size_bytes: u64,
    /// When it was modified, in seconds since 1970.
    pub modified_seconds: i64,
    /// The nanoseconds after that.
    pub modified_nanoseconds: u32,
    /// The number of its inode.
    pub inode: u32,
    /// How many links it has.
    pub links: u16,
    /// What a symbolic link points to.
    pub target: Option<Vec<u8>>,
}

/// The entries of a folder, in the order of their names. Any other file is listed by itself.
pub fn list(view: &mut View<'_>, path: &[u8]) -> Result<Vec<FileInfo>> {
    let (real_path, inode) = match resolve(view, path, LastLink::Follow) {
        Ok((real_path, inode)) if inode.is_folder() => (real_path, inode),
        Err(error) if error.code != Code::NotFound => return Err(error),
        _ => resolve(view, path, LastLink::Keep)?,
    };
    if !inode.is_folder() {
        return describe(view, vec![real_path], &[inode]);
    }

    let mut paths = Vec::new();
    let mut numbers = Vec::new();
    for (name, number) in view.listing(&inode)?.entries {
        paths.push(join(view, &real_path, &name)?);
        numbers.push(number);
    }
    let inodes = view.inodes(&numbers)?;
    describe(view, paths, &inodes)
}

/// Gives `write` the bytes of a regular file, and returns how many they are.
pub fn read(
    view: &mut View<'_>,
    path: &[u8],
    write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    let (_, inode) = resolve(view, path, LastLink::Follow)?;
    if inode.file_type != FileType::Regular {
        return Err(Code::Usage.error(format!(
            "{} is no regular file; \"snapblk files ls\" shows what it is",
            quoted(path)
        )));
    }
    let contents = view.contents_of(&inode)?;
    if contents.size_bytes > view.size_bytes().max(MAX_SPARSE_BYTES) {
        return Err(Code::Unsupported.error(format!(
            "{} has {} bytes, which is more than its filesystem; export a tar, which keeps its holes",
            quoted(path),
            contents.size_bytes
        )));
    }
    view.copy(&contents, 0..contents.size_bytes, write)?;
    Ok(contents.size_bytes)
}

fn describe(
    view: &mut View<'_>,
    paths: Vec<Vec<u8>>,
    inodes: &[OpenInode],
) -> Result<Vec<FileInfo>> {
    let is_link = |inode: &&OpenInode| inode.file_type == FileType::Symlink;
    let links = view.contents(&Vec::from_iter(inodes.iter().filter(is_link)))?;
    view.prefetch(&links)?;
    let mut links = links.iter();

    let mut infos = Vec::new();
    for (path, inode) in paths.into_iter().zip(inodes) {
        let link = if is_link(&inode) { links.next() } else { None };
        let fields = &inode.fields;
        infos.push(FileInfo {
            path,
            file_type: inode.file_type,
            mode: fields.permissions(),
            uid: fields.uid(),
            gid: fields.gid(),
            size_bytes: fields.size_bytes(),
            modified_seconds: fields.modified().seconds,
            modified_nanoseconds: fields.modified().nanoseconds,
            inode: inode.number,
            links: fields.links(),
            target: link.map(|link| view.target(link)).transpose()?,
        });
    }
    Ok(infos)
}

/// What to do if a path ends in a symbolic link.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastLink {
    Follow,
    Keep,
}

/// Follows a path as the guest would, so no link leads out of the filesystem. Returns the path without its links.
fn resolve(view: &mut View<'_>, path: &[u8], last_link: LastLink) -> Result<(Vec<u8>, OpenInode)> {
    let names_of =
        |path: &[u8]| Vec::from_iter(path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec));
    let missing = |why: &str| Code::NotFound.error(format!("{} {why}", quoted(path)));

    // The next name is the last.
    let mut names = names_of(path);
    let mut ancestors = Vec::new();
    let mut here = (ROOT_PATH.to_vec(), view.root()?);
    let mut hops = 0;
    while let Some(name) = names.pop() {
        let (folder_path, folder) = &here;
        if !folder.is_folder() {
            return Err(missing(&format!(
                "does not exist, since {} is no folder",
                quoted(folder_path)
            )));
        }
        if name.is_empty() || name == b"." {
            continue;
        }
        if name == b".." {
            here = ancestors.pop().unwrap_or(here);
            continue;
        }

        let number = view.listing(folder)?.find(&name);
        let inode = view.inode(number.ok_or_else(|| missing("does not exist"))?)?;
        let is_kept = names.is_empty() && last_link == LastLink::Keep;
        if inode.file_type != FileType::Symlink || is_kept {
            let child = (join(view, folder_path, &name)?, inode);
            ancestors.push(std::mem::replace(&mut here, child));
            continue;
        }

        hops += 1;
        if hops > MAX_SYMLINK_HOPS {
            return Err(missing(&format!(
                "leads through more than {MAX_SYMLINK_HOPS} symbolic links"
            )));
        }
        let link = view.contents_of(&inode)?;
        let target = view.target(&link)?;
        if target.starts_with(ROOT_PATH) {
            here = ancestors.drain(..).next().unwrap_or(here);
        }
        names.extend(names_of(&target));
    }
    Ok(here)
}
