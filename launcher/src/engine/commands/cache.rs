//! `cache`: shows the layers on this host, evicts them, and pins them.

use snapblk_cache::catalog::{Entry, timestamp};
use snapblk_cache::host::config::Budget;
use snapblk_cache::host::counters::Totals;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::evict::{self, Evicted, Evidence};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs;

use crate::engine::host::Host;
use crate::engine::location::LayerState;
use crate::engine::{layers, lookup, snapshotter, transfer};

#[derive(Debug)]
pub struct Summary {
    pub max_bytes: u64,
    pub cached_bytes: u64,
    /// The space of the layers that are garbage, or of which a store has a copy that eviction may rely on.
    pub evictable_bytes: u64,
    /// The share of hits among hits and misses, if there were any.
    pub hit_rate: Option<f64>,
    pub totals: Totals,
    /// In the order in which they would be evicted.
    pub layers: Vec<CachedLayer>,
}

#[derive(Debug)]
pub struct CachedLayer {
    pub id: LayerId,
    pub state: LayerState,
    pub allocated_bytes: u64,
    pub missing_bytes: u64,
    pub last_used: String,
    pub evictable: bool,
}

#[derive(Debug)]
pub struct Pruned {
    pub evicted: Evicted,
    pub dry_run: bool,
}

#[derive(Debug)]
pub struct Pinned {
    pub entry: Entry,
    pub pinned: bool,
}

pub fn list(host: &Host) -> Result<Summary> {
    let mut layers = Vec::new();
    let mut cached_bytes = 0;
    let mut evictable_bytes = 0;
    for cached in evict::cached(host.root())? {
        let layer = describe(host, &cached)?;
        cached_bytes += layer.allocated_bytes;
        if layer.evictable {
            evictable_bytes += layer.allocated_bytes;
        }
        layers.push(layer);
    }

    let totals = Totals::read(host.root());
    Ok(Summary {
        max_bytes: evict::budget_bytes(host.root(), host.config.cache.max_bytes)?,
        cached_bytes,
        evictable_bytes,
        hit_rate: totals.hit_rate(),
        totals,
        layers,
    })
}

fn describe(host: &Host, cached: &evict::Cached) -> Result<CachedLayer> {
    let state = LayerState::of(host, cached.id);
    let residency = Residency::of(&host.catalog, cached.id, None)?;
    Ok(CachedLayer {
        id: cached.id,
        state,
        allocated_bytes: cached.bytes,
        missing_bytes: residency.missing_bytes,
        last_used: timestamp(cached.last_used),
        evictable: evict::is_evictable(&host.catalog, cached.id)?,
    })
}

/// Evicts until the cache fits in `budget`, or else in the configured one.
pub fn prune(host: &Host, budget: Option<Budget>, dry_run: bool) -> Result<Pruned> {
    let budget = budget.unwrap_or(host.config.cache.max_bytes);
    let max_bytes = evict::budget_bytes(host.root(), budget)?;

    let evicted = if dry_run {
        evict::prune(&host.catalog, max_bytes, Evidence::DryRun)?
    } else {
        // A layer is evicted only once its store has shown a sound copy, which takes the network.
        snapshotter::run(host, jobs::Prune { max_bytes })?
    };
    host.catalog.refill_reserve();
    Ok(Pruned { evicted, dry_run })
}

/// Fetches all of a record, and keeps it from eviction.
pub fn pin(host: &Host, reference: &Reference) -> Result<Pinned> {
    try_pin(host, reference).context(|| format!("cannot pin \"{reference}\""))
}

fn try_pin(host: &Host, reference: &Reference) -> Result<Pinned> {
    // A disk can be pinned too, and `find_or_pull` alone would refuse it.
    let entry = match host.find(reference)? {
        Some(entry) => entry,
        None => transfer::find_or_pull(host, reference)?,
    };
    let _layers = layers::lock(host, &entry.record)?;
    transfer::fetch_missing(host, &entry.record.all_layers())?;

    host.catalog
        .edit(|edit| edit.set_pinned(entry.record.id, true))?;
    Ok(Pinned {
        entry,
        pinned: true,
    })
}

pub fn unpin(host: &Host, reference: &Reference) -> Result<Pinned> {
    let entry = lookup::get_local(host, reference)?;
    host.catalog
        .edit_to_free(|edit| edit.set_pinned(entry.record.id, false))?;
    Ok(Pinned {
        entry,
        pinned: false,
    })
}
