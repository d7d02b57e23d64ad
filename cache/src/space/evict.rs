//! Keeps the cache within its budget, by deleting layers of which a store has a copy.

use std::fs::{self, File};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::host::config::Budget;
use crate::host::counters::Counter;
use crate::host::root::Root;
use crate::model::id::LayerId;
use crate::space::safety::{Need, Safety};
use crate::space::trash::{self, LockedLayer};
use crate::{Result, layer};

/// The space that eviction tries to keep free. Guests' writes need room too, and get no warning
/// before it runs out.
const SPARE_BYTES: u64 = 2 << 30;
/// On a small filesystem, the spare space is only one part in this many.
const SPARE_DIVISOR: u64 = 20;

/// A layer that has a folder on this host.
#[derive(Clone, Copy, Debug)]
pub struct Cached {
    /// The layer.
    pub id: LayerId,
    /// The space that its data takes.
    pub bytes: u64,
    /// When it arrived, or when a disk that has it was last created or served.
    pub last_used: SystemTime,
}

/// What an eviction did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evicted {
    /// How many layers were deleted.
    pub evicted_layers: usize,
    /// The space that they took.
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

/// How an eviction knows that a store has a layer.
pub enum Evidence<'a> {
    /// It trusts the catalog, and deletes nothing.
    DryRun,
    /// It calls this function, which fails unless a store has a sound copy of the layer now.
    Store(&'a mut dyn FnMut(LayerId) -> Result<()>),
}

/// The space of the root's filesystem, in bytes.
struct Filesystem {
    total: u64,
    used: u64,
    available: u64,
}

impl Filesystem {
    fn of(root: &Root) -> Result<Self> {
        let stat = rustix::fs::statvfs(root.path())?;
        Ok(Self {
            total: stat.f_blocks * stat.f_frsize,
            used: (stat.f_blocks - stat.f_bfree) * stat.f_frsize,
            available: stat.f_bavail * stat.f_frsize,
        })
    }

    /// The space that should stay free.
    fn spare(&self) -> u64 {
        SPARE_BYTES.min(self.total / SPARE_DIVISOR)
    }

    fn budget_bytes(&self, budget: Budget) -> u64 {
        match budget {
            Budget::Bytes(bytes) => bytes,
            Budget::Percent(percent) => self.total / 100 * u64::from(percent),
        }
    }
}

/// Every layer on this host, with the least recently used first.
pub fn cached(root: &Root) -> Result<Vec<Cached>> {
    let mut layers = Vec::new();
    for id in layer::all(root)? {
        // A layer that has been deleted since it was listed is left out.
        if let Some(last_used) = last_used(root, id) {
            let bytes = layer::allocated_bytes(root, id);
            layers.push(Cached {
                id,
                bytes,
                last_used,
            });
        }
    }
    layers.sort_by_key(|layer| layer.last_used);
    Ok(layers)
}

fn last_used(root: &Root, id: LayerId) -> Option<SystemTime> {
    let folder = fs::metadata(root.layer(id)).ok()?;
    folder.modified().ok()
}

fn total_bytes(layers: &[Cached]) -> u64 {
    layers.iter().map(|layer| layer.bytes).sum()
}

/// The budget in bytes.
pub fn budget_bytes(root: &Root, budget: Budget) -> Result<u64> {
    Ok(Filesystem::of(root)?.budget_bytes(budget))
}

/// Evicts until `incoming_bytes` more would fit both the budget and the filesystem. Returns whether
/// they then fit.
pub fn make_room(
    catalog: &Catalog,
    budget: Budget,
    incoming_bytes: u64,
    evidence: Evidence<'_>,
) -> Result<bool> {
    let filesystem = Filesystem::of(catalog.root())?;
    let budget_bytes = filesystem.budget_bytes(budget);

    // The layers take no more space than all files together, so this usually saves a look at each.
    let fits_budget = filesystem.used.saturating_add(incoming_bytes) <= budget_bytes;
    let fits_filesystem = incoming_bytes.saturating_add(filesystem.spare()) <= filesystem.available;
    if fits_budget && fits_filesystem {
        return Ok(true);
    }

    // The layers may take the space that they have now, and whatever is free but not spare.
    let layers = cached(catalog.root())?;
    let usable_bytes =
        (total_bytes(&layers) + filesystem.available).saturating_sub(filesystem.spare());
    let limit_bytes = usable_bytes.min(budget_bytes);

    let max_bytes = limit_bytes.saturating_sub(incoming_bytes);
    let evicted = evict(catalog, &layers, max_bytes, evidence)?;
    Ok(evicted.cached_bytes.saturating_add(incoming_bytes) <= limit_bytes)
}

