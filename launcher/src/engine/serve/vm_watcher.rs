//! The thread beside a keeper that does what a VM's coming and going calls for: saving hints, and pushing.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use snapblk_backend::metrics::Meters;
use snapblk_cache::catalog::Entry;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::hints::{Hints, Subject};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{BackgroundJob, Pushed};

use crate::engine::host::{Host, Site};
use crate::engine::{persist, snapshotter};

/// What a VM reads for this long counts as its boot.
const BOOT_TIME: Duration = Duration::from_secs(60);
/// Fewer runs than this are no boot, and would save nothing.
const LEAST_EXTENTS: usize = 8;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

pub enum VmEvent {
    Began,
    /// With what the VM has read.
    Ended(Hints),
}

pub struct VmWatcher<F> {
    pub site: Site,
    pub disk: Entry,
    pub meters: Meters,
    /// The policy, if the disk is persistent.
    pub persist: Option<Policy>,
    /// Whether the server ends with its first VM, and then pushes by itself.
    pub once: bool,
    /// Whether a VM that comes can only boot the disk, and never resume what was suspended on it.
    pub boots: bool,
    pub pushed: F,
}

impl<F: Fn(&Pushed)> VmWatcher<F> {
    /// Runs until the sender is dropped.
    pub fn run(self, visits: &Receiver<VmEvent>) {
        let (mut boot_ends, mut push_due, mut period) = (None::<Instant>, None::<Instant>, None);
        let (mut retry, mut booted_from) = (FIRST_RETRY, self.disk.record.parent);
        loop {
            let due = boot_ends.into_iter().chain(push_due).min();
            let visit = visits.recv_timeout(due.map_or(Duration::MAX, |due| {
                due.saturating_duration_since(Instant::now())
            }));
            let now = Instant::now();
            match visit {
                Ok(VmEvent::Began) => {
                    if self.boots && self.disk.record.vm.is_some() {
                        self.forget_vm()
                            .unwrap_or_else(|error| tracing::warn!("{error}"));
                    }
                    (boot_ends, period) =
                        (Some(now + BOOT_TIME), self.persist.and_then(Policy::period));
                    push_due = push_due.or(period.map(|period| now + period));
                }
                Ok(VmEvent::Ended(trail)) => {
                    boot_ends
                        .take()
                        .inspect(|_| self.save_hints(&trail, booted_from.take()));
                    (push_due, period) = (self.persist.filter(|_| !self.once).map(|_| now), None);
                }
                Err(RecvTimeoutError::Disconnected) => return,
                Err(_) if boot_ends.take_if(|ends| *ends <= now).is_some() => {
                    self.save_hints(&self.meters.trail(), booted_from.take());
                }
                Err(_) => {
                    let failed = self.push().inspect_err(|error| tracing::error!("{error}"));
                    let is_owed = failed.is_err_and(|error| error.code != Code::Diverged);
                    push_due = is_owed
                        .then_some(retry)
                        .into_iter()
                        .chain(period)
                        .min()
                        .map(|wait| Instant::now() + wait);
                    retry = if is_owed {
                        (retry * 2).min(LONGEST_RETRY)
                    } else {
                        FIRST_RETRY
                    };
                }
            }
        }
    }

    fn push(&self) -> Result<()> {
        let pushed = persist::push_changes(
            &self.site.open()?,
            &self.disk,
            self.persist.unwrap_or_default(),
        )?;
        pushed.iter().for_each(&self.pushed);
        Ok(())
    }

    /// It only frees the memory's layers. What keeps a stale VM from being resumed is the disk's own contents.
    fn forget_vm(&self) -> Result<()> {
        let (host, id) = (self.site.open()?, self.disk.record.id);
        let _editing = Lock::edit(host.root(), id)?;
        sweep::drop_vm(&host.catalog, host.catalog.reload(id)?)
    }

    /// They go to the disk, to the snapshot that it started from, and to one that was taken during the start.
    fn save_hints(&self, trail: &Hints, started_from: Option<RecordId>) {
        let Some(Ok(host)) = (trail.extents().len() >= LEAST_EXTENTS).then(|| self.site.open())
        else {
            return;
        };
        // A resume reads other blocks than a boot.
        let was_resumed = !self.boots && self.disk.record.current_vm().is_some();
        if !was_resumed {
            trail.save(host.root(), self.disk.record.id);
        }
        let parent = host
            .catalog
            .reload(self.disk.record.id)
            .ok()
            .and_then(|disk| disk.parent);
        for snapshot in started_from.into_iter().chain(parent) {
            if host
                .catalog
                .reload(snapshot)
                .is_ok_and(|snapshot| snapshot.vm.is_some() == was_resumed)
            {
                offer_hints(&host, trail, snapshot.into());
            }
        }
    }
}

/// Keeps a trail as the hints of a part of a snapshot, here and in its store, if it beats those that this host has.
pub fn offer_hints(host: &Host, trail: &Hints, subject @ Subject(snapshot, _): Subject) {
    if trail.extents().len() >= LEAST_EXTENTS
        && trail.improve_on(&Hints::load(host.root(), subject).unwrap_or_default())
    {
        trail.save(host.root(), subject);
        if host
            .catalog
            .generations(snapshot)
            .is_ok_and(|known| !known.is_empty())
        {
            snapshotter::run_in_background(host, BackgroundJob::ShareHints(snapshot));
        }
    }
}
