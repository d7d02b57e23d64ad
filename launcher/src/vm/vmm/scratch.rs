//! The folder that holds one VM's files and sockets for as long as its `run` lasts.

use std::fs::File;
use std::io;

use snapblk_backend::fuse;
use snapblk_cache::host::process;
use snapblk_cache::host::root::Root;
use tempfile::TempDir;

use super::drives::{Drive, path_through_stdin};

/// What the folder can hold.
#[derive(Clone, Copy, Debug)]
pub enum VmFile {
    /// A drive's vhost-user socket, or the file that it is mounted on.
    Drive(Drive),
    Kernel,
    Initramfs,
    FirecrackerConfig,
    FirecrackerApi,
    /// Firecracker's end of the guest's vsock device.
    Vsock,
    /// QEMU's end of the guest's serial port.
    SerialPort,
    /// The mount that a suspend writes the guest's memory to.
    Pages,
    /// The saved state that a trial is loaded from.
    State,
    /// The mount of a trial's memory.
    Memory,
}

impl VmFile {
    pub(super) fn name(self) -> String {
        let name = match self {
            Self::Drive(drive) => return drive.file_name(),
            Self::Kernel => "kernel",
            Self::Initramfs => "initramfs",
            Self::FirecrackerConfig => "firecracker.json",
            Self::FirecrackerApi => "api",
            Self::Vsock => "vsock",
            Self::SerialPort => "guest",
            Self::Pages => "pages",
            Self::State => "state",
            Self::Memory => "memory",
        };
        name.into()
    }

    /// The path of this file for a VMM that has the folder as its standard input.
    pub(super) fn path_in_vmm(self) -> String {
        path_through_stdin(&self.name())
    }
}

/// The folder is deleted when this is dropped.
pub struct Scratch {
    /// The folder itself, locked. This tells it from one that a killed `run` has left behind.
    lock: File,
    folder: TempDir,
}

impl Scratch {
    pub fn new(root: &Root) -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("vm-")
            .tempdir_in(root.run())?;
        let lock = File::open(folder.path())?;
        lock.lock()?;
        Ok(Self { lock, folder })
    }

    /// The path leads through `/proc`. So wherever the root lies, it is short enough for a socket,
    /// and has no character that a VMM's options would take for a separator.
    pub fn path(&self, file: VmFile) -> String {
        format!("{}/{}", process::path_for_others(&self.lock), file.name())
    }

    /// Opens the folder again, without the lock.
    pub fn open_folder(&self) -> io::Result<File> {
        File::open(self.folder.path())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // The mount of a backend that was killed would keep the folder from being deleted.
        fuse::detach_dead_mounts(self.folder.path());
    }
}
