//! Reads a folder of the host into the tree that a tar of it would give.
//!
//! Only names and attributes are read here. The files' bytes stay where they are until the
//! filesystem is written.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Errno;
use snapblk_cache::host::medium;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Context, Result};

use super::contents::{Backing, Contents, Piece};
use super::ext4::LOST_AND_FOUND;
use super::host_file::{FileId, HostFile, cannot_read, open_beneath};
use super::node::{self, Attributes, Bytes, Device, Folder, Kind, Node, Time, Xattr};
use super::tree::{Item, ROOT, Tree};
use crate::progress::Progress;

/// Linux's limit on an extended attribute's value, and on the list of a file's attribute names.
const MAX_XATTR_BYTES: usize = 64 << 10;

/// Lists the open folder `top`, and everything below it.
pub fn read(top: File, root: &Root, progress: &Progress) -> Result<Tree> {
    let resolved_top = path_of(&top).canonicalize()?;
    if root.layers().canonicalize()?.starts_with(resolved_top) {
        return Err(Code::Usage.error(
            "the root lies inside it, so it would be copied into itself; use a --root elsewhere",
        ));
    }

    progress.stage("measuring", 0);
    let top_on_host = path_of(&top).join(".");
    let mut walk = Walk {
        top: Arc::new(top),
        tree: Tree::default(),
        unlisted: Vec::new(),
        first_names: HashMap::new(),
        xattr_buffer: vec![0; MAX_XATTR_BYTES],
        progress,
    };
    walk.add(b"", &top_on_host)?;
    while let Some(folder) = walk.unlisted.pop() {
        walk.list(&folder)?;
    }
    check_lost_and_found(&walk.tree)?;
    Ok(walk.tree)
}

/// Fails if the filesystem's own `lost+found` would replace one of the user's files.
fn check_lost_and_found(tree: &Tree) -> Result<()> {
    if let Some(found) = tree.child(ROOT, LOST_AND_FOUND)
        && !tree.is_folder(found)
    {
        return Err(Code::Unsupported.error(
            "its \"lost+found\" is not a folder, and ext4 needs that name for one; rename it",
        ));
    }
    Ok(())
}

/// A short path that leads to an open folder, however deep it lies and wherever it is moved.
fn path_of(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

/// A walk in progress. Each `path` is relative to the top, and is the file's path in the tree as
/// well. Each `on_host` is a path by which the kernel finds the same file.
struct Walk<'a> {
    top: Arc<File>,
    tree: Tree,
    /// The folders that are in the tree, and whose entries are not yet. They are kept as paths, so
    /// that a deep tree takes no more descriptors than a flat one.
    unlisted: Vec<Bytes>,
    /// For each file with several names, the name under which it was first seen.
    first_names: HashMap<FileId, Bytes>,
    xattr_buffer: Vec<u8>,
    progress: &'a Progress,
}

