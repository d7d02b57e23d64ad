//! Keeping the cache within its budget, by deleting the layers that are only copies of a store's.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::host::config::Budget;
use crate::host::counters::Counter;
use crate::host::root::Root;
use crate::model::id::LayerId;
use crate::space::safety::{Need, Safety};
use crate::space::trash;
use crate::{Result, layer};

/// What eviction tries to keep free, or on a small filesystem, a twentieth of it.
const SPARE_BYTES: u64 = 2 << 30;

/// A layer that has a folder on this host.
#[derive(Clone, Copy, Debug)]
pub struct Cached {
    /// The layer.
    pub id: LayerId,
    /// The space that its data takes.
    pub bytes: u64,
    /// When it arrived, or was last under a new or served disk.
    pub last_used: SystemTime,
}

/// What an eviction did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evicted {
    /// How many layers went.
    pub evicted_layers: usize,
    /// The space that they took.
    pub freed_bytes: u64,
    /// The space that the others take.
    pub cached_bytes: u64,
    /// The layers that stayed because their stores did not show a sound copy.
    pub unconfirmed: Vec<Unconfirmed>,
}

/// A layer that was taken for a copy of a store's, until the store was asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unconfirmed {
    /// The layer.
    pub id: LayerId,
    /// What the store said.
    pub reason: String,
}

/// What an eviction goes by.
pub enum Evidence<'a> {
    /// The catalog's word, which is enough for a dry run. Nothing is deleted.
    DryRun,
    /// A function that fails unless a store has a sound copy of the layer now.
    Store(&'a mut dyn FnMut(LayerId) -> Result<()>),
}

/// Every layer on this host, the least recently used first.
pub fn cached(root: &Root) -> Result<Vec<Cached>> {
    let describe = |id| {
        let last_used = std::fs::metadata(root.layer(id))
            .and_then(|folder| folder.modified())
            .ok()?;
        Some(Cached {
            id,
            bytes: layer::allocated_bytes(root, id),
            last_used,
        })
    };
    let mut layers: Vec<Cached> = layer::all(root)?.into_iter().filter_map(describe).collect();
    layers.sort_by_key(|layer| layer.last_used);
    Ok(layers)
}

/// The budget in bytes.
pub fn budget_bytes(root: &Root, budget: Budget) -> Result<u64> {
    let space = rustix::fs::statvfs(root.path())?;
    Ok(match budget {
        Budget::Bytes(bytes) => bytes,
        Budget::Percent(percent) => space.f_blocks * space.f_frsize / 100 * u64::from(percent),
    })
}

/// Evicts until `incoming_bytes` more would fit both the budget and the filesystem. Says whether they do.
pub fn make_room(
    catalog: &Catalog,
    budget: Budget,
    incoming_bytes: u64,
    evidence: Evidence<'_>,
) -> Result<bool> {
    let (budget_bytes, space) = (
        budget_bytes(catalog.root(), budget)?,
        rustix::fs::statvfs(catalog.root().path())?,
    );
    let (used_bytes, free_bytes) = (
        (space.f_blocks - space.f_bfree) * space.f_frsize,
        space.f_bavail * space.f_frsize,
    );
    // Guests' writes need room too, and get no warning before it runs out.
    let free_bytes =
        i128::from(free_bytes) - i128::from(SPARE_BYTES.min(space.f_blocks * space.f_frsize / 20));
    // The layers take no more than all files do, so this spares a look at each.
    if used_bytes + incoming_bytes <= budget_bytes && i128::from(incoming_bytes) <= free_bytes {
        return Ok(true);
    }
    let layers = cached(catalog.root())?;
    let room_bytes = i128::from(layers.iter().map(|layer| layer.bytes).sum::<u64>()) + free_bytes;
    let room_bytes = budget_bytes.min(room_bytes.try_into().unwrap_or(0));
    let evicted = evict(
        catalog,
        &layers,
        room_bytes.saturating_sub(incoming_bytes),
        evidence,
    )?;
    Ok(evicted.cached_bytes + incoming_bytes <= room_bytes)
}

/// Evicts `layers` in order until at most `max_bytes` are left. Only garbage and copies go, and none that is open.
pub fn evict(
    catalog: &Catalog,
    layers: &[Cached],
    max_bytes: u64,
    mut evidence: Evidence<'_>,
) -> Result<Evicted> {
    let root = catalog.root();
    let mut evicted = Evicted {
        cached_bytes: layers.iter().map(|layer| layer.bytes).sum(),
        ..Evicted::default()
    };
    if evicted.cached_bytes > max_bytes {
        catalog.check_overlays()?;
    }
    for layer in layers {
        if evicted.cached_bytes <= max_bytes {
            break;
        }
        let need = Safety::of(catalog, layer.id)?.need;
        if !matches!(need, Need::Copy | Need::Garbage)
            || trash::lock_if(catalog, layer.id, need)?.is_none()
        {
            continue;
        }
        if let Evidence::Store(confirm) = &mut evidence {
            // This takes long, so it runs without the lock, for which a new disk would wait.
            if need == Need::Copy
                && let Err(error) = confirm(layer.id)
            {
                evicted.unconfirmed.push(Unconfirmed {
                    id: layer.id,
                    reason: error.message,
                });
                continue;
            }
            if !delete(catalog, layer.id, need)? {
                continue;
            }
            Counter::EvictedBytes.add(root, layer.bytes);
        }
        evicted.evicted_layers += 1;
        evicted.freed_bytes += layer.bytes;
        evicted.cached_bytes -= layer.bytes;
    }
    if matches!(evidence, Evidence::Store(_)) {
        trash::empty_trash(root)?;
    }
    Ok(evicted)
}

/// Deletes a layer whose [`Need`] is still this, or that has become garbage, and says whether it did.
fn delete(catalog: &Catalog, id: LayerId, need: Need) -> Result<bool> {
    for need in [need, Need::Garbage] {
        if let Some(lock) = trash::lock_if(catalog, id, need)? {
            trash::throw_away(catalog, vec![(id, lock)])?;
            return Ok(true);
        }
    }
    Ok(false)
}
