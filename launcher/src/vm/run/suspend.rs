//! Captures a VM's disk, memory and state at one instant.

use std::path::Path;

use snapblk_backend::fuse::MemoryDiffFile;
use snapblk_cache::Result;
use snapblk_cache::catalog::{self, PartContents, Platform, Record};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;

use super::request::SuspendRequest;
use crate::engine::commands::snapshot::{PendingSnapshot, Taken};
use crate::engine::host::Host;
use crate::engine::memory::Capture;
use crate::engine::platform;
use crate::vm::guest::protocol;
use crate::vm::vmm::{Api, Vm, VmFile, version};

/// Suspends one VM, any number of times.
pub struct Suspender<'a> {
    host: &'a Host,
    vm: &'a Vm,
    api: &'a Api,
    disk: RecordId,
    /// The memory that Firecracker's record of changed pages starts from. For a VM that was booted,
    /// it has no layers.
    ///
    /// It is `None` if a suspend may have cleared that record and then failed. The next one must
    /// then take every page.
    base_memory: Option<PartContents>,
    /// The size that the guest takes its disk to have.
    disk_size_bytes: u64,
    /// The host that the VM was suspended on, if it was resumed.
    resumed_from: Option<Platform>,
}

/// All that a suspend needs which can be had while the guest still runs.
///
/// The fields are dropped in this order: the mount goes before its layer, and the disk's lock last.
pub struct Prepared<'a> {
    /// The file that Firecracker writes the pages to, which turns them into a layer.
    diff_file: MemoryDiffFile,
    memory: Capture<'a>,
    platform: Platform,
    snapshot: PendingSnapshot<'a>,
}

impl<'a> Suspender<'a> {
    /// `resumed` is what the VM was loaded from. Returns `None` if the VM is not suspendable.
    pub fn new(
        host: &'a Host,
        vm: &'a Vm,
        disk: &Record,
        resumed: Option<&catalog::Vm>,
    ) -> Option<Self> {
        let mut suspender = Self {
            host,
            vm,
            api: vm.api()?,
            disk: disk.id,
            base_memory: Some(PartContents {
                size_bytes: 0,
                layers: Vec::new(),
            }),
            disk_size_bytes: disk.size_bytes,
            resumed_from: None,
        };
        if let Some(resumed) = resumed {
            suspender.base_memory = Some(resumed.memory.clone());
            suspender.disk_size_bytes = resumed.platform.disk_size_bytes;
            suspender.resumed_from = Some(resumed.platform.clone());
        }
        Some(suspender)
    }

    pub fn api(&self) -> &Api {
        self.api
    }

    /// Tells the guest if its disk has grown.
    pub fn announce_size(&mut self) -> Result<()> {
        let size_bytes = self.host.catalog.reload(self.disk)?.size_bytes;
        if size_bytes != self.disk_size_bytes {
            self.api.announce_new_size()?;
            self.disk_size_bytes = size_bytes;
        }
        Ok(())
    }

    /// The first half of a suspend, which the guest does not notice. It takes the disk's edit lock.
    pub fn prepare(&self, name: &'a Name) -> Result<Prepared<'a>> {
        // A resumed VM is suspendable without `--suspendable`, and so has missed that flag's checks.
        let vmm_version = self.api.version()?;
        version::check_can_suspend(&vmm_version)?;
        self.api.check_drives()?;

        let snapshot = PendingSnapshot::begin(self.host, self.disk, name)?;
        let platform = self.platform(vmm_version)?;
        let memory_bytes = self.api.memory_bytes()?;
        let memory = Capture::begin(self.host, memory_bytes, self.base_memory.as_ref())?;
        let diff_file = MemoryDiffFile::new(
            memory.top(),
            memory_bytes,
            memory.is_bottom(),
            Path::new(&self.vm.path(VmFile::Pages)),
        )?;
        Ok(Prepared {
            diff_file,
            memory,
            platform,
            snapshot,
        })
    }

    /// The second half, once the guest has ended its connection.
    ///
    /// If this fails, or the request says to keep running, the VM runs on afterwards.
    pub fn capture(
        &mut self,
        mut prepared: Prepared<'_>,
        request: &SuspendRequest,
    ) -> Result<Taken> {
        let state_path = self.vm.path(VmFile::State);
        let pages_path = prepared.diff_file.path();

        let mut pause = Pause::begin(self.api)?;
        self.base_memory = None;
        // Firecracker first finishes its drive's requests, so from here on the disk stands still.
        self.api
            .save(&state_path, &pages_path, prepared.memory.needs_every_page)?;
        let changed_bytes = prepared.snapshot.seal_disk()?;
        if request.keep_running {
            pause.end();
        }

        let pages = prepared.diff_file.seal(prepared.memory.top())?;
        let captured = prepared
            .memory
            .finish(&pages, Path::new(&state_path), prepared.platform)?;
        let taken = prepared
            .snapshot
            .finish(&request.annotations, captured, changed_bytes)?;
        self.base_memory = taken.entry.record.vm.as_ref().map(|vm| vm.memory.clone());

        if !request.keep_running {
            // The disk keeps this VM too. One more write to the disk would make that stale.
            pause.make_permanent();
        }
        Ok(taken)
    }

    fn platform(&self, vmm_version: String) -> Result<Platform> {
        let mut platform = Platform {
            vmm: Some(vmm_version),
            guest_protocol: Some(protocol::VERSION),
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

/// A pause of the VM, which ends when this is dropped, so that no failure leaves the VM paused.
struct Pause<'a> {
    api: &'a Api,
    must_end: bool,
}

impl<'a> Pause<'a> {
    fn begin(api: &'a Api) -> Result<Self> {
        // The guard comes first, since a call that fails may have paused the VM all the same.
        let pause = Self {
            api,
            must_end: true,
        };
        api.pause()?;
        Ok(pause)
    }

    /// Lets the VM run again. A failure is only logged, since the snapshot is sound either way.
    fn end(&mut self) {
        self.must_end = false;
        if let Err(error) = self.api.unpause() {
            tracing::error!("the VM stays paused: {error}");
        }
    }

    fn make_permanent(&mut self) {
        self.must_end = false;
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        if self.must_end {
            self.end();
        }
    }
}
