//! The transaction of `rm`, which removes names and works out what goes with them.

use std::collections::BTreeSet;

use snapblk_cache::catalog::{Edit, Entry};
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::{Code, Result};

use crate::engine::host::Host;

pub struct Removal {
    pub entries: Vec<Entry>,
    /// The layers that no record has any more.
    pub freed_layers: Vec<LayerId>,
    /// The length of the blocks in those layers that no store has.
    pub lost_bytes: u64,
}

/// With `if_pushed`, this fails if any block would be lost.
pub fn remove_names(
    host: &Host,
    edit: &Edit<'_>,
    references: &[Reference],
    if_pushed: bool,
) -> Result<Removal> {
    // The catalog forgets where a layer is stored when it lets go of the layer, so we ask first.
    let unstored = unstored_layers(host, references)?;

    let mut entries = Vec::new();
    for reference in references {
        // Every name was there a moment ago, so one that is gone was given twice.
        if host.catalog.find(reference, &host.store)?.is_some() {
            entries.extend(edit.remove(reference, &host.store)?);
        }
    }

    let mut freed_layers = Vec::new();
    let mut lost_bytes = 0;
    let mut seen = BTreeSet::new();
    for entry in &entries {
        for id in entry.record.all_layers() {
            let is_new = seen.insert(id);
            if !is_new || host.catalog.is_referenced(id)? {
                continue;
            }
            freed_layers.push(id);
            if unstored.contains(&id) {
                lost_bytes += changed_bytes(host, id);
            }
            if if_pushed && lost_bytes > 0 {
                return Err(Code::Unpushed.error(format!(
                    "\"{entry}\" has data that no store has; push it first, or leave --if-pushed out"
                )));
            }
        }
    }

    Ok(Removal {
        entries,
        freed_layers,
        lost_bytes,
    })
}

/// Those layers of the references that no store has.
fn unstored_layers(host: &Host, references: &[Reference]) -> Result<BTreeSet<LayerId>> {
    let mut layers = BTreeSet::new();
    for reference in references {
        layers.extend(layers_of(host, reference)?);
    }

    let mut unstored = BTreeSet::new();
    for id in layers {
        if Safety::of(&host.catalog, id)?.stored == Stored::Nowhere {
            unstored.insert(id);
        }
    }
    Ok(unstored)
}

/// The layers of every record that a reference can mean.
fn layers_of(host: &Host, reference: &Reference) -> Result<Vec<LayerId>> {
    let Some(found) = host.catalog.find(reference, &host.store)? else {
        return Ok(Vec::new());
    };
    let mut layers = found.record.all_layers();

    // A bare name that leads to a generation stands for all the generations of that name.
    if matches!(reference, Reference::Name(_)) && found.generation.is_some() {
        for entry in host.catalog.list(found.name.as_str())? {
            if entry.name == found.name {
                layers.extend(entry.record.all_layers());
            }
        }
    }
    Ok(layers)
}

/// The length of the blocks that a layer writes or zeroes. If its extents cannot be read, the space
/// that it takes stands in for that.
fn changed_bytes(host: &Host, id: LayerId) -> u64 {
    if layer::state(host.root(), id) != State::Incomplete
        && let Ok(layer) = Layer::open(host.root(), id)
        && let Ok(extents) = layer.extents()
    {
        return extents.changed_bytes();
    }
    layer::allocated_bytes(host.root(), id)
}
