//! Finds out what the holds and the manifests in a store are using.

use std::collections::HashSet;

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::{HoldId, LayerId, RecordId};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Error, Result};

use crate::progress::Progress;
use crate::repository::holds::{self, HoldReport};
use crate::repository::manifest::Manifest;
use crate::repository::names::GenerationRef;
use crate::repository::table::Table;
use crate::repository::walk::{self, Generations};
use crate::store::{Store, keys};

/// The generations that have expired.
pub type Expired = Table<GenerationRef, Entry>;

/// Everything that has been seen in use during one collection. It only grows.
pub struct Used {
    /// The holds that a dry run would have dropped.
    dropped_holds: Vec<HoldId>,
    /// The layers that holds name. A hold protects every copy of a layer.
    held_layers: HashSet<LayerId>,
    /// The keys of the objects that manifests name.
    object_keys: Table<String>,
    /// The IDs of the manifests' snapshots.
    snapshots: Table<String>,
    generations: Generations,
}

impl Used {
    /// An empty set, to which these holds will add nothing.
    pub fn ignoring(dropped_holds: &[HoldId]) -> Result<Self> {
        Ok(Self {
            dropped_holds: dropped_holds.to_vec(),
            held_layers: HashSet::new(),
            object_keys: Table::new()?,
            snapshots: Table::new()?,
            generations: Table::new()?,
        })
    }

    /// Lists the holds, adds their layers, and returns them.
    pub fn add_holds(&mut self, store: &dyn Store) -> Result<Vec<HoldReport>> {
        let mut holds = holds::list(store)
            .context(|| "gc has stopped, since a hold that it cannot read may protect any layer (drop it with --drop-hold)")?;
        holds.retain(|hold| !self.dropped_holds.contains(&hold.id));
        for hold in &holds {
            self.held_layers.extend(&hold.layers);
        }
        Ok(holds)
    }

    /// Lists the manifests, and adds them all. One that has not been written since it was added is not read again.
    pub fn add_manifests(&mut self, store: &dyn Store, progress: &Progress) -> Result<()> {
        let mut new = Generations::new()?;
        walk::slots(store, "", progress, |slot| {
            if slot.is_live && self.generations.get(&slot.generation)? != Some(slot.written) {
                new.insert(&slot.generation, &slot.written)?;
            }
            Ok(())
        })?;

        walk::read_manifests(store, &new, progress, |generation, manifest| match manifest
            .map_err(stop_at_manifest)?
        {
            Some(manifest) => self.add(&new, generation, &manifest),
            None => Ok(()),
        })
    }

    /// Adds those of the listed generations that have not expired, and returns the others.
    pub fn add_unexpired(
        &mut self,
        store: &dyn Store,
        listed: &Generations,
        progress: &Progress,
    ) -> Result<Expired> {
        let mut expired = Expired::new()?;
        walk::read_manifests(store, listed, progress, |generation, manifest| {
            let Some(manifest) = manifest.map_err(stop_at_manifest)? else {
                return Ok(());
            };
            let entry = manifest.entry();
            if entry.record.has_expired() {
                expired.insert(generation, &entry)
            } else {
                self.add(listed, generation, &manifest)
            }
        })?;
        Ok(expired)
    }

    fn add(
        &mut self,
        listed: &Generations,
        generation: &GenerationRef,
        manifest: &Manifest,
    ) -> Result<()> {
        for object in manifest.layers() {
            self.object_keys.insert(&object.key, &())?;
        }
        self.snapshots.insert(&manifest.id.to_string(), &())?;
        let written = listed.get(generation)?.expect("it was listed");
        self.generations.insert(generation, &written)
    }

    /// Whether a manifest names the object with this key, or a hold names its layer.
    pub fn has_object(&self, key: &String) -> Result<bool> {
        let is_held = keys::parse_layer(key).is_some_and(|id| self.is_held(id));
        Ok(is_held || self.object_keys.contains(key)?)
    }

    /// Whether a manifest or a hold names the layer.
    pub fn has_layer(&self, layer: LayerId) -> Result<bool> {
        let named_copy = self.object_keys.last_with_prefix(&keys::copies(layer))?;
        Ok(named_copy.is_some() || self.is_held(layer))
    }

    pub fn is_held(&self, layer: LayerId) -> bool {
        self.held_layers.contains(&layer)
    }

    pub fn has_snapshot(&self, id: RecordId) -> Result<bool> {
        self.snapshots.contains(&id.to_string())
    }

    pub fn has_generation(&self, generation: &GenerationRef) -> Result<bool> {
        self.generations.contains(generation)
    }

    /// The number of a name's newest generation.
    pub fn newest_generation(&self, name: &Name) -> Result<Option<u64>> {
        self.generations.highest_number(name)
    }
}

/// A manifest that cannot be read stops the collection, since it may name any object.
fn stop_at_manifest(error: Error) -> Error {
    let remedy = if error.code == Code::Corrupt {
        " (remove it with \"snapblk rm --remote\")"
    } else {
        ""
    };
    error.within(format!(
        "gc has stopped, since a manifest that it cannot read may name any layer{remedy}"
    ))
}
