//! Suspends the VM of a `run`, and remembers its history in between.

use snapblk_cache::Result;
use snapblk_cache::catalog::{self, Record};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;

use super::request::SuspendRequest;
use crate::engine::commands::snapshot::{PendingSnapshot, Taken};
use crate::engine::host::Host;
use crate::vm::guest::protocol;
use crate::vm::suspend::{History, PendingSuspend};
use crate::vm::vmm::{Api, DRIVE_FILE, DRIVE_ID, Vm};

/// Suspends one VM, any number of times.
pub struct Suspender<'a> {
    host: &'a Host,
    vm: &'a Vm,
    api: &'a Api,
    disk: RecordId,
    history: History,
}

impl<'a> Suspender<'a> {
    /// `resumed` is what the VM was loaded from. Returns `None` if the VM is not suspendable.
    pub fn new(
        host: &'a Host,
        vm: &'a Vm,
        disk: &Record,
        resumed: Option<&catalog::Vm>,
    ) -> Option<Self> {
        let history = match resumed {
            Some(saved) => History::resumed(saved),
            None => History::booted(disk.size_bytes, Some(protocol::VERSION)),
        };
        Some(Self {
            host,
            vm,
            api: vm.api()?,
            disk: disk.id,
            history,
        })
    }

    /// Tells the guest if its disk has grown.
    pub fn announce_size(&mut self) -> Result<()> {
        let size_bytes = self.host.catalog.reload(self.disk)?.size_bytes;
        if size_bytes != self.history.disk_size_bytes {
            self.api.announce_new_size(DRIVE_ID, DRIVE_FILE)?;
            self.history.disk_size_bytes = size_bytes;
        }
        Ok(())
    }

    /// The first half of a suspend, which the guest does not notice. It takes the disk's edit lock.
    pub fn prepare(&self, name: &'a Name) -> Result<PendingSuspend<'a>> {
        // A resumed VM is suspendable without `--suspendable`, and so has missed that flag's checks.
        self.api.check_drives()?;

        let snapshot = PendingSnapshot::begin(self.host, self.disk, name)?;
        let handover = self.vm.scratch();
        PendingSuspend::begin(self.host, self.api, handover, snapshot, &self.history)
    }

    /// The second half, once the guest has ended its connection.
    pub fn capture(
        &mut self,
        pending: PendingSuspend<'_>,
        request: &SuspendRequest,
    ) -> Result<Taken> {
        pending.capture(
            &mut self.history,
            &request.annotations,
            request.keep_running,
        )
    }
}
