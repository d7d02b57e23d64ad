//! What a garbage collection reports.

use serde::{Deserialize, Serialize};
use snapblk_cache::model::name::Name;

use crate::repository::holds::HoldReport;

/// The result of collecting a store's garbage.
#[derive(Debug, Serialize, Deserialize)]
pub struct Collected {
    /// The store's URL.
    pub store: String,
    /// How many objects of layers were deleted.
    pub deleted_layers: usize,
    /// Their total length.
    pub freed_bytes: u64,
    /// How many objects are unused, and wait for the grace period to pass.
    pub waiting_layers: usize,
    /// Their total length.
    pub waiting_bytes: u64,
    /// How many abandoned uploads were deleted.
    pub aborted_uploads: usize,
    /// How many tombstones were deleted.
    pub pruned_tombstones: usize,
    /// The holds that it respected.
    pub holds: Vec<HoldReport>,
    /// The names whose newest generation has expired before an older one.
    pub turned_back: Vec<TurnedBack>,
    /// The keys in snapblk's folders that snapblk did not write, and has left alone.
    pub foreign: Vec<String>,
    /// Whether this only says what would happen, and nothing was changed.
    pub dry_run: bool,
}

/// A name for which `NAME@latest` now means an older generation than it did.
#[derive(Debug, Serialize, Deserialize)]
pub struct TurnedBack {
    /// The name.
    pub name: Name,
    /// The generation that has expired.
    pub from_generation: u64,
    /// The newest generation that is left.
    pub to_generation: u64,
}
