//! The stack that the keeper holds locked and open, across its workers.

use std::os::fd::BorrowedFd;

use snapblk_cache::catalog::{Catalog, Layered, Record};
use snapblk_cache::id::{LayerId, RecordId};
use snapblk_cache::layer::{Layer, LayerFiles, State};
use snapblk_cache::overlay::{Overlay, OverlayFiles};
use snapblk_cache::root::Root;
use snapblk_cache::{Code, Context, Result};

use crate::worker::protocol::Files;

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
            State::Open => Opened::Overlay { witness: layer.open_overlay()?, workers: layer.open_overlay()? },
            _ => Opened::Fixed(layer.files()?.ok_or_else(|| layer.lost())?),
        };
        Ok(Self { layer, opened, failed: false })
    }

    fn check_no_sync_failed(&self) -> Result<()> {
        if self.failed {
            Err(Code::Failed.error(format!("a sync of layer {} has failed", self.layer.id())))
        } else {
            Ok(())
        }
    }
}

#[derive(Debug)]
pub struct Layers {
    size_bytes: u64,
    held: Vec<Held>,
    sealed_any: bool,
}

impl Layers {
    /// Opens a disk's stack. The caller holds its writer lock.
    pub fn open(catalog: &Catalog, disk: RecordId) -> Result<Self> {
        let mut layers = Self { size_bytes: 0, held: Vec::new(), sealed_any: false };
        layers.reload(catalog, disk).map(|()| layers)
    }

    /// Opens layers that nobody writes.
    pub fn frozen(root: &Root, part: &Layered) -> Result<Self> {
        let open = |&id| {
            let layer = Layer::open(root, id)?;
            let opened = Opened::Fixed(layer.files()?.ok_or_else(|| layer.lost())?);
            Ok(Held { layer, opened, failed: false })
        };
        let held = part.layers.iter().map(open).collect::<Result<_>>()?;
        Ok(Self { size_bytes: part.size_bytes, held, sealed_any: false })
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn count(&self) -> usize {
        self.held.len()
    }

    /// The layers that were still being filled when they were opened.
    pub fn filling(&self) -> Vec<LayerId> {
        self.describe().0.into_iter().filter(|layer| layer.1 == Files::Filling).map(|layer| layer.0).collect()
    }

    /// Whether the top overlay is empty.
    pub fn is_unwritten(&self) -> Result<bool> {
        let Some(Held { opened: Opened::Overlay { witness, .. }, .. }) = self.held.last() else {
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
        let Record { size_bytes, layers: ids, .. } = catalog.reload(disk)?;
        // Writes to a new overlay would be lost with a record that a power cut can still take back.
        catalog.sync()?;
        let is_new = |id: &&LayerId| self.held.iter().all(|held| held.layer.id() != **id);
        let open = |&id| Held::open(Layer::open(catalog.root(), id)?);
        let new: Vec<Held> = ids.iter().filter(is_new).map(open).collect::<Result<_>>()?;
        if let Some(top) = self.held.iter().chain(&new).find(|held| Some(&held.layer.id()) == ids.last())
            && matches!(top.opened, Opened::Fixed(_))
        {
            return Err(top.layer.lost());
        }
        self.held.extend(new);
        self.held.retain(|held| ids.contains(&held.layer.id()));
        self.held.sort_by_cached_key(|held| ids.iter().position(|&id| id == held.layer.id()));
        self.size_bytes = size_bytes;
        Ok(())
    }

    /// The layers and their descriptors, as a worker is told of them.
    pub fn describe(&self) -> (Vec<(LayerId, Files)>, Vec<BorrowedFd<'_>>) {
        let mut descriptors = Vec::new();
        let layers = self.held.iter().map(|held| match &held.opened {
            Opened::Fixed(files) => {
                descriptors.extend(files.descriptors());
                (held.layer.id(), if files.filled.is_some() { Files::Filling } else { Files::Sealed })
            }
            Opened::Overlay { workers, .. } => {
                descriptors.extend(workers.descriptors());
                (held.layer.id(), Files::Overlay { failed: held.failed })
            }
        });
        (layers.collect(), descriptors)
    }

    /// Seals the overlays below the top one, and says whether there were any. With `flushed`, a worker
    /// has confirmed that it writes to them no more and has made them durable. Without, there is no worker.
    pub fn seal_swapped_out(&mut self, flushed: bool) -> Result<bool> {
        let sealed = self.seal_below_top(flushed);
        if sealed.is_err() && !flushed {
            // If a failed sync could not be latched, the next try would succeed.
            self.witness();
        }
        sealed
    }

    fn seal_below_top(&mut self, flushed: bool) -> Result<bool> {
        let (mut any, below_top) = (false, self.held.len() - 1);
        self.held[..below_top].iter().try_for_each(Held::check_no_sync_failed)?;
        for Held { layer, opened, .. } in &mut self.held[..below_top] {
            let Opened::Overlay { witness, .. } = opened else { continue };
            if flushed {
                layer.seal_flushed(&witness.blocks()?.extents())?;
            } else {
                layer.seal_overlay()?;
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

    /// Makes everything durable. There is no worker.
    pub fn flush(&mut self) -> Result<()> {
        self.witness();
        self.held.iter().try_for_each(Held::check_no_sync_failed)?;
        self.seal_swapped_out(false)?;
        let Some(Held { opened: Opened::Overlay { workers, .. }, .. }) = self.held.last() else {
            return Ok(());
        };
        let flushed = Overlay::attach(workers.try_clone()?)?.flush();
        // If the failure could not be latched, the next sync on those descriptors would succeed.
        flushed.inspect_err(|_| self.witness()).context(|| "cannot sync the disk")
    }
}
