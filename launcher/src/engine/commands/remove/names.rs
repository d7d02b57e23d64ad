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
}

impl Removal {
    pub fn add(&mut self, other: Self) {
        self.entries.extend(other.entries);
        self.freed_layers.extend(other.freed_layers);
        self.lost_bytes += other.lost_bytes;
    }
}

/// What the transactions of one `rm` have in common.
pub struct Remover<'a> {
    host: &'a Host,
    /// The targets' layers that a store has. The catalog forgets that as their names go, so it is asked first.
    stored_layers: BTreeSet<LayerId>,
    /// Whether to fail if any block would be lost.
    if_pushed: bool,
}

impl<'a> Remover<'a> {
    pub fn new(host: &'a Host, targets: &[Target], if_pushed: bool) -> Result<Self> {
        Ok(Self {
            host,
            stored_layers: stored_layers(host, targets)?,
            if_pushed,
        })
    }

    /// Works out what removing all the targets would do, and changes nothing.
    pub fn rehearse(&self, targets: &[Target]) -> Result<Removal> {
        let is_long = Target::batches(targets).len() > 1;
        let catalog = if is_long {
            &self.host.catalog.copy_in_memory()?
        } else {
            &self.host.catalog
        };
        catalog.edit_and_roll_back(|edit| self.remove(catalog, edit, targets))
    }

    /// Removes some of the targets, in a transaction of `catalog`.
    pub fn remove(
        &self,
        catalog: &Catalog,
        edit: &Edit<'_>,
        targets: &[Target],
    ) -> Result<Removal> {
        let mut removal = Removal::default();
        for target in targets {
            let entries = target.remove(catalog, edit, &self.host.store)?;
            removal.entries.extend(entries);
        }

        let mut seen = BTreeSet::new();
        for entry in &removal.entries {
            for id in entry.record.all_layers() {
                let is_new = seen.insert(id);
                if !is_new || catalog.is_referenced(id)? {
                    continue;
                }
                removal.freed_layers.push(id);
                if !self.stored_layers.contains(&id) {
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

fn stored_layers(host: &Host, targets: &[Target]) -> Result<BTreeSet<LayerId>> {
    let mut layers = BTreeSet::new();
    for target in targets {
        for entry in target.entries(host)? {
            layers.extend(entry.record.all_layers());
        }
    }

    let mut stored = BTreeSet::new();
    for id in layers {
        if Safety::of(&host.catalog, id)?.stored != Stored::Nowhere {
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