/// Evicts `layers` in order, until they take at most `max_bytes`.
///
/// It deletes only garbage and copies, and no layer that a process has open.
pub fn evict(
    catalog: &Catalog,
    layers: &[Cached],
    max_bytes: u64,
    mut evidence: Evidence<'_>,
) -> Result<Evicted> {
    let mut report = Evicted {
        cached_bytes: total_bytes(layers),
        ..Evicted::default()
    };
    if report.cached_bytes > max_bytes {
        // Nothing may be deleted while the catalog disagrees with the layers.
        catalog.check_overlays()?;
    }

    for layer in layers {
        if report.cached_bytes <= max_bytes {
            break;
        }
        match evict_one(catalog, layer, &mut evidence)? {
            Outcome::Evicted => {
                report.evicted_layers += 1;
                report.freed_bytes += layer.bytes;
                report.cached_bytes -= layer.bytes;
            }
            Outcome::Unconfirmed(unconfirmed) => report.unconfirmed.push(unconfirmed),
            Outcome::Kept => {}
        }
    }

    if matches!(evidence, Evidence::Store(_)) {
        trash::empty(catalog.root())?;
    }
    Ok(report)
}

/// What became of one layer.
enum Outcome {
    /// It has been moved to the trash. In a dry run, it would have been.
    Evicted,
    /// It stays, because no store showed a sound copy.
    Unconfirmed(Unconfirmed),
    /// It stays, because it is needed or open.
    Kept,
}

fn evict_one(catalog: &Catalog, layer: &Cached, evidence: &mut Evidence<'_>) -> Result<Outcome> {
    let id = layer.id;
    let need = Safety::of(catalog, id)?.need;
    if !matches!(need, Need::Copy | Need::Garbage) {
        return Ok(Outcome::Kept);
    }
    // The lock is released at once. Asking the store is slow, and a new disk would wait for the
    // lock.
    let is_unused = trash::lock_if(catalog, id, need)?.is_some();
    if !is_unused {
        return Ok(Outcome::Kept);
    }

    let Evidence::Store(confirm) = evidence else {
        return Ok(Outcome::Evicted);
    };
    if need == Need::Copy
        && let Err(error) = confirm(id)
    {
        let reason = error.message;
        return Ok(Outcome::Unconfirmed(Unconfirmed { id, reason }));
    }

    let Some(lock) = lock_again(catalog, id, need)? else {
        return Ok(Outcome::Kept);
    };
    trash::throw_away(catalog, vec![LockedLayer { id, lock }])?;
    Counter::EvictedBytes.add(catalog.root(), layer.bytes);
    Ok(Outcome::Evicted)
}

/// Locks a layer that still has this [`Need`], or that has become garbage since.
fn lock_again(catalog: &Catalog, id: LayerId, need: Need) -> Result<Option<File>> {
    if let Some(lock) = trash::lock_if(catalog, id, need)? {
        return Ok(Some(lock));
    }
    trash::lock_if(catalog, id, Need::Garbage)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layer::Layer;

    #[test]
    fn the_largest_size_fits_no_budget() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::open(folder.path()).unwrap();
        let catalog = Catalog::open(&root).unwrap();
        // An open layer stays, so its size is added to the incoming one.
        let layer = Layer::create(&root).unwrap();
        fs::write(layer.data_path(), [1; 4096]).unwrap();

        for budget in [Budget::Bytes(u64::MAX), Budget::Percent(100)] {
            assert!(!make_room(&catalog, budget, u64::MAX, Evidence::DryRun).unwrap());
        }
    }
}
