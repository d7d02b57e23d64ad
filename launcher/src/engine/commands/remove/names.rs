//! The transactions of `rm`, which remove names and work out what goes with them.

use std::collections::BTreeSet;

use snapblk_cache::catalog::{Catalog, Edit, Entry};
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::{Code, Result};

use super::target::Target;
use crate::engine::host::Host;

#[derive(Default)]
pub struct Removal {
    pub entries: Vec<Entry>,
    /// The layers that no record has any more.
    pub freed_layers: Vec<LayerId>,
    /// The length of the blocks in those layers that no store has.
    pub lost_bytes: u64,
    /// The layers that a store has through the removed generations. The catalog forgets that with their names.
    stored_layers: BTreeSet<LayerId>,
}

impl Removal {
    pub fn add(&mut self, other: Self) {
        self.entries.extend(other.entries);
        self.freed_layers.extend(other.freed_layers);
        self.lost_bytes += other.lost_bytes;
        self.stored_layers.extend(other.stored_layers);
    }
}

/// What the transactions of one `rm` have in common.
pub struct Remover<'a> {
    host: &'a Host,
    /// Whether to fail if any block would be lost.
    if_pushed: bool,
}

impl<'a> Remover<'a> {
    pub fn new(host: &'a Host, if_pushed: bool) -> Self {
        Self { host, if_pushed }
    }

    /// Works out what removing all the targets would do, and changes nothing.
    pub fn rehearse(&self, targets: &[Target]) -> Result<Removal> {
        let is_long = Target::batches(targets).len() > 1;
        let catalog = if is_long {
            &self.host.catalog.copy_in_memory()?
        } else {
            &self.host.catalog
        };
        catalog.edit_and_roll_back(|edit| self.remove(edit, targets, &Removal::default()))
    }

    /// Removes some of the targets, after the `earlier` transactions of the same command.
    pub fn remove(
        &self,
        edit: &Edit<'_>,
        targets: &[Target],
        earlier: &Removal,
    ) -> Result<Removal> {
        let catalog = edit.catalog();
        // This is asked within the transaction, since an `rm --remote` may be taking a copy away.
        let stored = stored_layers(catalog, &self.host.store, targets)?;

        let mut removal = Removal::default();
        for target in targets {
            removal
                .entries
                .extend(target.remove(edit, &self.host.store)?);
        }

        let mut seen = BTreeSet::new();
        for entry in &removal.entries {
            for id in entry.record.all_layers() {
                if entry.generation.is_some() && stored.contains(&id) {
                    removal.stored_layers.insert(id);
                }
                let is_new = seen.insert(id);
                if !is_new || catalog.is_referenced(id)? {
                    continue;
                }
                removal.freed_layers.push(id);
                if !stored.contains(&id) && !earlier.stored_layers.contains(&id) {
                    removal.lost_bytes += changed_bytes(self.host, id);
                }
                if self.if_pushed && removal.lost_bytes > 0 {
                    return Err(Code::Unpushed.error(format!(
                        "\"{entry}\" has data that no store has; push it first, or leave --if-pushed out"
                    )));
                }
            }
        }
        Ok(removal)
    }
}

/// Those of the targets' layers that a store has.
fn stored_layers(catalog: &Catalog, store: &str, targets: &[Target]) -> Result<BTreeSet<LayerId>> {
    let mut layers = BTreeSet::new();
    for target in targets {
        for entry in target.entries(catalog, store)? {
            layers.extend(entry.record.all_layers());
        }
    }

    let mut stored = BTreeSet::new();
    for id in layers {
        if Safety::of(catalog, id)?.stored != Stored::Nowhere {
            stored.insert(id);
        }
    }
    Ok(stored)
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
