//! The results of `rm` and `gc`.

use serde::Serialize;
use snapblk_cache::model::id::{HoldId, LayerId};
use snapblk_cache::model::name::Name;
use snapblk_snapshotter::jobs;

use super::record::Record;
use crate::engine::commands::{gc, remove};

/// The result of `rm`.
#[derive(Serialize)]
pub struct Removed {
    removed: Vec<Record>,
    freed_bytes: u64,
    lost_bytes: u64,
    dry_run: bool,
}

impl From<&remove::Removed> for Removed {
    fn from(removed: &remove::Removed) -> Self {
        Self {
            removed: removed.removed.iter().map(Record::from).collect(),
            freed_bytes: removed.freed_bytes,
            lost_bytes: removed.lost_bytes,
            dry_run: removed.dry_run,
        }
    }
}

/// What follows `removed` in the result of `rm --remote`.
#[derive(Serialize)]
pub struct RemovedRemote {
    freed_bytes: u64,
    lost_bytes: u64,
    dry_run: bool,
}

impl RemovedRemote {
    pub fn new(removed: &jobs::Removed, dry_run: bool) -> Self {
        Self {
            freed_bytes: removed.freed_bytes,
            lost_bytes: 0,
            dry_run,
        }
    }
}

/// The result of `gc`.
#[derive(Serialize)]
pub struct Collected {
    expired: Vec<Record>,
    deleted_layers: usize,
    freed_bytes: u64,
    unknown_layers: Vec<LayerId>,
    dry_run: bool,
}

impl From<&gc::Collected> for Collected {
    fn from(collected: &gc::Collected) -> Self {
        Self {
            expired: collected.expired.iter().map(Record::from).collect(),
            deleted_layers: collected.deleted_layers,
            freed_bytes: collected.freed_bytes,
            unknown_layers: collected.unknown_layers.clone(),
            dry_run: collected.dry_run,
        }
    }
}

/// What follows `expired` in the result of `gc --remote`.
#[derive(Serialize)]
pub struct CollectedRemote {
    store: String,
    deleted_layers: usize,
    freed_bytes: u64,
    waiting_layers: usize,
    waiting_bytes: u64,
    aborted_uploads: usize,
    pruned_tombstones: usize,
    holds: Vec<Hold>,
    turned_back: Vec<TurnedBack>,
    foreign: Vec<String>,
    dry_run: bool,
}

impl CollectedRemote {
    pub fn new(collected: &jobs::Collected) -> Self {
        Self {
            store: collected.store.clone(),
            deleted_layers: collected.deleted_layers,
            freed_bytes: collected.freed_bytes,
            waiting_layers: collected.waiting_layers,
            waiting_bytes: collected.waiting_bytes,
            aborted_uploads: collected.aborted_uploads,
            pruned_tombstones: collected.pruned_tombstones,
            holds: collected.holds.iter().map(Hold::from).collect(),
            turned_back: collected.turned_back.iter().map(TurnedBack::from).collect(),
            foreign: collected.foreign.clone(),
            dry_run: collected.dry_run,
        }
    }
}

#[derive(Serialize)]
struct Hold {
    id: HoldId,
    host: String,
    root: String,
    created: String,
    layers: Vec<LayerId>,
}

impl From<&jobs::HoldReport> for Hold {
    fn from(hold: &jobs::HoldReport) -> Self {
        Self {
            id: hold.id,
            host: hold.host.clone(),
            root: hold.root.clone(),
            created: hold.created.clone(),
            layers: hold.layers.clone(),
        }
    }
}

/// A name whose newest generation has expired before an older one.
#[derive(Serialize)]
struct TurnedBack {
    name: Name,
    from_generation: u64,
    to_generation: u64,
}

impl From<&jobs::TurnedBack> for TurnedBack {
    fn from(change: &jobs::TurnedBack) -> Self {
        Self {
            name: change.name.clone(),
            from_generation: change.from_generation,
            to_generation: change.to_generation,
        }
    }
}
