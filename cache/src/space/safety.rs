//! Says where a layer is safe. Every report, every repair and every deletion starts from this
//! answer.
//!
//! The answer is what this host knows. A store may have lost an object since, so eviction also asks
//! the store itself.

use std::time::SystemTime;

use serde::Serialize;

use crate::Result;
use crate::catalog::{Catalog, Origin};
use crate::layer::{self, State};
use crate::model::id::LayerId;

/// Where a layer is safe, and why this host has it.
#[derive(Clone, Debug)]
pub struct Safety {
    /// What this host's copy is for.
    pub need: Need,
    /// The best place that has another copy.
    pub stored: Stored,
    /// The objects to try for a copy. Those that are known to be damaged come last.
    pub origins: Vec<Origin>,
    /// Whether the layer is not all on this host, and none of its objects is believed to be sound.
    pub is_lost: bool,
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
    /// No record has it, and nothing says why. It may be all that is left of a lost record, so it
    /// stays.
    Unknown,
}

/// Where a generation or a hold keeps a copy of a layer. Each variant is safer than those before
/// it.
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
    /// How safe a copy is in the store at this URL.
    pub fn at(catalog: &Catalog, url: &str) -> Self {
        if catalog.root().contains(url.as_ref()) {
            Self::InRoot
        } else {
            Self::Outside
        }
    }
}

impl Safety {
    /// The safety of one layer.
    pub fn of(catalog: &Catalog, id: LayerId) -> Result<Self> {
        Self::preferring(catalog, id, "")
    }

    /// Like [`Self::of`], but the layer's objects in `store` are listed first.
    pub fn preferring(catalog: &Catalog, id: LayerId, store: &str) -> Result<Self> {
        catalog.consistently(|| {
            let damaged = catalog.damaged_origins(id)?;
            let is_damaged = |origin: &Origin| damaged.iter().any(|bad| bad.is_same_object(origin));
            let mut origins = catalog.origins(id, store)?;
            // The sort is stable, so it only moves the damaged objects to the end.
            origins.sort_by_key(is_damaged);

            let mut stored = Stored::Nowhere;
            for origin in &origins {
                let url = &origin.store.url;
                if !is_damaged(origin) && is_kept_in(catalog, id, url)? {
                    stored = stored.max(Stored::at(catalog, url));
                }
            }

            let need = need(catalog, id, stored)?;
            let is_lost = origins.iter().all(is_damaged)
                && layer::state(catalog.root(), id) == State::Incomplete;
            Ok(Self {
                need,
                stored,
                origins,
                is_lost,
            })
        })
    }
}

/// The objects of the layers that a record requires, that are not all on this host, and that no hold
/// keeps in the store. A disk has such layers if it started while its store was away, or if it came to
/// owe a push after some of it had been evicted.
pub fn unheld_origins(catalog: &Catalog) -> Result<Vec<Origin>> {
    let holds = catalog.holds()?;
    let mut unheld = Vec::new();
    for id in catalog.layers_with_origins()? {
        let is_held = holds.iter().any(|hold| hold.protects(id));
        if is_held || layer::state(catalog.root(), id) != State::Incomplete {
            continue;
        }
        let safety = Safety::of(catalog, id)?;
        if safety.need == Need::Required && !safety.is_lost {
            unheld.extend(safety.origins);
        }
    }
    Ok(unheld)
}

/// When a guest made the oldest write in these layers that no store is known to have.
pub fn oldest_unpushed_write(catalog: &Catalog, layers: &[LayerId]) -> Result<Option<SystemTime>> {
    let mut times = Vec::new();
    for &id in layers {
        if let Some(time) = layer::first_write(catalog.root(), id)
            && Safety::of(catalog, id)?.stored == Stored::Nowhere
        {
            times.push(time);
        }
    }
    Ok(times.into_iter().min())
}

/// Whether this host knows of a generation or a hold that keeps the store's `gc` from the layer.
fn is_kept_in(catalog: &Catalog, id: LayerId, url: &str) -> Result<bool> {
    if catalog.has_generation_with(id, url)? {
        return Ok(true);
    }
    let holds = catalog.holds()?;
    Ok(holds
        .iter()
        .any(|hold| hold.store.url == url && hold.protects(id)))
}

fn need(catalog: &Catalog, id: LayerId, stored: Stored) -> Result<Need> {
    if catalog.is_referenced(id)? {
        if stored == Stored::Nowhere || catalog.is_required_by_a_record(id)? {
            return Ok(Need::Required);
        }
        return Ok(Need::Copy);
    }

    if is_memory_image(catalog, id)?
        || catalog.is_removed(id)?
        || layer::is_unfinished(catalog.root(), id)
    {
        return Ok(Need::Garbage);
    }
    Ok(Need::Unknown)
}

/// Whether the layer is the copy of a VM's memory. No record ever has one, and it can be made
/// again.
fn is_memory_image(catalog: &Catalog, id: LayerId) -> Result<bool> {
    // The mapping is its own inverse, so it also leads from an image to the memory's top layer.
    let top = id.memory_image_id();
    Ok(catalog.is_referenced(top)? || catalog.is_removed(top)?)
}
