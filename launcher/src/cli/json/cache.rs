//! The results of the `cache` commands.

use serde::Serialize;
use snapblk_cache::host::counters;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::evict;

use super::record::Record;
use crate::engine::commands::cache;
use crate::engine::location::LayerState;

/// The result of `cache ls`.
#[derive(Serialize)]
pub struct CacheSummary {
    max_bytes: u64,
    cached_bytes: u64,
    evictable_bytes: u64,
    hit_rate: Option<f64>,
    #[serde(flatten)]
    totals: Totals,
    layers: Vec<CachedLayer>,
}

impl From<&cache::Summary> for CacheSummary {
    fn from(summary: &cache::Summary) -> Self {
        Self {
            max_bytes: summary.max_bytes,
            cached_bytes: summary.cached_bytes,
            evictable_bytes: summary.evictable_bytes,
            hit_rate: summary.hit_rate,
            totals: Totals::from(&summary.totals),
            layers: summary.layers.iter().map(CachedLayer::from).collect(),
        }
    }
}

/// The host's counters, which `stats` shows too.
#[derive(Serialize)]
pub struct Totals {
    hits: u64,
    misses: u64,
    hit_bytes: u64,
    miss_bytes: u64,
    evicted_bytes: u64,
    downloaded_bytes: u64,
    mirror_bytes: u64,
    uploaded_bytes: u64,
}

impl From<&counters::Totals> for Totals {
    fn from(totals: &counters::Totals) -> Self {
        Self {
            hits: totals.hits,
            misses: totals.misses,
            hit_bytes: totals.hit_bytes,
            miss_bytes: totals.miss_bytes,
            evicted_bytes: totals.evicted_bytes,
            downloaded_bytes: totals.downloaded_bytes,
            mirror_bytes: totals.mirror_bytes,
            uploaded_bytes: totals.uploaded_bytes,
        }
    }
}

#[derive(Serialize)]
struct CachedLayer {
    id: LayerId,
    state: &'static str,
    allocated_bytes: u64,
    missing_bytes: u64,
    last_used: String,
    evictable: bool,
}

impl From<&cache::CachedLayer> for CachedLayer {
    fn from(layer: &cache::CachedLayer) -> Self {
        Self {
            id: layer.id,
            state: layer_state_name(layer.state),
            allocated_bytes: layer.allocated_bytes,
            missing_bytes: layer.missing_bytes,
            last_used: layer.last_used.clone(),
            evictable: layer.evictable,
        }
    }
}

pub fn layer_state_name(state: LayerState) -> &'static str {
    match state {
        LayerState::Sealed => "sealed",
        LayerState::Overlay => "overlay",
        LayerState::NotCached => "not_cached",
        LayerState::Filling => "filling",
    }
}

/// The result of `cache prune`.
#[derive(Serialize)]
pub struct Pruned {
    evicted_layers: usize,
    evicted_frames: usize,
    freed_bytes: u64,
    cached_bytes: u64,
    unconfirmed: Vec<Unconfirmed>,
    dry_run: bool,
}

impl From<&cache::Pruned> for Pruned {
    fn from(pruned: &cache::Pruned) -> Self {
        Self {
            evicted_layers: pruned.evicted.evicted_layers,
            evicted_frames: pruned.evicted.evicted_frames,
            freed_bytes: pruned.evicted.freed_bytes,
            cached_bytes: pruned.evicted.cached_bytes,
            unconfirmed: pruned
                .evicted
                .unconfirmed
                .iter()
                .map(Unconfirmed::from)
                .collect(),
            dry_run: pruned.dry_run,
        }
    }
}

/// A layer that was kept because its store did not show a sound copy.
#[derive(Serialize)]
struct Unconfirmed {
    id: LayerId,
    reason: String,
}

impl From<&evict::Unconfirmed> for Unconfirmed {
    fn from(layer: &evict::Unconfirmed) -> Self {
        Self {
            id: layer.id,
            reason: layer.reason.clone(),
        }
    }
}

/// The result of `cache pin` and `cache unpin`.
#[derive(Serialize)]
pub struct Pinned {
    #[serde(flatten)]
    record: Record,
    pinned: bool,
}

impl From<&cache::Pinned> for Pinned {
    fn from(pinned: &cache::Pinned) -> Self {
        Self {
            record: Record::from(&pinned.entry),
            pinned: pinned.pinned,
        }
    }
}
