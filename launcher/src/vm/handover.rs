//! Gives Firecracker the files that it saves a VM to, and loads one from.

use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::MemfdFlags;
use snapblk_backend::fuse::MemoryDiffFile;
use snapblk_cache::Result;
use snapblk_cache::host::process;

use super::vmm::{Scratch, VmFile};
use crate::engine::memory::Capture;
use crate::engine::privileged::Jail;

const READABLE_BY_ALL: u32 = 0o444;

/// A file that we have open, and the path by which Firecracker opens it.
pub struct Handed<T> {
    pub file: T,
    pub path: String,
}

/// A way for files to reach one Firecracker. A path is good for as long as this and its file last.
pub trait Handover {
    /// An empty file for the state of the VM's CPUs and devices.
    ///
    /// It lies in memory, since Firecracker syncs it while the guest is paused.
    fn state_file(&self) -> Result<Handed<File>>;

    /// A file that turns the pages which Firecracker writes into the new layer of `memory`.
    fn pages_file(&self, memory: &Capture<'_>) -> Result<Handed<MemoryDiffFile>>;

    /// Lets Firecracker read a VM's memory.
    fn memory_file(&self, file: File) -> Result<Handed<File>>;

    /// Returns `None` if Firecracker can open whatever we mount.
    fn jail(&self) -> Option<&Jail>;
}

/// A Firecracker that runs as our user, outside any jail, opens our descriptors through `/proc`.
impl Handover for Scratch {
    fn state_file(&self) -> Result<Handed<File>> {
        let file = rustix::fs::memfd_create("vm-state", MemfdFlags::CLOEXEC)?;
        Ok(through_proc(file.into()))
    }

    fn pages_file(&self, memory: &Capture<'_>) -> Result<Handed<MemoryDiffFile>> {
        let mut file = diff_file_for(memory)?;
        let path = file.mount_briefly(Path::new(&self.path(VmFile::Pages)))?;
        Ok(Handed { file, path })
    }

    fn memory_file(&self, file: File) -> Result<Handed<File>> {
        Ok(through_proc(file))
    }

    fn jail(&self) -> Option<&Jail> {
        None
    }
}

/// Any other Firecracker gets its files from a helper that is the superuser.
impl Handover for &Jail {
    fn state_file(&self) -> Result<Handed<File>> {
        let (file, path) = self.add_file()?;
        Ok(Handed { file, path })
    }

    fn pages_file(&self, memory: &Capture<'_>) -> Result<Handed<MemoryDiffFile>> {
        let file = diff_file_for(memory)?;
        let (connection, path) = self.add_fuse_file()?;
        file.serve_mount(connection.into(), self.vmm_user())?;
        Ok(Handed { file, path })
    }

    fn memory_file(&self, file: File) -> Result<Handed<File>> {
        // Each fork has a user of its own. On the host, the file's folder keeps all of them out.
        let mode = file.metadata()?.mode();
        if mode & READABLE_BY_ALL != READABLE_BY_ALL {
            file.set_permissions(Permissions::from_mode(mode | READABLE_BY_ALL))?;
        }
        let path = self.add_host_file(&file)?;
        Ok(Handed { file, path })
    }

    fn jail(&self) -> Option<&Jail> {
        Some(self)
    }
}

fn diff_file_for(memory: &Capture<'_>) -> Result<MemoryDiffFile> {
    MemoryDiffFile::new(memory.top(), memory.size_bytes(), memory.is_bottom())
}

fn through_proc(file: File) -> Handed<File> {
    let path = process::path_for_others(&file);
    Handed { file, path }
}
