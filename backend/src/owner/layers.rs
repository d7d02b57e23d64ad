//! The stack that the keeper holds locked and open, across its workers.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use snapblk_cache::catalog::{Catalog, Layered, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::overlay::{Overlay, OverlayFiles};
use snapblk_cache::layer::{Layer, LayerFiles, State};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::{Code, Context, Result};

use crate::vhost::worker::protocol::Files;

/// The waits before a seal that has failed is tried again. Each is twice the last.
const FIRST_SEAL_DELAY: Duration = Duration::from_secs(1);
const LONGEST_SEAL_DELAY: Duration = Duration::from_secs(60);

#[derive(Debug)]
enum Opened {
    Fixed(LayerFiles),
    /// The kernel reports a failed sync once to each open of a file. So the keeper has an open of its
    /// own, which still hears of a failure that a worker was told of and took to its grave.
    Overlay {
        workers: OverlayFiles,
        witness: OverlayFiles,
    },
}

#[derive(Debug)]
struct Held {
    layer: Layer,
    opened: Opened,
    /// Whether we have seen a sync of it fail, which we may have been unable to latch in its files.
    failed: bool,
}

impl Held {
    fn open(layer: Layer) -> Result<Self> {
        layer.finish_seal()?;
        let opened = match layer.state() {
            State::Open => Opened::Overlay {
                witness: layer.open_overlay()?,
                workers: layer.open_overlay()?,
            },
            _ => Opened::Fixed(layer.files()?.ok_or_else(|| layer.lost())?),
        };
        Ok(Self {
            layer,
            opened,
            failed: false,
        })
    }

    fn check_no_sync_failed(&self) -> Result<()> {
        if self.failed {
            let remedy = "mend the host's disk, then remount its filesystem or reboot";
            Err(Code::Failed.error(format!(
                "a sync of layer {} has failed; {remedy}",
                self.layer.id()
            )))
        } else {
            Ok(())
        }
    }

