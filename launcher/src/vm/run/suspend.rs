//! Captures a VM's disk, memory and state at one instant.

use snapblk_backend::fuse::Catcher;
use snapblk_cache::Result;
use snapblk_cache::catalog::{self, Layered, Platform, Record};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;
use snapblk_snapshotter::jobs::Annotations;

use crate::engine::host::Host;
use crate::engine::memory::Capture;
use crate::engine::snapshot::{Taken, Taking};
use crate::vm::guest::protocol;
use crate::vm::vmm::{self, Api, Vm};

pub struct Suspender<'a> {
    pub api: &'a Api,
    host: &'a Host,
    vm: &'a Vm,
    disk: RecordId,
    /// The memory that Firecracker's record of changed pages starts from. For a VM that was booted, it has no layers.
    /// It is `None` if a snapshot may have emptied that record and then failed, so that the next must take every page.
    base: Option<Layered>,
    /// The size that the guest takes its disk to have.
    disk_size_bytes: u64,
    /// What the VM was suspended on, if it was resumed.
    resumed_from: Option<Platform>,
}

impl<'a> Suspender<'a> {
    /// `resumed` is what the VM was loaded from.
    pub fn new(
        host: &'a Host,
        vm: &'a Vm,
        disk: &Record,
        resumed: Option<&catalog::Vm>,
    ) -> Option<Self> {
        let (memory, disk_size_bytes) = match resumed {
            Some(resumed) => (resumed.memory.clone(), resumed.platform.disk_size_bytes),
            None => (
                Layered {
                    size_bytes: 0,
                    layers: Vec::new(),
                },
                disk.size_bytes,
            ),
        };
        let resumed_from = resumed.map(|resumed| resumed.platform.clone());
        Some(Self {
            api: vm.api()?,
            host,
            vm,
            disk: disk.id,
            base: Some(memory),
            disk_size_bytes,
            resumed_from,
        })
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

    /// `park` readies the guest. If this fails, or with `keeps_running`, the VM runs afterwards.
    pub fn suspend(
        &mut self,
        name: &Name,
        annotations: &Annotations,
        keeps_running: bool,
        park: impl FnOnce() -> Result<()>,
    ) -> Result<Taken> {
        // A VM that was resumed is suspendable without `--suspendable`, and so without the checks before a boot.
        let version = self.api.version()?;
        vmm::version::check_can_suspend(&version)?;
        self.api.check_drives()?;
        let mut taking = Taking::begin(self.host, self.disk, name)?;
        let platform = self.platform(version)?;
        let (size_bytes, state) = (self.api.memory_bytes()?, self.vm.path("state"));
        let capture = Capture::begin(self.host, size_bytes, self.base.as_ref())?;
        let catcher = Catcher::new(
            capture.top(),
            size_bytes,
            capture.is_bottom(),
            self.vm.path("pages").as_ref(),
        )?;
        park()?;

        let mut paused = Some(Paused::new(self.api)?);
        self.base = None;
        // Firecracker finishes its drive's requests first, so from here on the disk stands still.
        self.api.save(&state, &catcher.path(), capture.is_whole)?;
        let changed_bytes = taking.cut()?;
        paused.take_if(|_| keeps_running);

        let pages = catcher.seal(capture.top())?;
        let taken = taking.finish(
            annotations,
            capture.finish(&pages, state.as_ref(), platform)?,
            changed_bytes,
        )?;
        self.base = taken.entry.record.vm.as_ref().map(|vm| vm.memory.clone());
        // One more write would make the disk's own memory stale.
        std::mem::forget(paused);
        Ok(taken)
    }

    fn platform(&self, vmm_version: String) -> Result<Platform> {
        let mut platform = Platform {
            vmm: Some(vmm_version),
            guest_protocol: Some(protocol::VERSION),
            disk_size_bytes: self.disk_size_bytes,
            ..crate::engine::platform::of_this_host()?
        };
        // A guest sees the CPU that it was booted on for good, so a stay on a better one must not bar its way back.
        if let Some(earlier) = &self.resumed_from
            && earlier.cpu_features.is_some()
        {
            platform.cpu_features.clone_from(&earlier.cpu_features);
            platform.cpu_stepping.clone_from(&earlier.cpu_stepping);
        }
        Ok(platform)
    }
}

/// The VM runs again when this is dropped.
struct Paused<'a>(&'a Api);

impl<'a> Paused<'a> {
    fn new(api: &'a Api) -> Result<Self> {
        let paused = Self(api);
        api.set_paused(true).map(|()| paused)
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0
            .set_paused(false)
            .unwrap_or_else(|error| tracing::error!("the VM stays paused: {error}"));
    }
}
