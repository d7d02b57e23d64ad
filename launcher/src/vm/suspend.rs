//! Captures a VM's disk, memory and state at one instant.

use std::fs::File;

use serde::{Deserialize, Serialize};
use snapblk_backend::fuse::MemoryDiffFile;
use snapblk_cache::catalog::{self, PartContents, Platform};
use snapblk_cache::model::block::Block;
use snapblk_cache::model::extents::Extents;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::Annotations;

use super::handover::{Handed, Handover};
use super::vmm::{Api, VmState, version};
use crate::engine::commands::snapshot::{PendingSnapshot, Taken};
use crate::engine::host::Host;
use crate::engine::memory::{Capture, InputFile};
use crate::engine::platform;

/// What a suspend must know of a VM's past, and cannot ask its Firecracker.
#[derive(Serialize, Deserialize)]
pub struct History {
    /// The memory that Firecracker's record of changed pages starts from. For a VM that was booted,
    /// it has no layers.
    ///
    /// It is `None` if a suspend may have cleared that record and then failed. The next one must
    /// then take every page.
    pub base_memory: Option<PartContents>,
    /// The size that the guest takes its disk to have.
    pub disk_size_bytes: u64,
    /// The version of the protocol that the guest's init speaks, if that init is ours.
    pub guest_protocol: Option<u32>,
    /// The host that the VM was suspended on, if it was resumed.
    pub resumed_from: Option<Platform>,
}

impl History {
    pub fn booted(disk_size_bytes: u64, guest_protocol: Option<u32>) -> Self {
        Self {
            base_memory: Some(PartContents::new(0, Vec::new())),
            disk_size_bytes,
            guest_protocol,
            resumed_from: None,
        }
    }

    pub fn resumed(saved: &catalog::Vm) -> Self {
        Self {
            base_memory: Some(saved.memory.clone()),
            disk_size_bytes: saved.platform.disk_size_bytes,
            guest_protocol: saved.platform.guest_protocol,
            resumed_from: Some(saved.platform.clone()),
        }
    }

    /// What to record about a VM that is suspended now, on this host.
    fn platform(&self, vmm_version: String) -> Result<Platform> {
        let mut platform = Platform {
            vmm: Some(vmm_version),
            guest_protocol: self.guest_protocol,
            disk_size_bytes: self.disk_size_bytes,
            ..platform::of_this_host()?
        };
        // A guest keeps seeing the CPU that it was booted on. So a stay on a host with a better
        // one must not keep it from going back.
        if let Some(earlier) = &self.resumed_from
            && earlier.cpu_features.is_some()
        {
            platform.cpu_features.clone_from(&earlier.cpu_features);
            platform.cpu_stepping.clone_from(&earlier.cpu_stepping);
        }
        Ok(platform)
    }
}

/// All that a suspend needs which can be had while the guest still runs.
///
/// The fields are dropped in this order: the mount goes before its layer, and the disk's lock last.
pub struct PendingSuspend<'a> {
    host: &'a Host,
    api: &'a Api,
    runs_after_failure: bool,
    state: Handed<File>,
    pages: Handed<MemoryDiffFile>,
    memory: Capture<'a>,
    platform: Platform,
    snapshot: PendingSnapshot<'a>,
}

impl<'a> PendingSuspend<'a> {
    /// The first half of a suspend, which the guest does not notice.
    ///
    /// The caller has made sure that `snapshot` covers every drive that the VM can write to.
    pub fn begin(
        host: &'a Host,
        api: &'a Api,
        handover: &dyn Handover,
        snapshot: PendingSnapshot<'a>,
        history: &History,
    ) -> Result<Self> {
        let vmm_version = api.version()?;
        version::check_can_suspend(&vmm_version)?;

        let platform = history.platform(vmm_version)?;
        let memory = Capture::begin(host, api.memory_bytes()?, history.base_memory.as_ref())?;
        Ok(Self {
            host,
            api,
            runs_after_failure: true,
            state: handover.state_file()?,
            pages: handover.pages_file(&memory)?,
            memory,
            platform,
            snapshot,
        })
    }

