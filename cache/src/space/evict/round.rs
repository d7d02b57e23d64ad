//! What one round of eviction asks of the stores, and what it has done so far.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::host::events;
use crate::model::event::{Event, EventCode};
use crate::model::extents::Extents;
use crate::model::frames::Frames;
use crate::model::id::LayerId;
use crate::model::name::Name;
use crate::{Error, Result};

/// What an eviction did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evicted {
    /// How many layers were deleted.
    pub evicted_layers: usize,
    /// How many frames were evicted from layers that remain.
    #[serde(default)]
    pub evicted_frames: usize,
    /// The space that they all took.
    pub freed_bytes: u64,
    /// The space that the remaining layers take.
    pub cached_bytes: u64,
    /// The layers that stayed because their stores did not show a sound copy.
    pub unconfirmed: Vec<Unconfirmed>,
}

/// A layer that a store has according to the catalog, but not according to the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unconfirmed {
    /// The layer.
    pub id: LayerId,
    /// What the store said.
    pub reason: String,
}

/// How an eviction knows that a store has what it deletes.
pub enum Evidence<'a> {
    /// It trusts the catalog, and deletes nothing.
    DryRun,
    /// It asks the store.
    Store(&'a mut dyn StoreCheck),
}

/// The questions that an eviction has for the stores.
pub trait StoreCheck {
    /// Fails unless a store has a sound copy of the layer now.
    fn confirm_layer(&mut self, id: LayerId) -> Result<()>;

    /// Fails unless a store has a sound copy of these frames now, and a hold keeps it there. The hold must not be
    /// released while this check exists.
    fn confirm_frames(&mut self, frames: &FramesToEvict<'_>) -> Result<()>;
}

/// Some frames of one layer.
#[derive(Debug)]
pub struct FramesToEvict<'a> {
    /// The layer.
    pub id: LayerId,
    /// The blocks that it holds.
    pub extents: &'a Extents,
    /// How it is cut into frames.
    pub layout: &'a Frames,
    /// The numbers of the frames, in order.
    pub numbers: &'a [usize],
}

pub(super) struct Round<'a, 'e> {
    pub catalog: &'a Catalog,
    pub evidence: Evidence<'e>,
    pub report: Evicted,
    /// The layers that this round has no more to do with, since they are gone or must keep their frames.
    pub done_with: HashSet<LayerId>,
    /// The space that has been freed of each layer.
    freed: BTreeMap<LayerId, u64>,
}

impl<'a, 'e> Round<'a, 'e> {
    pub fn new(catalog: &'a Catalog, evidence: Evidence<'e>, cached_bytes: u64) -> Self {
        Self {
            catalog,
            evidence,
            report: Evicted {
                cached_bytes,
                ..Evicted::default()
            },
            done_with: HashSet::new(),
            freed: BTreeMap::new(),
        }
    }

    pub fn is_dry_run(&self) -> bool {
        matches!(self.evidence, Evidence::DryRun)
    }

    /// How much must go before the layers take at most `max_bytes`.
    pub fn excess_over(&self, max_bytes: u64) -> u64 {
        self.report.cached_bytes.saturating_sub(max_bytes)
    }

    pub fn count_freed(&mut self, id: LayerId, bytes: u64) {
        *self.freed.entry(id).or_default() += bytes;
        self.report.freed_bytes += bytes;
        self.report.cached_bytes = self.report.cached_bytes.saturating_sub(bytes);
    }

    /// Records one event for each disk that has lost data to this round, and one for what no disk had.
    pub fn record_events(&self) -> Result<()> {
        let mut freed_by_disk: BTreeMap<Option<Name>, u64> = BTreeMap::new();
        for (&id, &bytes) in &self.freed {
            let disks = self.catalog.disks_with(id)?;
            if disks.is_empty() {
                *freed_by_disk.entry(None).or_default() += bytes;
            }
            for disk in disks {
                *freed_by_disk.entry(Some(disk)).or_default() += bytes;
            }
        }
        for (disk, bytes) in freed_by_disk {
            let event = EventCode::Evicted.of_host(format!("{bytes} bytes have left the cache"));
            events::record(self.catalog.root(), Event { disk, ..event });
        }
        Ok(())
    }

    pub fn keep_unconfirmed(&mut self, id: LayerId, error: Error) {
        self.done_with.insert(id);
        self.report.unconfirmed.push(Unconfirmed {
            id,
            reason: error.message,
        });
    }
}
