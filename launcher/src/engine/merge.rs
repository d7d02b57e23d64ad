//! Shortening a disk's stack, served or not, by merging neighbouring layers into one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use snapblk_cache::catalog::Record;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::merge::{self, WANTED_LAYERS};
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::BackgroundJob;

use super::{snapshotter, stack, transfer};
use crate::engine::host::{Host, Site};

/// Merges one run of layers. The caller holds the disk's edit lock.
pub fn shorten_now(host: &Host, disk: &mut Record) -> Result<()> {
    stack::settle(host, disk)?;
    shorten(host, disk, || Ok(None), &AtomicBool::new(false))?;
    *disk = host.catalog.reload(disk.id)?;
    Ok(())
}

/// Copies without the edit lock, so that snapshots go on meanwhile, and then takes it from `lock` for
/// the compare-and-swap. Returns false if there was nothing to merge.
fn shorten(
    host: &Host,
    disk: &Record,
    lock: impl FnOnce() -> Result<Option<Lock>>,
    stop: &AtomicBool,
) -> Result<bool> {
    let Some(run) = choose(host, &disk.layers) else {
        return Ok(false);
    };
    let go_on = |_| {
        if stop.load(Ordering::Relaxed) {
            Err(Code::Failed.error("the server is stopping"))
        } else {
            Ok(())
        }
    };
    stack::with_new_layer(host, |merged| {
        merge::merge(&transfer::open(host, &run)?, merged, false, go_on)?;
        let _editing = lock()?;
        let mut disk = host.catalog.reload(disk.id)?;
        let start = disk
            .layers
            .windows(run.len())
            .position(|window| window == run);
        let start = start.ok_or_else(|| Code::Busy.error("the disk was reverted meanwhile"))?;
        disk.regroup(|layers| drop(layers.splice(start..start + run.len(), [merged.id()])));
        host.catalog.edit(|edit| edit.update(&disk))?;
        snapshotter::run_in_background(host, BackgroundJob::Hash(merged.id()));
        stack::settle(host, &disk)
    })?;
    stack::tidy(host, &run);
    Ok(true)
}

/// The base is left out, since other disks share it, and so is any layer that is not sealed yet.
pub fn choose(host: &Host, layers: &[LayerId]) -> Option<Vec<LayerId>> {
    let fixed = layers
        .iter()
        .skip(1)
        .copied()
        .take_while(|&id| layer::state(host.root(), id) != State::Open);
    let fixed: Vec<LayerId> = fixed.collect();
    let size_of = |&id: &LayerId| {
        Residency::of(&host.catalog, id, None).map(|data| data.resident_bytes + data.missing_bytes)
    };
    let sizes: Vec<u64> = fixed.iter().map(size_of).collect::<Result<_>>().ok()?;
    merge::choose(&sizes).map(|run| fixed[run].to_vec())
}

/// Merges on a thread of a server, for as long as its disk has too many layers. Dropping it stops that.
pub struct Background {
    site: Site,
    disk: RecordId,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    pub fn new(host: &Host, disk: RecordId) -> Self {
        Self {
            site: host.site(),
            disk,
            stop: Arc::default(),
            thread: None,
        }
    }

    /// Notes that a snapshot has left the disk with this many layers.
    pub fn deepened(&mut self, layers: usize) {
        if layers <= WANTED_LAYERS
            || self
                .thread
                .as_ref()
                .is_some_and(|thread| !thread.is_finished())
        {
            return;
        }
        let (site, disk, stop) = (self.site.clone(), self.disk, Arc::clone(&self.stop));
        let work = move || {
            let host = site.open()?;
            loop {
                let record = host.catalog.reload(disk)?;
                if record.layers.len() <= WANTED_LAYERS
                    || !shorten(
                        &host,
                        &record,
                        || Lock::edit(host.root(), disk).map(Some),
                        &stop,
                    )?
                {
                    return Result::Ok(());
                }
            }
        };
        let report = move || {
            _ = work().inspect_err(|error| tracing::info!("layers were not merged: {error}"))
        };
        self.thread = thread::Builder::new()
            .name("merge".into())
            .spawn(report)
            .ok();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}
