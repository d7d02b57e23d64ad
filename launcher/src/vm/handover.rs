//! Gives Firecracker the files that it saves a VM to, and loads one from.

use std::fs::File;
use std::path::Path;

use rustix::fs::MemfdFlags;
use snapblk_backend::fuse::MemoryDiffFile;
use snapblk_cache::Result;
use snapblk_cache::host::process;

use super::vmm::{Scratch, VmFile};
use crate::engine::memory::Capture;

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
}

/// A Firecracker that runs as our user, outside any jail, opens our descriptors through `/proc`.
impl Handover for Scratch {
    fn state_file(&self) -> Result<Handed<File>> {
        let file = rustix::fs::memfd_create("vm-state", MemfdFlags::CLOEXEC)?;
        Ok(through_proc(file.into()))
    }

    fn pages_file(&self, memory: &Capture<'_>) -> Result<Handed<MemoryDiffFile>> {
        let file = MemoryDiffFile::new(
            memory.top(),
            memory.size_bytes(),
            memory.is_bottom(),
            Path::new(&self.path(VmFile::Pages)),
        )?;
        let path = file.path();
        Ok(Handed { file, path })
    }

    fn memory_file(&self, file: File) -> Result<Handed<File>> {
        Ok(through_proc(file))
    }
}

fn through_proc(file: File) -> Handed<File> {
    let path = process::path_for_others(&file);
    Handed { file, path }
}
