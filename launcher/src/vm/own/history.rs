//! Keeps what one command knows of a Firecracker's VM for the next.
//!
//! Firecracker has one record of changed pages, and clears it at each snapshot. A diff is right only
//! on top of the memory at which that record started, and Firecracker cannot say which that is.
//!
//! So each Firecracker process has a file in the root that names that memory. The name is taken out
//! before Firecracker is asked for a snapshot, and the new one is put in only once the catalog has
//! the snapshot. Whatever fails or is killed in between, the next suspend takes every page. The file
//! is never synced, since a host that loses it loses the process too.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Record;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::block::Block;
use snapblk_cache::{Context, Result};

use super::firecracker::OwnFirecracker;
use crate::engine::host::Host;
use crate::vm::suspend::History;

/// When Firecracker's record of changed pages was last cleared, as far as we know.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Since {
    Boot,
    Resume,
    Suspend,
}

impl Since {
    /// A page that Firecracker has written then, and that nobody writes afterwards. If a diff lacks
    /// it, someone else has taken a snapshot in between, or has loaded the VM.
    ///
    /// If a later Firecracker moves these pages, suspends get slower but stay right.
    pub fn telltale_page(self) -> Option<Block> {
        /// The pointer to the ACPI tables.
        const RSDP_ADDRESS: u64 = 0xe_0000;
        /// The generation ID, which tells a guest that it has been resumed.
        const VMGENID_ADDRESS: u64 = 0xd_fff0;

        if !cfg!(target_arch = "x86_64") {
            return None;
        }
        match self {
            Self::Boot => Some(Block::containing(RSDP_ADDRESS)),
            Self::Resume => Some(Block::containing(VMGENID_ADDRESS)),
            Self::Suspend => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct KnownVm {
    /// Tells its Firecracker from any other that has had the same process ID.
    birth: String,
    pub since: Since,
    pub history: History,
}

impl KnownVm {
    pub fn new(firecracker: &OwnFirecracker, since: Since, history: History) -> Self {
        Self {
            birth: firecracker.birth.clone(),
            since,
            history,
        }
    }
}

/// The file of one Firecracker, under a lock that makes the commands for it take turns.
pub struct HistoryFile {
    path: PathBuf,
    lock: Lock,
}

impl HistoryFile {
    pub fn lock(host: &Host, firecracker: &OwnFirecracker) -> Result<Self> {
        let path = host.root().firecracker_history(firecracker.pid);
        let lock = Lock::wait(&path)?;
        Ok(Self { path, lock })
    }

    /// What is known of the VM that runs on `disk`. The caller holds the disk's edit lock.
    pub fn read(&self, firecracker: &OwnFirecracker, disk: &Record) -> Result<KnownVm> {
        let text = fs::read(&self.path).context(|| self.cannot("read"))?;
        let known = serde_json::from_slice::<KnownVm>(&text).ok();
        let disks_memory = disk.vm.as_ref().map(|vm| &vm.memory);

        if let Some(mut known) = known.filter(|known| known.birth == firecracker.birth) {
            // If they differ, the VM may have been saved by `snapshot --memory`. Besides, only the
            // disk's record keeps the layers of that memory.
            if known.history.base_memory.as_ref() != disks_memory {
                known.history.base_memory = None;
            }
            return Ok(known);
        }

        // We have never met this Firecracker. It has likely booted its VM, unless the disk has one.
        let mut history = History::booted(disk.size_bytes, None);
        if disks_memory.is_some() || Since::Boot.telltale_page().is_none() {
            history.base_memory = None;
        }
        Ok(KnownVm::new(firecracker, Since::Boot, history))
    }

    /// If this fails halfway, the file reads as that of a Firecracker which we have never met.
    pub fn write(&self, known: &KnownVm) -> Result<()> {
        let text = serde_json::to_vec(known).expect("it holds only text, numbers and lists");
        fs::write(&self.path, text).context(|| self.cannot("write"))
    }

    fn cannot(&self, verb: &str) -> String {
        format!("cannot {verb} {}", self.path.display())
    }
}

/// The descriptor that carries the lock.
impl AsFd for HistoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }
}
