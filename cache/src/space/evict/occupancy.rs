//! Measures the space that the layers take, and the space that they may take.

use std::time::SystemTime;

use crate::host::config::Budget;
use crate::host::root::Root;
use crate::model::id::LayerId;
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

/// How full the cache is.
#[derive(Clone, Copy, Debug)]
pub struct Occupancy {
    /// The space that the layers take.
    pub cached_bytes: u64,
    /// The budget, or less if the filesystem is short of space.
    pub limit_bytes: u64,
}

impl Occupancy {
    /// Measures a root that has these layers.
    pub fn of(root: &Root, budget: Budget, layers: &[Cached]) -> Result<Self> {
        let filesystem = Filesystem::of(root)?;
        let cached_bytes = total_bytes(layers);
        // The layers may take the space that they have now, and whatever is free but not spare.
        let usable_bytes = (cached_bytes + filesystem.available).saturating_sub(filesystem.spare());
        Ok(Self {
            cached_bytes,
            limit_bytes: usable_bytes.min(filesystem.budget_bytes(budget)),
        })
    }
}

/// Whether `incoming_bytes` more would fit even if every file on the filesystem were a layer. This usually saves a
/// look at each layer.
pub(super) fn surely_fits(root: &Root, budget: Budget, incoming_bytes: u64) -> Result<bool> {
    let filesystem = Filesystem::of(root)?;
    let fits_budget =
        filesystem.used.saturating_add(incoming_bytes) <= filesystem.budget_bytes(budget);
    let fits_filesystem = incoming_bytes.saturating_add(filesystem.spare()) <= filesystem.available;
    Ok(fits_budget && fits_filesystem)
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
        if let Some(last_used) = layer::last_used(root, id) {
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

pub(super) fn total_bytes(layers: &[Cached]) -> u64 {
    layers.iter().map(|layer| layer.bytes).sum()
}

/// The budget in bytes.
pub fn budget_bytes(root: &Root, budget: Budget) -> Result<u64> {
    Ok(Filesystem::of(root)?.budget_bytes(budget))
}
