//! The stack that the owner keeps locked and open, whichever device serves it.

use std::os::fd::BorrowedFd;

use snapblk_cache::catalog::{Catalog, Limits, PartContents};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::{Context, Result};

use super::open_layer::{OpenLayer, SyncedBy};
use crate::disk::driver::{LayerKind, Load, Writes};

/// A load on its way to a device, with the descriptors that go with it.
pub struct OutgoingLoad<'a> {
    pub load: Load,
    pub descriptors: Vec<BorrowedFd<'a>>,
}

#[derive(Debug)]
pub struct Layers {
    size_bytes: u64,
    /// Bottom first.
    layers: Vec<OpenLayer>,
    /// How many of those the disk was created with.
    inherited: usize,
    /// The layers that have left the stack, and that a device may still be reading.
    retired: Vec<OpenLayer>,
    /// Whether a layer has been sealed since [`Self::take_sealed_any`] was last called.
    sealed_any: bool,
    /// Whether a layer has left the stack since [`Self::take_dropped_any`] was last called.
    dropped_any: bool,
    /// Whether every device notices when frames are evicted.
    allows_frame_eviction: bool,
}

impl Layers {
    /// Opens a disk's stack. The caller holds its writer lock.
    pub fn open(catalog: &Catalog, disk: RecordId) -> Result<Self> {
        let mut layers = Self {
            size_bytes: 0,
            layers: Vec::new(),
            inherited: 0,
            retired: Vec::new(),
            sealed_any: false,
            dropped_any: false,
            allows_frame_eviction: true,
        };
        layers.reload(catalog, disk)?;
        Ok(layers)
    }

    /// Opens layers that nobody writes.
    pub fn open_frozen(root: &Root, part: &PartContents) -> Result<Self> {
        let mut layers = Vec::new();
        for &id in &part.layers {
            let mut layer = OpenLayer::open_fixed(Layer::open(root, id)?)?;
            layer.allow_frame_eviction()?;
            layers.push(layer);
        }
        Ok(Self {
            size_bytes: part.size_bytes,
            inherited: layers.len(),
            layers,
            retired: Vec::new(),
            sealed_any: false,
            dropped_any: false,
            allows_frame_eviction: true,
        })
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn count(&self) -> usize {
        self.layers.len()
    }

    /// The layers that lack frames, or may come to.
    pub fn filling(&self) -> Vec<LayerId> {
        self.layers
            .iter()
            .filter(|layer| layer.kind() == LayerKind::Filling)
            .map(OpenLayer::id)
            .collect()
    }

    /// Whether the top overlay is empty.
    pub fn is_unwritten(&self) -> Result<bool> {
        match self.layers.last() {
            Some(top) => top.is_unwritten(),
            None => Ok(true),
        }
    }

    /// Whether a layer was sealed since the last call.
    pub fn take_sealed_any(&mut self) -> bool {
        std::mem::take(&mut self.sealed_any)
    }

    /// Whether a layer has left the stack since the last call.
    pub fn take_dropped_any(&mut self) -> bool {
        std::mem::take(&mut self.dropped_any)
    }

    /// Each layer's ID and kind, bottom first.
    pub fn describe(&self) -> Vec<(LayerId, LayerKind)> {
        self.layers
            .iter()
            .map(|layer| (layer.id(), layer.kind()))
            .collect()
    }

    /// The descriptors that go with [`Self::describe`].
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut descriptors = Vec::new();
        for layer in &self.layers {
            layer.add_descriptors(&mut descriptors);
        }
        descriptors
    }

