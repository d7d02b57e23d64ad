//! The thread of a server that merges its disk's layers, so that no snapshot and no push has to wait for that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use snapblk_cache::catalog::{Origin, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::merge::{self, WANTED_LAYERS};
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::{Result, layer};
use snapblk_snapshotter::jobs::{BackgroundJob, UploadAhead};

use super::{
    below_overlays, choose_run, copy_run, due_run, gains_by_compaction, replace_run, sizes_of,
};
use crate::engine::host::{Host, HostConfig};
use crate::engine::{background, layers, snapshotter};

/// A merged layer this large would hold up the continuous push that came to upload it.
const UPLOAD_AHEAD_BYTES: u64 = 16 << 20;
/// A disk without a cap is compacted no sooner than it has this many layers of its own.
const MIN_LAYERS_TO_COMPACT: usize = 8;
/// During a long merge, this many layers above its run are merged too. They are counted this often.
const MAX_LAYERS_ABOVE_RUN: usize = 24;
const LOOK_PERIOD: Duration = Duration::from_millis(200);

/// Dropping this stops the thread, and waits for it.
pub struct BackgroundMerger {
    merging: Merging,
    thread: Option<(SyncSender<()>, JoinHandle<()>)>,
}

#[derive(Clone)]
struct Merging {
    host_config: HostConfig,
    disk: RecordId,
    /// The policy of a disk that is pushed continuously. Its pushes leave all merging to us, and hash what we make.
    continuous: Option<Policy>,
    stop: Arc<AtomicBool>,
    /// How much of the data of the disk's own layers showed when we last looked.
    shown_bytes: u64,
}

impl BackgroundMerger {
    /// `policy` is `None` for a disk that is not persistent.
    pub fn new(host: &Host, disk: RecordId, policy: Option<Policy>) -> Self {
        let merging = Merging {
            host_config: host.host_config(),
            disk,
            continuous: policy.filter(|policy| policy.is_continuous()),
            stop: Arc::default(),
            shown_bytes: 0,
        };
        Self {
            merging,
            thread: None,
        }
    }

    /// Has the thread look at the disk, if the layer that was just sealed may call for a merge.
    pub fn after_seal(&mut self, layer_count: usize) {
        if layer_count < WANTED_LAYERS && self.merging.continuous.is_none() {
            return;
        }
        if self.thread.is_none() {
            // If no thread can be started, the next seal tries again.
            self.thread = self.start_thread().ok();
        }
        if let Some((wake, _)) = &self.thread {
            // One call that waits is as good as two.
            let _ = wake.try_send(());
        }
    }

    fn start_thread(&self) -> Result<(SyncSender<()>, JoinHandle<()>)> {
        let (wake, calls) = mpsc::sync_channel(1);
        let mut merging = self.merging.clone();
        let thread = thread::Builder::new().name("merge".into()).spawn(move || {
            for () in calls {
                if let Err(error) = merging.merge_all_that_is_due() {
                    tracing::info!("layers were not merged: {error}");
                }
            }
        })?;
        Ok((wake, thread))
    }
}

impl Drop for BackgroundMerger {
    fn drop(&mut self) {
        self.merging.stop.store(true, Ordering::Relaxed);
        if let Some((wake, thread)) = self.thread.take() {
            drop(wake);
            // The thread logs its own failures.
            let _ = thread.join();
        }
    }
}

impl Merging {
    fn merge_all_that_is_due(&mut self) -> Result<()> {
        let host = &self.host_config.open()?;
        while !self.stop.load(Ordering::Relaxed) {
            let record = host.catalog.reload(self.disk)?;
            let compaction = self.due_compaction(host, &record)?;
            let Some(run) = compaction.or_else(|| due_run(host, &record, 0)) else {
                break;
            };
            self.merge_beside_seals(host, &record, &run)?;
        }
        Ok(())
    }

