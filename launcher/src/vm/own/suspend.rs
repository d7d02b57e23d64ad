//! `suspend --firecracker-api`: saves the VM of the user's own Firecracker.

use std::os::fd::AsFd;

use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::Annotations;

use super::config::VmConfig;
use super::drives::MountedDisk;
use super::firecracker::OwnFirecracker;
use super::guard::PauseGuard;
use super::history::{HistoryFile, Since};
use super::volumes;
use crate::engine::commands::snapshot::{self, PendingSnapshot, Taken, With};
use crate::engine::host::Host;
use crate::vm::suspend::PendingSuspend;
use crate::vm::vmm::VmState;

pub struct SuspendRequest {
    /// The new snapshot's name.
    pub name: Name,
    /// Those of these disks that the VM has as drives become its volumes.
    pub with: Vec<With>,
    pub annotations: Annotations,
    pub keep_running: bool,
}

/// Leaves the VM paused, unless it is to keep running. After a failure it is as it was found.
pub fn suspend(
    host: &Host,
    disk: &Reference,
    firecracker: OwnFirecracker,
    request: &SuspendRequest,
    push: bool,
) -> Result<Taken> {
    let doing = || format!("cannot suspend \"{disk}\"");
    let entry = host.get(disk, Kind::Disk).context(doing)?;
    let suspend = Suspend {
        host,
        disk: &entry,
        firecracker: &firecracker,
        request,
    };
    let taken = suspend.run().context(doing)?;

    // A push can take long, and needs no helper.
    drop(firecracker);
    snapshot::then_push(host, taken, push)
}

struct Suspend<'a> {
    host: &'a Host,
    disk: &'a Entry,
    firecracker: &'a OwnFirecracker,
    request: &'a SuspendRequest,
}

impl Suspend<'_> {
    fn run(&self) -> Result<Taken> {
        let history_file = HistoryFile::lock(self.host, self.firecracker)?;
        let state = self.firecracker.api.state()?;
        if state == VmState::NotStarted {
            return Err(Code::Usage.error("this Firecracker has no VM; boot or resume one first"));
        }

        let _guard = match state {
            VmState::Running => Some(PauseGuard::start(self.firecracker, history_file.as_fd())?),
            _ => None,
        };
        // An attempt that returns nothing has left the next one to take every page.
        loop {
            if let Some(taken) = self.attempt(&history_file, state)? {
                return Ok(taken);
            }
            self.host.note(
                "Firecracker has lost track of the changed pages, so all memory is being saved",
            );
        }
    }

    /// Returns `None` if Firecracker's diff turns out to lack pages.
    fn attempt(&self, history_file: &HistoryFile, state: VmState) -> Result<Option<Taken>> {
        let host = self.host;
        let api = &self.firecracker.api;
        let config = VmConfig::of(api)?;
        let snapshot = self.begin_snapshot(&config)?;

        let mut known = history_file.read(self.firecracker, snapshot.disk())?;
        if !config.tracks_dirty_pages() {
            host.warn("all memory is saved each time, since the VM lacks track_dirty_pages");
            known.history.base_memory = None;
        }
        // Whoever has paused the VM may have done so to take a snapshot.
        if state == VmState::Paused {
            known.history.base_memory = None;
        }
        let is_diff = known.history.base_memory.is_some();

        let handover = self.firecracker.handover(host)?;
        let mut pending = PendingSuspend::begin(host, api, &*handover, snapshot, &known.history)?;
        if state == VmState::Paused {
            pending.stay_paused_on_failure();
        }

        known.history.base_memory = None;
        history_file.write(&known)?;
        let saved = pending.save(&mut known.history, self.request.keep_running)?;
        if is_diff
            && let Some(page) = known.since.telltale_page()
            && !saved.has_page(page)
        {
            return Ok(None);
        }
        let taken = saved.finish(&mut known.history, &self.request.annotations)?;

        known.since = Since::Suspend;
        if let Err(error) = history_file.write(&known) {
            host.warn(format_args!(
                "the next suspend will save all memory: {error}"
            ));
        }
        Ok(Some(taken))
    }

    /// Locks the VM's disks, and refuses a VM that has more than a snapshot of those can hold.
    fn begin_snapshot(&self, config: &VmConfig) -> Result<PendingSnapshot<'_>> {
        let SuspendRequest { name, with, .. } = self.request;
        let volumes = volumes::among(self.host, with, self.disk, self.firecracker, config)?;
        let snapshot =
            PendingSnapshot::begin(self.host, self.disk.record.id, name, with, &volumes)?;

        // Under the lock, nobody can revert the disk or mount it anew.
        let drive = MountedDisk::find(self.host, self.disk)?.drive_in(self.firecracker, config)?;
        let mut saved_drives = vec![drive.id];
        saved_drives.extend(
            volumes
                .into_iter()
                .filter_map(|volume| volume.attachment.drive_id),
        );
        config.check_can_suspend(&saved_drives)?;
        Ok(snapshot)
    }
}
