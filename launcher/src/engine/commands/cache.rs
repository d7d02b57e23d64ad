//! `cache`: what the cache holds, how well it does, and making it hold less or more.

use snapblk_cache::catalog::{Entry, timestamp};
use snapblk_cache::host::config::Budget;
use snapblk_cache::host::counters::Totals;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::evict::{self, Evicted, Evidence};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::space::safety::{Need, Safety};
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs;

use super::inspect;
use crate::engine::host::Host;
use crate::engine::{restore, snapshotter, transfer};

#[derive(Debug)]
pub struct Summary {
    pub max_bytes: u64,
    pub cached_bytes: u64,
    /// The space of the layers that are only copies of a store's.
    pub evictable_bytes: u64,
    /// Hits among hits and misses, if there were any.
    pub hit_rate: Option<f64>,
    pub totals: Totals,
    /// The next to be evicted first.
    pub layers: Vec<CachedLayer>,
}

#[derive(Debug)]
pub struct CachedLayer {
    pub id: LayerId,
    pub state: &'static str,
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
    let describe = |cached: evict::Cached| {
        Ok(CachedLayer {
            id: cached.id,
            state: inspect::state_name(host, cached.id),
            allocated_bytes: cached.bytes,
            missing_bytes: Residency::of(&host.catalog, cached.id, None)?.missing_bytes,
            last_used: timestamp(cached.last_used),
            evictable: matches!(
                Safety::of(&host.catalog, cached.id)?.need,
                Need::Copy | Need::Garbage
            ),
        })
    };
    let layers: Vec<_> = evict::cached(host.root())?
        .into_iter()
        .map(describe)
        .collect::<Result<_>>()?;
    let totals = Totals::read(host.root());
    Ok(Summary {
        max_bytes: evict::budget_bytes(host.root(), host.config.cache.max_bytes)?,
        cached_bytes: layers.iter().map(|layer| layer.allocated_bytes).sum(),
        evictable_bytes: layers
            .iter()
            .filter(|layer| layer.evictable)
            .map(|layer| layer.allocated_bytes)
            .sum(),
        hit_rate: totals.hit_rate(),
        totals,
        layers,
    })
}

pub fn prune(host: &Host, budget: Option<Budget>, dry_run: bool) -> Result<Pruned> {
    let max_bytes =
        evict::budget_bytes(host.root(), budget.unwrap_or(host.config.cache.max_bytes))?;
    let evicted = match dry_run {
        true => evict::evict(
            &host.catalog,
            &evict::cached(host.root())?,
            max_bytes,
            Evidence::DryRun,
        )?,
        false => snapshotter::run(host, jobs::Prune { max_bytes })?,
    };
    host.catalog.restock();
    Ok(Pruned { evicted, dry_run })
}

pub fn pin(host: &Host, reference: &Reference) -> Result<Pinned> {
    let pin = || {
        let entry = host
            .find(reference)?
            .map_or_else(|| transfer::find_or_pull(host, reference), Ok)?;
        let _layers = restore::lock(host, &entry.record)?;
        transfer::mend(host, &entry.record.all_layers())?;
        host.catalog
            .edit(|edit| edit.set_pinned(entry.record.id, true))
            .map(|()| Pinned {
                entry,
                pinned: true,
            })
    };
    pin().context(|| format!("cannot pin \"{reference}\""))
}

pub fn unpin(host: &Host, reference: &Reference) -> Result<Pinned> {
    let entry = restore::get_here(host, reference)?;
    host.catalog
        .edit_to_free(|edit| edit.set_pinned(entry.record.id, false))?;
    Ok(Pinned {
        entry,
        pinned: false,
    })
}
