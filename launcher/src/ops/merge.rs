//! Shortening a disk's stack, served or not, by merging neighbouring layers into one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use snapblk_cache::catalog::{Catalog, Record};
use snapblk_cache::id::{LayerId, RecordId};
use snapblk_cache::layer::{self, State};
use snapblk_cache::lock::Lock;
use snapblk_cache::merge::{self, WANTED_LAYERS};
use snapblk_cache::root::Root;
use snapblk_cache::stack::Stack;
use snapblk_cache::{Code, Result};

use super::{snapshotter, stack, transfer};
use crate::host::Host;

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
    let Some(run) = choose(host, disk) else { return Ok(false) };
    transfer::mend(host, &run)?;
    let go_on = |_| {
        if stop.load(Ordering::Relaxed) { Err(Code::Failed.error("the server is stopping")) } else { Ok(()) }
    };
    stack::with_new_layer(host, |merged| {
        merge::merge(&Stack::open(host.root(), &run)?, merged, false, go_on)?;
        let _editing = lock()?;
        let mut disk = host.catalog.reload(disk.id)?;
        let start = disk.layers.windows(run.len()).position(|window| window == run);
        let start = start.ok_or_else(|| Code::Busy.error("the disk was reverted meanwhile"))?;
        disk.layers.splice(start..start + run.len(), [merged.id()]);
        host.catalog.edit(|edit| edit.update(&disk))?;
        snapshotter::hash_later(host, merged.id());
        stack::settle(host, &disk)
    })?;
    stack::tidy(host, &run);
    Ok(true)
}

/// The base is left out, since other disks share it, and so is any layer that is not sealed yet.
fn choose(host: &Host, disk: &Record) -> Option<Vec<LayerId>> {
    let fixed =
        disk.layers.iter().skip(1).copied().take_while(|&id| layer::state(host.root(), id) != State::Open);
    let fixed: Vec<LayerId> = fixed.collect();
    let sizes: Vec<u64> = fixed.iter().map(|&id| layer::allocated_bytes(host.root(), id)).collect();
    merge::choose(&sizes).map(|run| fixed[run].to_vec())
}

/// Merges on a thread of a server, for as long as its disk has too many layers. Dropping it stops that.
pub struct Background {
    root: Root,
    store: String,
    disk: RecordId,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    pub fn new(host: &Host, disk: RecordId) -> Self {
        Self {
            root: host.root().clone(),
            store: host.store.clone(),
            disk,
            stop: Arc::default(),
            thread: None,
        }
    }

    /// Notes that a snapshot has left the disk with this many layers.
    pub fn deepened(&mut self, layers: usize) {
        if layers <= WANTED_LAYERS || self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return;
        }
        let (root, store, disk, stop) =
            (self.root.clone(), self.store.clone(), self.disk, Arc::clone(&self.stop));
        let work = move || {
            let host = Host { catalog: Catalog::open(&root)?, store, quiet: true };
            loop {
                let record = host.catalog.reload(disk)?;
                if record.layers.len() <= WANTED_LAYERS
                    || !shorten(&host, &record, || Lock::edit(&root, disk).map(Some), &stop)?
                {
                    return Result::Ok(());
                }
            }
        };
        let report =
            move || _ = work().inspect_err(|error| tracing::info!("layers were not merged: {error}"));
        self.thread = thread::Builder::new().name("merge".into()).spawn(report).ok();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}
