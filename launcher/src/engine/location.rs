//! Finds out where a record's data is: on this host, in a store, or both.

use std::collections::HashMap;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Kind, Record};
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::persistence::{Persistence, PushState};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::space::safety::{Safety, Stored};

use super::host::Host;

/// A store can have more layers than fit in memory.
const MAX_REMEMBERED_LAYERS: usize = 100_000;

/// Where a record's data is.
#[derive(Debug)]
pub struct Location {
    /// The safest kind of store that has all of it.
    pub stored: Stored,
    /// How much of it is on this host.
    pub residency: Residency,
    pub pinned: bool,
    pub persistence: Option<Persistence>,
}

impl Location {
    /// Whether a store that outlasts the root has all of the data.
    pub fn is_pushed(&self) -> bool {
        self.stored == Stored::Outside
    }
}

/// Locates records. They share layers, so it remembers what it has found out about each layer.
pub struct Locator<'a> {
    host: &'a Host,
    residency: HashMap<LayerId, Residency>,
    stored: HashMap<LayerId, Stored>,
}

impl<'a> Locator<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self {
            host,
            residency: HashMap::new(),
            stored: HashMap::new(),
        }
    }

    /// Locates a record that is in this host's catalog.
    pub fn locate(&mut self, record: &Record) -> Result<Location> {
        let persistence = self.host.catalog.persistence(record.id)?;
        let stored = match pushed_as(record, persistence.as_ref()) {
            Some(snapshot) => self.snapshot_stored(snapshot)?,
            None => Stored::Nowhere,
        };
        Ok(Location {
            stored,
            residency: self.record_residency(record, &[])?,
            pinned: self.host.catalog.is_pinned(record.id)?,
            persistence,
        })
    }

    /// Locates a generation that the store has just listed. `data_bytes` has the length of each
    /// layer's data, since the catalog may not know those layers.
    pub fn locate_generation(&mut self, record: &Record, data_bytes: &[u64]) -> Result<Location> {
        Ok(Location {
            stored: Stored::at(&self.host.catalog, &self.host.store),
            residency: self.record_residency(record, data_bytes)?,
            pinned: self.host.catalog.is_pinned(record.id)?,
            persistence: None,
        })
    }

    fn record_residency(&mut self, record: &Record, data_bytes: &[u64]) -> Result<Residency> {
        Residency::of_record_with(&self.host.catalog, record, |index, id| {
            self.layer_residency(id, data_bytes.get(index).copied())
        })
    }

    fn layer_residency(&mut self, id: LayerId, data_bytes: Option<u64>) -> Result<Residency> {
        if let Some(&residency) = self.residency.get(&id) {
            return Ok(residency);
        }
        let residency = Residency::of(&self.host.catalog, id, data_bytes)?;
        if self.residency.len() == MAX_REMEMBERED_LAYERS {
            self.residency.clear();
        }
        self.residency.insert(id, residency);
        Ok(residency)
    }

    /// A snapshot is only as safe as its safest generation, and as its least safe layer.
    fn snapshot_stored(&mut self, snapshot: RecordId) -> Result<Stored> {
        let catalog = &self.host.catalog;
        let safest_generation = catalog
            .generations(snapshot)?
            .iter()
            .map(|generation| Stored::at(catalog, &generation.store))
            .max();
        let Some(mut stored) = safest_generation else {
            return Ok(Stored::Nowhere);
        };

        if let Some(record) = catalog.record(snapshot)? {
            for id in record.all_layers() {
                stored = stored.min(self.layer_stored(id)?);
            }
        }
        Ok(stored)
    }

    fn layer_stored(&mut self, id: LayerId) -> Result<Stored> {
        if let Some(&stored) = self.stored.get(&id) {
            return Ok(stored);
        }
        let stored = Safety::of(&self.host.catalog, id)?.stored;
        self.stored.insert(id, stored);
        Ok(stored)
    }
}

/// The snapshot that a store must have, for a record's contents to be safe there.
fn pushed_as(record: &Record, persistence: Option<&Persistence>) -> Option<RecordId> {
    let Some(persistence) = persistence else {
        return Some(record.id);
    };
    match persistence.state {
        PushState::Clean => persistence.snapshot,
        PushState::Diverged => record.parent,
        PushState::Owed => None,
    }
}

/// What this host has of one layer.
#[derive(Clone, Copy, Debug)]
pub enum LayerState {
    /// All of it, and it never changes.
    Sealed,
    /// It is a disk's overlay.
    Overlay,
    /// None of it.
    NotCached,
    /// Part of it.
    Filling,
}

impl LayerState {
    pub fn of(host: &Host, id: LayerId) -> Self {
        match layer::state(host.root(), id) {
            State::Sealed => Self::Sealed,
            State::Open => Self::Overlay,
            State::Incomplete if layer::allocated_bytes(host.root(), id) == 0 => Self::NotCached,
            State::Incomplete => Self::Filling,
        }
    }
}

/// Finds a layer, other than an overlay, that is neither on this host nor sound in any store.
pub fn find_lost_layer(host: &Host, record: &Record) -> Result<Option<LayerId>> {
    let overlay = match record.kind {
        Kind::Disk => record.layers.last().copied(),
        Kind::Snapshot => None,
    };
    for id in record.all_layers() {
        // Nearly every layer is here, and that is quicker to see than its safety.
        if Some(id) == overlay || layer::state(host.root(), id) != State::Incomplete {
            continue;
        }
        if Safety::of(&host.catalog, id)?.is_lost {
            return Ok(Some(id));
        }
    }
    Ok(None)
}

/// The space on this host that only this record uses.
pub fn exclusive_bytes(host: &Host, record: &Record) -> Result<u64> {
    let layers = host.catalog.exclusive_layers(record.id)?;
    Ok(allocated_bytes(host, &layers))
}

/// The space that some layers take on this host.
pub fn allocated_bytes<'a>(host: &Host, layers: impl IntoIterator<Item = &'a LayerId>) -> u64 {
    layers
        .into_iter()
        .map(|&id| layer::allocated_bytes(host.root(), id))
        .sum()
}