    /// Call this for a VM that is paused already.
    pub fn stay_paused_on_failure(&mut self) {
        self.runs_after_failure = false;
    }

    /// The second half, for which the VM is paused.
    ///
    /// If this fails, or with `keep_running`, the VM runs on afterwards.
    pub fn save(mut self, history: &mut History, keep_running: bool) -> Result<SavedVm<'a>> {
        let mut pause = Pause::begin(self.host, self.api, self.runs_after_failure)?;
        history.base_memory = None;
        // Firecracker first finishes its drives' requests, so from here on the disks stand still.
        let all_pages = self.memory.needs_every_page;
        self.api
            .save(&self.state.path, &self.pages.path, all_pages)?;
        let changed_bytes = self.snapshot.seal_disks()?;
        if self.api.state()? != VmState::Paused {
            return Err(Code::Busy.error(
                "another client of Firecracker has let the VM run while it was being saved; try again",
            ));
        }
        // The snapshot is sound even if this fails, so that is reported only once it has been recorded.
        let unpaused = if keep_running { pause.end() } else { Ok(()) };

        Ok(SavedVm {
            pages: self.pages.file.seal(self.memory.top())?,
            state: InputFile::state(self.state.file)?,
            pause,
            unpaused,
            changed_bytes,
            platform: self.platform,
            memory: self.memory,
            snapshot: self.snapshot,
        })
    }
}

/// A VM that Firecracker has written, and that no record has yet. Dropping this is a failure.
pub struct SavedVm<'a> {
    pause: Pause<'a>,
    unpaused: Result<()>,
    pages: Extents,
    state: InputFile,
    changed_bytes: u64,
    platform: Platform,
    memory: Capture<'a>,
    snapshot: PendingSnapshot<'a>,
}

impl SavedVm<'_> {
    /// Whether Firecracker has written this page. Zeroes with no layer below them do not count.
    pub fn has_page(&self, page: Block) -> bool {
        let mut extents = self.pages.all().iter();
        extents.any(|(extent, _)| extent.start <= page && page < extent.end)
    }

    /// Records the snapshot. A VM that is still paused then stays so.
    pub fn finish(mut self, history: &mut History, annotations: &Annotations) -> Result<Taken> {
        let captured = self
            .memory
            .finish(&self.pages, &self.state, self.platform)?;
        let taken = self
            .snapshot
            .finish(annotations, captured, self.changed_bytes)?;
        history.base_memory = taken.entry.record.vm.as_ref().map(|vm| vm.memory.clone());

        // The disk keeps this VM too. One more write to the disk would make that stale.
        self.pause.make_permanent();
        self.unpaused
            .context(|| format!("\"{}\" is saved on this host only", taken.entry))?;
        Ok(taken)
    }
}

/// A pause of the VM, which ends when this is dropped, so that no failure leaves the VM paused.
struct Pause<'a> {
    host: &'a Host,
    api: &'a Api,
    must_end: bool,
}

impl<'a> Pause<'a> {
    fn begin(host: &'a Host, api: &'a Api, ends_when_dropped: bool) -> Result<Self> {
        // The guard comes first, since a call that fails may have paused the VM all the same.
        let pause = Self {
            host,
            api,
            must_end: ends_when_dropped,
        };
        api.pause()?;
        Ok(pause)
    }

    /// Lets the VM run again. If this fails, a drop still tries, and warns.
    fn end(&mut self) -> Result<()> {
        self.api.unpause().context(|| "the VM stays paused")?;
        self.must_end = false;
        Ok(())
    }

    fn make_permanent(&mut self) {
        self.must_end = false;
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        if self.must_end
            && let Err(error) = self.end()
        {
            self.host.warn(error);
        }
    }
}