    fn due_compaction(&mut self, host: &Host, disk: &Record) -> Result<Option<Vec<LayerId>>> {
        let Some(policy) = self.continuous else {
            return Ok(None);
        };
        let layers = below_overlays(host, disk.own_layers());
        let max_bytes = host.catalog.limits(disk.id)?.max_bytes;
        let is_too_soon = layers.len() < MIN_LAYERS_TO_COMPACT && max_bytes.is_none();
        if is_too_soon || !gains_by_compaction(host, disk.id, policy)? {
            return Ok(None);
        }

        // Finding out what is hidden reads every extent, so we wait until that could be enough.
        let total_bytes: u64 = sizes_of(host, &layers)?.iter().sum();
        let has_doubled = total_bytes / 2 >= self.shown_bytes;
        if !has_doubled && !merge::is_near_cap(total_bytes, max_bytes) {
            return Ok(None);
        }
        let Some(stack) = Stack::open_begun(host.root(), &layers)? else {
            return Ok(None);
        };
        self.shown_bytes = stack.data_bytes();
        let is_due = merge::is_compaction_due(self.shown_bytes, stack.hidden_bytes(), max_bytes);
        Ok(is_due.then_some(layers))
    }

    /// A large run can take minutes. Meanwhile this merges the layers that are sealed above it, since a stack that grew
    /// too deep would have its next snapshot merge part of the run, and so waste the copy.
    fn merge_beside_seals(&self, host: &Host, disk: &Record, run: &[LayerId]) -> Result<()> {
        thread::scope(|scope| {
            let (sender, merged) = mpsc::channel();
            scope.spawn(move || {
                let merge = |host: Host| self.merge(&host, disk, run);
                sender.send(self.host_config.open().and_then(merge))
            });
            loop {
                match merged.recv_timeout(LOOK_PERIOD) {
                    Err(RecvTimeoutError::Timeout) => {
                        if let Err(error) = self.merge_above(host, run) {
                            tracing::debug!("newer layers were not merged: {error}");
                        }
                    }
                    result => return result.expect("a merge does not panic"),
                }
            }
        })
    }

    fn merge_above(&self, host: &Host, run: &[LayerId]) -> Result<()> {
        let disk = host.catalog.reload(self.disk)?;
        let Some(top) = disk.layers.iter().position(|id| Some(id) == run.last()) else {
            return Ok(());
        };
        let above = &disk.layers[top + 1..];
        if above.len() >= MAX_LAYERS_ABOVE_RUN
            && let Some(newer_run) = choose_run(host, above)
        {
            self.merge(host, &disk, &newer_run)?;
        }
        Ok(())
    }

    fn merge(&self, host: &Host, disk: &Record, run: &[LayerId]) -> Result<()> {
        layers::with_new_layer(host, |merged| {
            // Both run without the edit lock, so that snapshots can be taken meanwhile.
            copy_run(host, run, merged, &self.stop)?;
            let origin = match self.upload_if_large(host, disk, merged.id()) {
                Err(error) if !self.stop.load(Ordering::Relaxed) => {
                    tracing::info!("a merged layer is left for the next push: {error}");
                    None
                }
                uploaded => uploaded?,
            };

            let _editing = Lock::edit(host.root(), disk.id)?;
            replace_run(host, disk.id, run, merged.id(), origin.as_ref())?;
            if self.continuous.is_none() {
                background::add(host, BackgroundJob::Hash(merged.id()));
            }
            Ok(())
        })?;
        layers::delete_unused(host, run);
        Ok(())
    }

    fn upload_if_large(
        &self,
        host: &Host,
        disk: &Record,
        layer: LayerId,
    ) -> Result<Option<Origin>> {
        let is_large = layer::allocated_bytes(host.root(), layer) >= UPLOAD_AHEAD_BYTES;
        if self.continuous.is_none() || !is_large {
            return Ok(None);
        }
        let Some(persistence) = host.catalog.persistence(disk.id)? else {
            return Ok(None);
        };
        let request = UploadAhead {
            layer,
            size_bytes: disk.size_bytes,
        };
        let host = &host.at_store(&persistence.store)?;
        snapshotter::run_until(host, request, &self.stop).map(Some)
    }
}