    /// The load that gives a device this stack.
    pub fn to_load(&self, number: u64, limits: Limits) -> OutgoingLoad<'_> {
        OutgoingLoad {
            load: Load {
                number,
                size_bytes: self.size_bytes,
                layers: self.describe(),
                limits: self.limits_for_overlay(limits),
                writes: Writes::Proceed,
            },
            descriptors: self.descriptors(),
        }
    }

    fn limits_for_overlay(&self, limits: Limits) -> Limits {
        if limits.max_bytes.is_none() {
            return limits;
        }
        let below_top = &self.layers[..self.layers.len() - 1];
        let own_layers = below_top.iter().skip(self.inherited);
        limits.for_overlay(own_layers.map(OpenLayer::data_bytes).sum())
    }

    /// Changes to the stack in the disk's current record. After an error, the old stack is unchanged.
    pub fn reload(&mut self, catalog: &Catalog, disk: RecordId) -> Result<()> {
        let record = catalog.reload(disk)?;
        // Writes to a new overlay would be lost with a record that a power cut can still take back.
        catalog.sync()?;

        let ids = &record.layers;
        let mut added = Vec::new();
        for &id in ids {
            if self.layers.iter().all(|layer| layer.id() != id) {
                added.push(self.open_layer(catalog, id)?);
            }
        }

        let mut candidates = self.layers.iter().chain(&added);
        let top = candidates.find(|layer| ids.last() == Some(&layer.id()));
        if let Some(top) = top
            && !top.is_overlay()
        {
            return Err(top.missing_error());
        }

        // Nothing can fail from here on.
        self.dropped_any |= self.layers.iter().any(|layer| !ids.contains(&layer.id()));
        self.layers.extend(added);
        let dropped = self
            .layers
            .extract_if(.., |layer| !ids.contains(&layer.id()));
        self.retired.extend(dropped);
        self.layers
            .sort_by_cached_key(|layer| ids.iter().position(|&id| id == layer.id()));
        self.size_bytes = record.size_bytes;
        self.inherited = record.shared_layers.inherited;
        Ok(())
    }

    /// Lets go of the layers that have left the stack, once no device reads them. Until then, their locks keep frames
    /// from being evicted under a device that would not notice.
    pub fn close_retired(&mut self) {
        self.retired.clear();
    }

    fn open_layer(&self, catalog: &Catalog, id: LayerId) -> Result<OpenLayer> {
        let is_stored = !catalog.origins(id, "")?.is_empty();
        let mut layer = OpenLayer::open(Layer::open(catalog.root(), id)?, is_stored)?;
        if self.allows_frame_eviction {
            layer.allow_frame_eviction()?;
        }
        Ok(layer)
    }

    /// Keeps every frame from now on, for a device that would read an evicted one as zeroes.
    pub fn forbid_frame_eviction(&mut self) -> Result<()> {
        self.allows_frame_eviction = false;
        self.layers
            .iter()
            .try_for_each(OpenLayer::forbid_frame_eviction)
    }

    /// Seals the overlays below the top one, and says whether there were any. The device has confirmed
    /// this very stack, so it has made them durable, and writes to them no more.
    pub fn seal_confirmed(&mut self) -> Result<bool> {
        self.seal_below_top(SyncedBy::Device)
    }

    /// Syncs and seals the overlays below the top one, and says whether there were any. There must be
    /// no device.
    pub fn sync_and_seal(&mut self) -> Result<bool> {
        let sealed = self.seal_below_top(SyncedBy::Owner);
        if sealed.is_err() {
            // If a failed sync could not be latched, the next try would succeed.
            self.latch_failed_syncs();
        }
        sealed
    }

    /// Fails if an overlay below the top one has lost writes.
    pub fn check_no_sync_failed_below_top(&self) -> Result<()> {
        let top = self.layers.len() - 1;
        for layer in &self.layers[..top] {
            layer.check_no_failure_seen()?;
            layer.check_no_failure_latched()?;
        }
        Ok(())
    }

    /// Latches each failed sync that a dead device, or we ourselves, heard of and did not latch.
    pub fn latch_failed_syncs(&mut self) {
        for layer in &mut self.layers {
            layer.latch_failed_sync();
        }
    }

    /// Makes everything durable. There must be no device.
    ///
    /// The top overlay goes first. One that fails keeps no other from being synced, and no seal is
    /// needed.
    pub fn sync(&mut self) -> Result<()> {
        self.latch_failed_syncs();

        let mut result = Ok(());
        for position in (0..self.layers.len()).rev() {
            if let Err(error) = self.layers[position].sync() {
                // If the failure could not be latched, the next sync on those descriptors would succeed.
                self.latch_failed_syncs();
                if result.is_ok() {
                    result = Err(error);
                }
            }
        }
        result.context(|| "cannot sync the disk")
    }

    /// Goes from the bottom and stops at a failure, so that no overlay ever lies below a sealed layer.
    fn seal_below_top(&mut self, synced_by: SyncedBy) -> Result<bool> {
        let top = self.layers.len() - 1;
        let below_top = &mut self.layers[..top];
        for layer in below_top.iter() {
            layer.check_no_failure_seen()?;
        }

        let mut sealed_any = false;
        for layer in below_top {
            if layer.is_overlay() {
                layer.seal(synced_by)?;
                sealed_any = true;
            }
        }
        self.sealed_any |= sealed_any;
        Ok(sealed_any)
    }
}
