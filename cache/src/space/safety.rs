//! The one answer to "where is this layer safe?". Every report, every repair and every deletion starts from it.
//!
//! It is what this host knows. A store may have lost an object since, so eviction also asks the store itself.

use serde::Serialize;

use crate::catalog::{Catalog, Origin};
use crate::model::id::LayerId;
use crate::{Result, layer};

/// Where a layer is safe, and why this host has it.
#[derive(Clone, Debug)]
pub struct Safety {
    /// What this host's copy is for.
    pub need: Need,
    /// The best place that has another copy.
    pub stored: Stored,
    /// The objects to try for a copy. Those that are known to be damaged come last.
    pub origins: Vec<Origin>,
}

/// What this host's copy of a layer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A record needs it. It must stay on this host, or be held in the store until it has arrived.
    Required,
    /// Only pushed snapshots and clean persistent disks have it, so it may be evicted.
    Copy,
    /// Its removal was recorded, or its creation never finished. It may be deleted.
    Garbage,
    /// No record has it, and nothing says why. It may be all that is left of a lost record, so it stays.
    Unknown,
}

/// Where a copy is kept by a generation or a hold. The later, the safer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stored {
    /// In no store.
    Nowhere,
    /// In a store inside the root, which is lost with the root.
    InRoot,
    /// In a store that outlasts the root.
    Outside,
}

impl Stored {
    /// What it is worth to be in the store at this URL.
    pub fn at(catalog: &Catalog, url: &str) -> Self {
        if catalog.root().contains(url.as_ref()) {
            Self::InRoot
        } else {
            Self::Outside
        }
    }
}

impl Safety {
    /// That of one layer.
    pub fn of(catalog: &Catalog, id: LayerId) -> Result<Self> {
        Self::preferring(catalog, id, "")
    }

    /// Likewise, with its objects in `store` first.
    pub fn preferring(catalog: &Catalog, id: LayerId, store: &str) -> Result<Self> {
        catalog.consistently(|| {
            let damaged = catalog.damaged_origins(id)?;
            let is_damaged = |origin: &Origin| damaged.iter().any(|bad| bad.is_same_object(origin));
            let mut origins = catalog.origins(id, store)?;
            origins.sort_by_key(is_damaged);

            let mut stored = Stored::Nowhere;
            for origin in origins.iter().filter(|origin| !is_damaged(origin)) {
                if is_kept_in(catalog, id, &origin.store.url)? {
                    stored = stored.max(Stored::at(catalog, &origin.store.url));
                }
            }
            Ok(Self {
                need: need(catalog, id, stored)?,
                stored,
                origins,
            })
        })
    }
}

/// Whether anything that this host knows of keeps the store's `gc` from the layer.
fn is_kept_in(catalog: &Catalog, id: LayerId, url: &str) -> Result<bool> {
    Ok(catalog.has_generation_with(id, url)?
        || catalog
            .holds()?
            .iter()
            .any(|hold| hold.store.url == url && hold.protects(id)))
}

fn need(catalog: &Catalog, id: LayerId, stored: Stored) -> Result<Need> {
    if catalog.is_referenced(id)? {
        let is_copy = stored != Stored::Nowhere && !catalog.has_own_record_with(id)?;
        return Ok(if is_copy { Need::Copy } else { Need::Required });
    }
    // A plain copy of a VM's memory is never in a record, and can be made again.
    let is_memory_copy =
        catalog.is_referenced(id.memory_image_id())? || catalog.is_removed(id.memory_image_id())?;
    let is_garbage =
        is_memory_copy || catalog.is_removed(id)? || layer::is_unfinished(catalog.root(), id);
    Ok(if is_garbage {
        Need::Garbage
    } else {
        Need::Unknown
    })
}
