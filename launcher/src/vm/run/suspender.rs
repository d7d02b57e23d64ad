//! Suspends the VM of a `run`, and remembers its history in between.

use snapblk_cache::Result;
use snapblk_cache::catalog::{self, Entry, Record};
use snapblk_cache::model::id::RecordId;

use super::request::SuspendRequest;
use super::working_set;
use crate::engine::commands::snapshot::{PendingSnapshot, Taken};
use crate::engine::host::Host;
use crate::engine::volumes::AttachedVolume;
use crate::vm::guest::protocol;
use crate::vm::suspend::{History, PendingSuspend};
use crate::vm::vmm::{Api, Drive, Vm};

/// Suspends one VM, any number of times.
pub struct Suspender<'a> {
    host: &'a Host,
    vm: &'a Vm,
    api: &'a Api,
    disk: RecordId,
    volumes: &'a [AttachedVolume],
    /// The size that the guest takes each volume to have.
    volume_sizes: Vec<u64>,
    history: History,
    /// A trial holds up the console, so one that has failed is not repeated.
    has_failed_trial: bool,
}

impl<'a> Suspender<'a> {
    /// `resumed` is what the VM was loaded from. Returns `None` if the VM is not suspendable.
    pub fn new(
        host: &'a Host,
        vm: &'a Vm,
        disk: &Record,
        volumes: &'a [AttachedVolume],
        resumed: Option<&catalog::Vm>,
    ) -> Result<Option<Self>> {
        let Some(api) = vm.api() else {
            return Ok(None);
        };
        let history = match resumed {
            Some(saved) => History::resumed(saved),
            None => History::booted(disk.size_bytes, Some(protocol::VERSION)),
        };

        let mut volume_sizes = Vec::new();
        for (index, volume) in volumes.iter().enumerate() {
            volume_sizes.push(match resumed {
                Some(saved) => saved.volumes[index].contents.size_bytes,
                None => host.catalog.reload(volume.id)?.size_bytes,
            });
        }
        Ok(Some(Self {
            host,
            vm,
            api,
            disk: disk.id,
            volumes,
            volume_sizes,
            history,
            has_failed_trial: false,
        }))
    }

    /// Tells the guest of each of its disks that has grown.
    pub fn announce_size(&mut self) -> Result<()> {
        for drive in Drive::all(self.volumes.len()) {
            let (id, known_bytes) = match drive {
                Drive::Disk => (self.disk, &mut self.history.disk_size_bytes),
                Drive::Volume(index) => (self.volumes[index].id, &mut self.volume_sizes[index]),
            };
            let size_bytes = self.host.catalog.reload(id)?.size_bytes;
            if size_bytes != *known_bytes {
                self.api.announce_new_size(&drive.id(), &drive.file())?;
                *known_bytes = size_bytes;
            }
        }
        Ok(())
    }

    /// The first half of a suspend, which the guest does not notice. It takes the disks' edit locks.
    pub fn prepare(&self, request: &SuspendRequest) -> Result<PendingSuspend<'a>> {
        // A resumed VM is suspendable without `--suspendable`, and so has missed that flag's checks.
        self.api.check_drives(self.volumes.len())?;

        let SuspendRequest { name, with, .. } = request;
        let snapshot = PendingSnapshot::begin(self.host, self.disk, name, with, self.volumes)?;
        let handover = self.vm.scratch();
        PendingSuspend::begin(self.host, self.api, handover, snapshot, &self.history)
    }

    /// The second half, once the guest has ended its connection.
    pub fn capture(
        &mut self,
        pending: PendingSuspend<'_>,
        request: &SuspendRequest,
    ) -> Result<Taken> {
        let saved = pending.save(&mut self.history, request.keep_running)?;
        saved.finish(&mut self.history, &request.annotations)
    }

    /// Makes the first cold resume of a new snapshot fast. The snapshot is sound without this.
    pub fn record_working_set(&mut self, snapshot: &Entry) {
        if self.has_failed_trial {
            return;
        }
        if let Err(error) = working_set::record_if_missing(self.host, &snapshot.record, self.api) {
            self.has_failed_trial = true;
            tracing::warn!(
                "the first resume of \"{snapshot}\" on another host will be slow, since its \
                 working set could not be recorded: {error}"
            );
        }
    }
}
