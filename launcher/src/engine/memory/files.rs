//! Stores a VM from the files that the user's own VMM has written.

use std::collections::HashSet;
use std::path::Path;

use snapblk_cache::catalog::{Part, PartContents, Platform, Record};
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};

use super::capture::{Capture, Captured};
use super::input::InputFile;
use crate::engine::host::Host;
use crate::engine::restore::Base;
use crate::engine::{platform, transfer};

/// The files of a VM that is paused on a disk.
pub struct VmFiles {
    memory: InputFile,
    /// What to call `memory` in messages.
    memory_name: String,
    /// If `memory` is a diff, the snapshot whose memory it changes.
    base: Option<Reference>,
    state: InputFile,
}

impl VmFiles {
    /// This needs no root, so it can come before this process becomes the root's owner.
    pub fn open(memory: &Path, base: Option<Reference>, state: &Path) -> Result<Self> {
        Ok(Self {
            memory: InputFile::open_memory(memory)?,
            memory_name: memory.display().to_string(),
            base,
            state: InputFile::open_state(state)?,
        })
    }

    fn cannot_store(&self) -> String {
        format!("cannot store {}", self.memory_name)
    }
}

/// The memory of an earlier suspend, opened for comparing.
struct EarlierMemory {
    memory: PartContents,
    stack: Stack,
}

/// Stores the VM's state, and the pages that have changed since the disk's earlier memory.
///
/// The caller holds the disk's edit lock.
pub fn from_files<'a>(host: &'a Host, disk: &Record, files: &VmFiles) -> Result<Captured<'a>> {
    let platform = Platform {
        disk_size_bytes: disk.size_bytes,
        ..platform::of_this_host()?
    };
    match &files.base {
        Some(base) => from_diff(host, disk, files, base, platform),
        None => from_full_dump(host, disk, files, platform),
    }
}

fn from_full_dump<'a>(
    host: &'a Host,
    disk: &Record,
    files: &VmFiles,
    platform: Platform,
) -> Result<Captured<'a>> {
    let size_bytes = files.memory.size_bytes;
    let earlier = open_earlier_memory(host, disk, size_bytes)?;
    let base = earlier.as_ref().map(|earlier| &earlier.memory);
    let capture = Capture::begin(host, size_bytes, base)?;

    let below = match earlier.filter(|_| !capture.needs_every_page) {
        Some(earlier) => earlier.stack,
        None => Stack::open(host.root(), &[])?,
    };
    let pages = files
        .memory
        .store_changes(&below, capture.top())
        .context(|| files.cannot_store())?;
    capture.finish(&pages, &files.state, platform)
}

fn from_diff<'a>(
    host: &'a Host,
    disk: &Record,
    files: &VmFiles,
    reference: &Reference,
    platform: Platform,
) -> Result<Captured<'a>> {
    let base = Base::find(host, reference)?;
    let base_memory = transfer::part_of(&base.entry, Part::Memory)?;
    if last_memory(host, disk)?.as_ref() != Some(&base_memory) {
        return Err(Code::Usage.error(format!(
            "\"{reference}\" does not have the disk's last memory, so the diff does not apply to \
             it; name the snapshot that the VM was last saved as or resumed from, or take a full \
             snapshot and use --memory"
        )));
    }
    let size_bytes = files.memory.size_bytes;
    if size_bytes != base_memory.size_bytes {
        return Err(Code::Usage.error(format!(
            "{} has {size_bytes} bytes, but the memory of \"{reference}\" has {}; give the very \
             file that Firecracker wrote",
            files.memory_name, base_memory.size_bytes
        )));
    }

    let mut capture = Capture::begin(host, size_bytes, Some(&base_memory))?;
    if capture.needs_every_page {
        return Err(Code::Failed.error(
            "its memory has too many layers, and they cannot be merged now; take a full snapshot \
             and use --memory",
        ));
    }
    capture.rely_on(base);
    let pages = files
        .memory
        .store_diff(capture.top())
        .context(|| files.cannot_store())?;
    capture.finish(&pages, &files.state, platform)
}

/// The memory of the disk's VM. If the disk has dropped that, the memory of its nearest ancestor
/// that has one.
fn last_memory(host: &Host, disk: &Record) -> Result<Option<PartContents>> {
    let mut record = disk.clone();
    // The parents come from manifests, which could make them a ring.
    let mut seen = HashSet::new();
    while record.vm.is_none()
        && let Some(parent) = record.parent
        && seen.insert(parent)
        && let Some(parent) = host.catalog.record(parent)?
    {
        record = parent;
    }
    Ok(record.part(Part::Memory))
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
