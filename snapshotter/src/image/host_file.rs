//! Opens what lies in a folder that is being imported, without ever leaving that folder.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use snapblk_cache::{Code, Context, Error, Result};

use super::quote::quoted;

const PASS_THROUGH: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);
/// If the file has been swapped for a FIFO, opening it must not wait for a writer.
const READ: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK);

/// Opens `path`, which is relative to the folder `top`. An empty path stands for `top` itself.
///
/// It goes one name at a time, and follows no symlink. So a path can be of any length, and someone
/// who swaps a folder for a symlink during an import cannot make it read files elsewhere.
pub fn open_beneath(top: &File, path: &[u8]) -> io::Result<File> {
    if path.is_empty() {
        return top.try_clone();
    }
    let mut parents = path.split(|&byte| byte == b'/');
    let name = parents.next_back().unwrap_or_default();

    let mut folder = None;
    for parent in parents {
        let above = folder.as_ref().unwrap_or(top);
        folder = Some(open_child(above, parent, PASS_THROUGH)?);
    }
    open_child(folder.as_ref().unwrap_or(top), name, READ)
}

fn open_child(folder: &File, name: &[u8], flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
    let child = rustix::fs::openat(folder, name, flags, Mode::empty())?;
    Ok(child.into())
}

/// The start of a message about a file or folder that failed.
pub fn cannot_read(path: &[u8]) -> String {
    let path = if path.is_empty() { b"." } else { path };
    format!("cannot read {}", quoted(path))
}

/// What the names of one file have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
        }
    }
}

/// A regular file that has been listed, and whose bytes are still to be read.
pub struct HostFile {
    top: Arc<File>,
    path: Box<[u8]>,
    id: FileId,
    size_bytes: u64,
}

impl HostFile {
    pub fn new(top: Arc<File>, path: &[u8], metadata: &Metadata) -> Self {
        Self {
            top,
            path: path.into(),
            id: FileId::of(metadata),
            size_bytes: metadata.len(),
        }
    }

    /// Fails if the file has been shortened, or if another file has taken its place, of which the
    /// listed size would copy only a part. A file that has only grown, such as a log, is read up to
    /// that size, as tar reads it.
    pub fn open(&self) -> Result<File> {
        let file = open_beneath(&self.top, &self.path).context(|| cannot_read(&self.path))?;
        let metadata = file.metadata().context(|| cannot_read(&self.path))?;

        // Some network filesystems renumber their inodes, so the same size is enough as well.
        let is_same = FileId::of(&metadata) == self.id || metadata.len() == self.size_bytes;
        // Reading would not always show this, since a hole at the end of a file is never read.
        let is_shortened = metadata.len() < self.size_bytes;
        if !metadata.is_file() || !is_same || is_shortened {
            return Err(self.changed());
        }
        Ok(file)
    }

    /// Explains a failure to read the open file.
    pub fn read_error(&self, error: io::Error) -> Error {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            return self.changed();
        }
        Error::from(error).within(cannot_read(&self.path))
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.path.len()
    }

    fn changed(&self) -> Error {
        Code::Failed.error(format!(
            "{} changed during the import; stop whatever writes to it, and try again",
            quoted(&self.path)
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    /// Makes `top/sub/file`, and lists it.
    fn listed(scratch: &Path) -> HostFile {
        let path = scratch.join("top/sub/file");
        fs::create_dir_all(scratch.join("top/sub")).unwrap();
        fs::write(&path, "hello").unwrap();
        let top = Arc::new(File::open(scratch.join("top")).unwrap());
        HostFile::new(top, b"sub/file", &path.metadata().unwrap())
    }

    #[test]
    fn a_folder_that_is_swapped_for_a_symlink_is_not_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let file = listed(scratch.path());
        let inside = scratch.path().join("top/sub");
        fs::rename(&inside, scratch.path().join("outside")).unwrap();
        std::os::unix::fs::symlink("../outside", inside).unwrap();

        let message = file.open().unwrap_err().message;
        assert!(message.contains(r#"cannot read "sub/file""#), "{message}");
    }

    #[test]
    fn a_file_may_grow_but_not_give_way_to_a_longer_one() {
        let scratch = tempfile::tempdir().unwrap();
        let file = listed(scratch.path());
        let path = scratch.path().join("top/sub/file");
        fs::write(&path, "hello again").unwrap();
        file.open().unwrap();

        fs::write(scratch.path().join("other"), "another file").unwrap();
        fs::rename(scratch.path().join("other"), path).unwrap();
        let message = file.open().unwrap_err().message;
        assert!(message.contains("changed during the import"), "{message}");
    }

    #[test]
    fn a_file_that_has_been_shortened_is_not_opened() {
        let scratch = tempfile::tempdir().unwrap();
        let file = listed(scratch.path());
        fs::write(scratch.path().join("top/sub/file"), "hi").unwrap();

        let message = file.open().unwrap_err().message;
        assert!(message.contains("changed during the import"), "{message}");
    }
}