    fn flush(&self) -> Result<()> {
        self.check_no_sync_failed()?;
        if let Opened::Overlay { workers, .. } = &self.opened {
            Overlay::attach(workers.try_clone()?)?.flush()?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Layers {
    size_bytes: u64,
    held: Vec<Held>,
    sealed_any: bool,
    /// The one load whose confirmation proves that nobody writes below the top of this very stack.
    current_load: u64,
    /// When a seal that has failed is tried again, and how long that wait was.
    seal_due: Option<Instant>,
    seal_delay: Duration,
}

impl Layers {
    fn new(size_bytes: u64, held: Vec<Held>) -> Self {
        Self {
            size_bytes,
            held,
            sealed_any: false,
            current_load: 0,
            seal_due: None,
            seal_delay: Duration::ZERO,
        }
    }

    /// Opens a disk's stack. The caller holds its writer lock.
    pub fn open(catalog: &Catalog, disk: RecordId) -> Result<Self> {
        let mut layers = Self::new(0, Vec::new());
        layers.reload(catalog, disk).map(|()| layers)
    }

    /// Opens layers that nobody writes.
    pub fn frozen(root: &Root, part: &Layered) -> Result<Self> {
        let open = |&id| {
            let layer = Layer::open(root, id)?;
            let opened = Opened::Fixed(layer.files()?.ok_or_else(|| layer.lost())?);
            Ok(Held {
                layer,
                opened,
                failed: false,
            })
        };
        let held = part.layers.iter().map(open).collect::<Result<_>>()?;
        Ok(Self::new(part.size_bytes, held))
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn count(&self) -> usize {
        self.held.len()
    }

    /// The layers that were still being filled when they were opened.
    pub fn filling(&self) -> Vec<LayerId> {
        self.describe()
            .0
            .into_iter()
            .filter(|layer| layer.1 == Files::Filling)
            .map(|layer| layer.0)
            .collect()
    }

    /// Whether the top overlay is empty.
    pub fn is_unwritten(&self) -> Result<bool> {
        let Some(Held {
            opened: Opened::Overlay { witness, .. },
            ..
        }) = self.held.last()
        else {
            return Ok(true);
        };
        witness.is_unwritten()
    }

    /// Whether a layer was sealed since the last call.
    pub fn take_sealed_any(&mut self) -> bool {
        std::mem::take(&mut self.sealed_any)
    }

    /// Turns to the disk's current record. After an error, the old stack stands.
    pub fn reload(&mut self, catalog: &Catalog, disk: RecordId) -> Result<()> {
        let Record {
            size_bytes,
            layers: ids,
            ..
        } = catalog.reload(disk)?;
        // Writes to a new overlay would be lost with a record that a power cut can still take back.
        catalog.sync()?;
        let is_new = |id: &&LayerId| self.held.iter().all(|held| held.layer.id() != **id);
        let open = |&id| Held::open(Layer::open(catalog.root(), id)?);
        let new: Vec<Held> = ids.iter().filter(is_new).map(open).collect::<Result<_>>()?;
        if let Some(top) = self
            .held
            .iter()
            .chain(&new)
            .find(|held| Some(&held.layer.id()) == ids.last())
            && matches!(top.opened, Opened::Fixed(_))
        {
            return Err(top.layer.lost());
        }
        self.held.extend(new);
        self.held.retain(|held| ids.contains(&held.layer.id()));
        self.held
            .sort_by_cached_key(|held| ids.iter().position(|&id| id == held.layer.id()));
        self.size_bytes = size_bytes;
        // A writer that confirms an earlier load still writes to an overlay that may now lie below the top.
        self.current_load += 1;
        Ok(())
    }

    /// Gives a number to a load: the handing of this stack to its writer.
    pub fn begin_load(&mut self) -> u64 {
        self.current_load += 1;
        self.current_load
    }

    /// Whether neither a load nor a reload has followed this load. Only then may its confirmation lead to a seal.
    pub fn is_current_load(&self, number: u64) -> bool {
        number == self.current_load
    }

    /// The layers and their descriptors, as a worker is told of them.
    pub fn describe(&self) -> (Vec<(LayerId, Files)>, Vec<BorrowedFd<'_>>) {
        let mut descriptors = Vec::new();
        let layers = self.held.iter().map(|held| match &held.opened {
            Opened::Fixed(files) => {
                descriptors.extend(files.descriptors());
                (
                    held.layer.id(),
                    if files.filled.is_some() {
                        Files::Filling
                    } else {
                        Files::Sealed
                    },
                )
            }
            Opened::Overlay { workers, .. } => {
                descriptors.extend(workers.descriptors());
                (
                    held.layer.id(),
                    Files::Overlay {
                        failed: held.failed,
                    },
                )
            }
        });
        (layers.collect(), descriptors)
    }

    /// Seals the overlays below the top one, and says whether there were any. The writer has confirmed the current
    /// load, so it writes to them no more, and has made them durable.
    pub fn seal_confirmed(&mut self) -> Result<bool> {
        let sealed =
            self.seal_below_top(|layer, files| layer.seal_flushed(&files.blocks()?.extents()));
        self.plan_next_seal(sealed.is_ok());
        sealed
    }

    /// Syncs and seals the overlays below the top one. There is no writer.
    pub fn seal_without_writer(&mut self) -> Result<()> {
        let sealed = self.seal_below_top(|layer, _| layer.seal_overlay());
        if sealed.is_err() {
            // If a failed sync could not be latched, the next try would succeed.
            self.witness();
        }
        self.plan_next_seal(sealed.is_ok());
        sealed.map(drop)
    }

    /// Like [`Self::seal_without_writer`], where nobody waits for the seal. An overlay can be served as it is.
    pub fn seal_if_possible(&mut self) {
        if let Err(error) = self.seal_without_writer() {
            tracing::warn!("{error}; it stays an overlay, and the seal will be tried again");
        }
    }

    /// Fails if an overlay below the top one has lost writes.
    pub fn check_no_sync_failed_below_top(&self) -> Result<()> {
        for held in &self.held[..self.held.len() - 1] {
            held.check_no_sync_failed()?;
            if let Opened::Overlay { witness, .. } = &held.opened {
                witness
                    .check_no_sync_failed()
                    .context(|| format!("cannot seal layer {}", held.layer.id()))?;
            }
        }
        Ok(())
    }

    /// Notes that a load has failed, and with it the seal that was to follow.
    pub fn postpone_seal(&mut self) {
        self.plan_next_seal(false);
    }

    /// When a seal that has failed should be tried again.
    pub fn seal_due(&self) -> Option<Instant> {
        self.seal_due
    }

    /// Whether that time has come. It says so once for each failure.
    pub fn take_due_seal(&mut self) -> bool {
        let is_due = self.seal_due.is_some_and(|due| due <= Instant::now());
        if is_due {
            self.seal_due = None;
        }
        is_due
    }

    fn plan_next_seal(&mut self, has_worked: bool) {
        if has_worked {
            self.seal_delay = Duration::ZERO;
            self.seal_due = None;
        } else {
            self.seal_delay = (self.seal_delay * 2).clamp(FIRST_SEAL_DELAY, LONGEST_SEAL_DELAY);
            self.seal_due = Some(Instant::now() + self.seal_delay);
        }
    }

    /// It goes from the bottom and stops at a failure, so the overlays always lie above every sealed layer.
    fn seal_below_top(
        &mut self,
        seal: impl Fn(&Layer, &OverlayFiles) -> Result<()>,
    ) -> Result<bool> {
        let below_top = self.held.len() - 1;
        let mut any = false;
        self.held[..below_top]
            .iter()
            .try_for_each(Held::check_no_sync_failed)?;
        for Held { layer, opened, .. } in &mut self.held[..below_top] {
            let Opened::Overlay { witness, .. } = opened else {
                continue;
            };
            if layer.state() == State::Sealed {
                // The last try failed in its last step.
                layer.finish_seal()?;
            } else {
                seal(layer, witness)?;
            }
            *opened = Opened::Fixed(layer.files()?.ok_or_else(|| layer.lost())?);
            any = true;
        }
        self.sealed_any |= any;
        Ok(any)
    }

    /// Latches a failure that a worker, now dead, or we ourselves heard of and did not latch.
    pub fn witness(&mut self) {
        for held in &mut self.held {
            if let Opened::Overlay { witness, .. } = &held.opened
                && let Err(error) = witness.witness_interrupted_sync()
            {
                tracing::error!("layer {}: {error}", held.layer.id());
                held.failed = true;
            }
        }
    }

    /// Makes everything durable. There is no writer.
    ///
    /// It needs no seal, and an overlay that fails keeps no other from being synced. The top one goes first.
    pub fn flush(&mut self) -> Result<()> {
        self.witness();
        let mut first_failure = None;
        for position in (0..self.held.len()).rev() {
            if let Err(error) = self.held[position].flush() {
                // If the failure could not be latched, the next sync on those descriptors would succeed.
                self.witness();
                first_failure.get_or_insert(error);
            }
        }
        first_failure
            .map_or(Ok(()), Err)
            .context(|| "cannot sync the disk")
    }
}
