//! The folder for one VM's files.

use std::fs::File;
use std::io;

use snapblk_backend::fuse;
use snapblk_cache::host::root::Root;
use tempfile::TempDir;

/// Deleted when dropped. Its lock tells it from one that a killed `run` left.
pub struct Scratch {
    lock: File,
    folder: TempDir,
}

impl Scratch {
    pub fn new(root: &Root) -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("vm-")
            .tempdir_in(root.run())?;
        let lock = File::open(folder.path())?;
        lock.lock().map(|()| Self { lock, folder })
    }

    /// A path that is short enough for a socket, and free of anything that a VMM's options would mangle,
    /// wherever the root lies.
    pub fn path(&self, name: &str) -> String {
        format!(
            "{}/{name}",
            snapblk_cache::host::process::path_for_others(&self.lock)
        )
    }

    /// Another descriptor of it, without the lock.
    pub fn open(&self) -> io::Result<File> {
        File::open(self.folder.path())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        fuse::detach_dead_mounts(self.folder.path());
    }
}
