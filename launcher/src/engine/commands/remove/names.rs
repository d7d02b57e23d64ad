//! The transaction of `rm`, which removes names and works out what goes with them.

use std::collections::BTreeSet;

use snapblk_cache::catalog::{Edit, Entry};
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::{Code, Result};

use super::target::Target;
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
    targets: &[Target],
    if_pushed: bool,
) -> Result<Removal> {
    // The catalog forgets where a layer is stored when it lets go of the layer, so we ask first.
    let unstored = unstored_layers(host, targets)?;

    let mut entries = Vec::new();
    for target in targets {
        entries.extend(target.remove(host, edit)?);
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

/// Those layers of the targets that no store has.
fn unstored_layers(host: &Host, targets: &[Target]) -> Result<BTreeSet<LayerId>> {
    let mut layers = BTreeSet::new();
    for target in targets {
        for entry in target.entries(host)? {
            layers.extend(entry.record.all_layers());
        }
    }

    let mut unstored = BTreeSet::new();
    for id in layers {
        if Safety::of(&host.catalog, id)?.stored == Stored::Nowhere {
            unstored.insert(id);
        }
    }
    Ok(unstored)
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
