//! Stores a VM from the files that the user's own VMM has written.

use std::path::PathBuf;

use snapblk_cache::catalog::{PartContents, Platform, Record};
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::{Context, Result};

use super::capture::{Capture, Captured};
use super::input::InputFile;
use crate::engine::host::Host;
use crate::engine::{platform, transfer};

/// The files of a VM that is paused on a disk.
pub struct VmFiles {
    pub memory: PathBuf,
    pub state: PathBuf,
}

/// The memory of an earlier suspend, opened for comparing.
struct EarlierMemory {
    memory: PartContents,
    stack: Stack,
}

/// Stores the VM's state, and the pages that differ from the disk's earlier memory.
pub fn from_files<'a>(host: &'a Host, disk: &Record, files: &VmFiles) -> Result<Captured<'a>> {
    let memory = InputFile::open_memory(&files.memory)?;
    let state = InputFile::open_state(&files.state)?;
    let earlier = open_earlier_memory(host, disk, memory.size_bytes)?;
    let base = earlier.as_ref().map(|earlier| &earlier.memory);
    let capture = Capture::begin(host, memory.size_bytes, base)?;

    let below = match earlier.filter(|_| !capture.needs_every_page) {
        Some(earlier) => earlier.stack,
        None => Stack::open(host.root(), &[])?,
    };
    let pages = memory
        .store_changes(&below, capture.top())
        .context(|| format!("cannot store {}", files.memory.display()))?;

    let platform = Platform {
        disk_size_bytes: disk.size_bytes,
        ..platform::of_this_host()?
    };
    capture.finish(&pages, &state, platform)
}

/// Opens the memory of the disk's VM, or else of its parent's, if that has the given size.
fn open_earlier_memory(
    host: &Host,
    disk: &Record,
    size_bytes: u64,
) -> Result<Option<EarlierMemory>> {
    let parent_vm = match disk.parent {
        Some(parent) => host.catalog.record(parent)?.and_then(|parent| parent.vm),
        None => None,
    };
    let memory = match disk.vm.clone().or(parent_vm) {
        Some(vm) if vm.memory.size_bytes == size_bytes => vm.memory,
        _ => return Ok(None),
    };

    match transfer::open(host, &memory.layers) {
        Ok(stack) => Ok(Some(EarlierMemory { memory, stack })),
        // Part of it may be in a store that cannot be reached. We can store every page instead.
        Err(_) => Ok(None),
    }
}
