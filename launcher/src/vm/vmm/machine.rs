//! The VM that the user has asked for.

use std::path::PathBuf;

use snapblk_cache::model::name::Reference;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmmKind {
    Firecracker,
    Qemu,
}

#[derive(Debug)]
pub struct Machine {
    /// `None` means Firecracker if this host can run it, and otherwise QEMU.
    pub vmm: Option<VmmKind>,
    /// `None` means the distribution's kernel.
    pub kernel: Option<PathBuf>,
    pub memory_mib: u64,
    pub cpus: u8,
    /// A file of Firecracker settings to add to ours.
    pub config: Option<PathBuf>,
    /// Whether its disk is a file, without which Firecracker takes no snapshot of a VM.
    pub is_suspendable: bool,
    pub volumes: Vec<VolumeRequest>,
}

/// Another disk for the VM, as `--volume` gives it.
#[derive(Clone, Debug)]
pub struct VolumeRequest {
    pub disk: Reference,
    /// Where the guest mounts it. This is absolute, and has no `.`, `..` or spare slash.
    pub path: String,
    pub read_only: bool,
}