impl Walk<'_> {
    /// Adds the entries of one folder.
    fn list(&mut self, path: &[u8]) -> Result<()> {
        let folder = open_beneath(&self.top, path).context(|| cannot_read(path))?;
        let entries = fs::read_dir(path_of(&folder)).context(|| cannot_read(path))?;
        for entry in entries {
            let entry = entry.context(|| cannot_read(path))?;
            let child = Path::new(OsStr::from_bytes(path)).join(entry.file_name());
            self.add(child.as_os_str().as_bytes(), &entry.path())?;
        }
        Ok(())
    }

    fn add(&mut self, path: &[u8], on_host: &Path) -> Result<()> {
        let metadata = fs::symlink_metadata(on_host).context(|| cannot_read(path))?;
        let item = self.item(path, on_host, &metadata);
        if let Some(item) = item.context(|| cannot_read(path))? {
            self.tree.add(path, item).context(|| cannot_read(path))?;
        }

        if metadata.is_dir() {
            self.unlisted.push(path.into());
        }
        self.progress.advance(metadata.len())
    }

    /// Returns `None` for a file that is left out.
    fn item(&mut self, path: &[u8], on_host: &Path, metadata: &Metadata) -> Result<Option<Item>> {
        let id = FileId::of(metadata);
        let has_other_names = metadata.nlink() > 1 && !metadata.is_dir();
        if has_other_names && let Some(first_name) = self.first_names.get(&id) {
            return Ok(Some(Item::HardLink(first_name.clone())));
        }

        let kind = match FileType::from_raw_mode(metadata.mode()) {
            FileType::Directory => Kind::Folder(Folder::default()),
            FileType::RegularFile => Kind::File(self.contents(path, metadata)?),
            FileType::Symlink => {
                let target = fs::read_link(on_host)?;
                Kind::Symlink(target.as_os_str().as_bytes().into())
            }
            FileType::CharacterDevice => Kind::CharacterDevice(device(metadata)),
            FileType::BlockDevice => Kind::BlockDevice(device(metadata)),
            FileType::Fifo => Kind::Fifo,
            // A socket is of no use without the process that listens on it, and tar leaves it out.
            FileType::Socket | FileType::Unknown => return Ok(None),
        };
        let attributes = Attributes {
            mode: node::permissions(metadata.mode()),
            uid: metadata.uid(),
            gid: metadata.gid(),
            modified: Time {
                seconds: metadata.mtime(),
                nanoseconds: u32::try_from(metadata.mtime_nsec()).unwrap_or(0),
            },
            xattrs: self.xattrs(on_host)?,
        };

        if has_other_names {
            self.first_names.insert(id, path.into());
        }
        Ok(Some(Item::Node(Node { kind, attributes })))
    }

    /// Finds the parts of a regular file that are not holes.
    fn contents(&self, path: &[u8], metadata: &Metadata) -> Result<Contents> {
        let size_bytes = metadata.len();
        if size_bytes > MAX_DISK_BYTES {
            return Err(Code::Unsupported
                .error("it is longer than the largest disk, 8 TiB; move it out of the folder"));
        }
        let piece = |start: u64, end: u64| Piece {
            file_offset: start,
            backing_offset: start,
            bytes: end - start,
        };

        // Looking for holes costs a sync, so only a file that is longer than its space is asked.
        let is_sparse = metadata.blocks().saturating_mul(SECTOR_BYTES) < size_bytes;
        let mut pieces = Vec::new();
        if is_sparse {
            let file = open_beneath(&self.top, path)?;
            for extent in medium::allocated(&file, size_bytes)? {
                let end = extent.end.offset().min(size_bytes);
                pieces.push(piece(extent.start.offset(), end));
            }
        } else if size_bytes > 0 {
            pieces = vec![piece(0, size_bytes)];
        }

        let file = HostFile::new(Arc::clone(&self.top), path, metadata);
        Ok(Contents {
            backing: Backing::Host(Box::new(file)),
            size_bytes,
            pieces,
        })
    }

    /// The extended attributes that this user can see.
    fn xattrs(&mut self, on_host: &Path) -> Result<Vec<Xattr>> {
        let buffer = self.xattr_buffer.as_mut_slice();
        let names = match rustix::fs::llistxattr(on_host, &mut *buffer) {
            Ok(length) => buffer[..length].to_vec(),
            // The host's filesystem has no extended attributes.
            Err(Errno::NOTSUP) => return Ok(Vec::new()),
            Err(errno) => return Err(errno.into()),
        };

        let mut xattrs = Vec::new();
        for name in names.split(|&byte| byte == 0) {
            if name.is_empty() {
                continue;
            }
            match rustix::fs::lgetxattr(on_host, name, &mut *buffer) {
                Ok(length) => xattrs.push(Xattr {
                    name: name.into(),
                    value: buffer[..length].into(),
                }),
                // It has been removed since it was listed.
                Err(Errno::NODATA) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(xattrs)
    }
}

fn device(metadata: &Metadata) -> Device {
    Device {
        major: rustix::fs::major(metadata.rdev()),
        minor: rustix::fs::minor(metadata.rdev()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lists a folder that has one regular file, at `path`.
    fn read_with_file_at(path: &str) -> Result<Tree> {
        let scratch = tempfile::tempdir().unwrap();
        let root = Root::open(&scratch.path().join("root")).unwrap();
        let top = scratch.path().join("top");
        let file = top.join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "hello").unwrap();
        read(File::open(top).unwrap(), &root, &Progress::silent())
    }

    #[test]
    fn a_file_that_lost_and_found_would_replace_is_refused() {
        for path in ["lost+found/file", "sub/lost+found"] {
            assert!(read_with_file_at(path).unwrap().file(path).is_some());
        }

        let error = read_with_file_at("lost+found").err().expect("a refusal");
        assert_eq!(error.code, Code::Unsupported);
        assert!(error.message.contains("lost+found"), "{error}");
    }
}
