//! Gives Firecracker the memory and the state of a suspended VM.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use snapblk_cache::catalog::{self, Entry, PartContents, Platform};
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::host::lock;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::error::if_present;
use snapblk_cache::space::memory_image;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::BackgroundJob;

use super::backend::{Backend, BackendCommand, BackendTask};
use super::handover::{Handed, Handover};
use super::vmm::{Api, HostDevices};
use crate::engine::host::Host;
use crate::engine::privileged::SHARED_MEMORY;
use crate::engine::{background, platform, transfer};

/// A shared mount may end just as we come to open it, so it is tried this many times.
const MOUNT_ATTEMPTS: usize = 3;

/// Refuses a VM that this host's CPU or kernel cannot run. Otherwise returns the warnings about it.
pub fn check_host(suspended_on: &Platform) -> Result<Vec<String>> {
    platform::compare(suspended_on, &platform::of_this_host()?)
}

/// The files that a VM is loaded from. This must be kept until the VM has ended.
pub struct SavedFiles {
    state: Handed<File>,
    /// A plain copy of the memory if the root has one, and otherwise a mount of its layers.
    memory: Handed<File>,
    /// Keeps a plain copy from being evicted.
    memory_layer: Option<Layer>,
    /// The memory, if it deserves a plain copy.
    memory_to_copy: Option<PartContents>,
}

impl SavedFiles {
    /// Writes the state to a file, and opens the memory.
    pub fn open(
        host: &Host,
        handover: &dyn Handover,
        disk: &Entry,
        saved: &catalog::Vm,
        prefetch: Option<Prefetch>,
    ) -> Result<Self> {
        let state = handover.state_file()?;
        write_state(host, saved, &state.file)?;

        let memory = &saved.memory;
        if let Some((copy, layer)) = memory_image::open(&host.catalog, memory)? {
            return Ok(Self {
                state,
                memory: handover.memory_file(copy)?,
                memory_layer: Some(layer),
                memory_to_copy: None,
            });
        }

        // Memory that has been mounted before is likely a template's, and will be resumed again.
        let folder = mount_folder(host, memory);
        let deserves_copy = folder.exists() && memory_image::can_copy(host.root(), memory);
        Ok(Self {
            state,
            memory: open_shared_mount(host, handover, disk, memory, &folder, prefetch)?,
            memory_layer: None,
            memory_to_copy: deserves_copy.then(|| memory.clone()),
        })
    }

    /// The layer whose file Firecracker maps, unless that is a mount.
    pub fn memory_layer(&self) -> Option<&Layer> {
        self.memory_layer.as_ref()
    }

    /// Has Firecracker load the VM. Without `runs_at_once`, it is then paused.
    pub fn load(
        &self,
        api: &Api,
        devices: &HostDevices,
        suspended_on: &Platform,
        runs_at_once: bool,
    ) -> Result<()> {
        // The version is asked for first, since Firecracker exits when a load fails.
        let ours = api.version()?;
        let loaded = api.load(&self.state.path, &self.memory.path, devices, runs_at_once);

        // If the versions differ, that is the likely cause of a failure.
        if let Some(theirs) = &suspended_on.vmm
            && *theirs != ours
        {
            let theirs = theirs.escape_debug();
            return loaded.context(|| format!("{theirs} suspended it, and this is {ours}"));
        }
        loaded
    }

    /// Starts a plain copy of the memory, if it deserves one. Call this once the VM runs.
    pub fn speed_up_next_resume(&self, host: &Host) {
        if let Some(memory) = &self.memory_to_copy {
            background::add(host, BackgroundJob::CopyMemory(memory.clone()));
        }
    }
}

/// Writes the state of a VM's CPUs and devices to an empty file.
pub fn write_state(host: &Host, saved: &catalog::Vm, file: &File) -> Result<()> {
    let layers = transfer::open(host, &saved.vm_state.layers)?;
    layers.copy_to(file, &[], |_| Ok(()))?;
    file.set_len(saved.vm_state.size_bytes)?;
    Ok(())
}

/// The folder in which this memory is mounted. Its top layer tells it from every other memory.
fn mount_folder(host: &Host, memory: &PartContents) -> PathBuf {
    let top_layer = memory.layers.last().map(ToString::to_string);
    let name = format!("memory-{}", top_layer.unwrap_or_default());
    host.root().run().join(name)
}

/// Opens the root's one mount of this memory, and starts that if there is none.
///
/// All forks of a VM map this same file, and so share each page that they have not written.
fn open_shared_mount(
    host: &Host,
    handover: &dyn Handover,
    disk: &Entry,
    memory: &PartContents,
    folder: &Path,
    prefetch: Option<Prefetch>,
) -> Result<Handed<File>> {
    let jail = handover.jail();
    // Only the superuser can make a mount that other users may open, so jails have their own.
    let path = match jail {
        Some(_) => folder.join(SHARED_MEMORY),
        None => folder.join("memory"),
    };
    let task = BackendTask::MountMemory {
        record: disk.record.id,
        file: path.clone(),
        is_for_jails: jail.is_some(),
    };
    let mount_command = BackendCommand::new(host, task, prefetch);

    for _ in 0..MOUNT_ATTEMPTS {
        let Some(_folder_lock) = create_and_lock(folder)? else {
            continue;
        };
        if let Some(handed) = hand_over_if_mounted(handover, &path, memory)? {
            return Ok(handed);
        }

        // A mount deletes a file that it has created itself, and one that is on its way out could
        // do so under the next. So we create it, unless it is there already.
        let _ = File::create_new(&path);
        let helper = match jail {
            // The helper keeps this descriptor, so it must not be the one with the lock.
            Some(jail) => Some(jail.start_mount_helper(&File::open(folder)?)?),
            None => None,
        };
        Backend::start_independent(&mount_command, helper)?;
        if let Some(handed) = hand_over_if_mounted(handover, &path, memory)? {
            return Ok(handed);
        }
    }
    Err(Code::Failed.error(format!(
        "cannot open its memory at {}, which was unmounted each time it had been mounted",
        path.display()
    )))
}

/// Returns `None` if the folder was swept away before we had its lock.
fn create_and_lock(folder: &Path) -> io::Result<Option<File>> {
    fs::create_dir_all(folder)?;
    let Some(handle) = if_present(File::open(folder))? else {
        return Ok(None);
    };
    handle.lock()?;
    if !lock::is_still_at(&handle, folder)? {
        return Ok(None);
    }
    Ok(Some(handle))
}

fn hand_over_if_mounted(
    handover: &dyn Handover,
    path: &Path,
    memory: &PartContents,
) -> Result<Option<Handed<File>>> {
    let Some(file) = open_if_mounted(path, memory) else {
        return Ok(None);
    };
    match handover.memory_file(file) {
        // A mount that has just left its path cannot be bound into a jail.
        Err(_) if open_if_mounted(path, memory).is_none() => Ok(None),
        handed => handed.map(Some),
    }
}

/// While nothing is mounted on it, the file is empty.
fn open_if_mounted(path: &Path, memory: &PartContents) -> Option<File> {
    let file = File::open(path).ok()?;
    let is_mounted = file.metadata().ok()?.len() == memory.size_bytes;
    is_mounted.then_some(file)
}
