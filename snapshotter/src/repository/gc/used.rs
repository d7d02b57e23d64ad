//! Finds out what the holds and the manifests in a store are using.

use std::collections::{BTreeSet, HashSet};

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::{HoldId, LayerId, RecordId};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};

use crate::repository::holds::{self, HoldReport};
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, GenerationRef, MANIFEST_BATCH};
use crate::store::{Store, keys};

/// Everything that has been seen in use during one collection. It only grows.
#[derive(Default)]
pub struct Used {
    /// The holds that the user has dropped. In a dry run the store still has them.
    dropped_holds: Vec<HoldId>,
    /// The layers that holds name. A hold protects every copy of a layer.
    held_layers: HashSet<LayerId>,
    /// The keys of the objects that manifests name.
    object_keys: HashSet<String>,
    /// The layers of those objects.
    named_layers: HashSet<LayerId>,
    snapshots: HashSet<RecordId>,
    generations: BTreeSet<GenerationRef>,
}

impl Used {
    /// An empty set, to which these holds will add nothing.
    pub fn ignoring(dropped_holds: &[HoldId]) -> Self {
        Self {
            dropped_holds: dropped_holds.to_vec(),
            ..Self::default()
        }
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

    /// Lists the manifests, and adds them all.
    pub fn add_manifests(&mut self, store: &dyn Store) -> Result<()> {
        for batch in self.list_new_generations(store)?.chunks(MANIFEST_BATCH) {
            for manifest in read_manifests(store, batch)? {
                self.add(manifest);
            }
        }
        Ok(())
    }

    /// Lists the manifests, adds those that have not expired, and returns the others.
    pub fn add_unexpired_manifests(&mut self, store: &dyn Store) -> Result<Vec<Entry>> {
        let mut expired = Vec::new();
        for batch in self.list_new_generations(store)?.chunks(MANIFEST_BATCH) {
            for manifest in read_manifests(store, batch)? {
                let entry = manifest.entry();
                if entry.record.has_expired() {
                    expired.push(entry);
                } else {
                    self.add(manifest);
                }
            }
        }
        Ok(expired)
    }

    /// The generations that have not been added yet. A manifest never changes, so each needs to be read only once.
    fn list_new_generations(&self, store: &dyn Store) -> Result<Vec<GenerationRef>> {
        let mut generations = names::generations(store, "")?;
        generations.retain(|generation| !self.generations.contains(generation));
        Ok(generations)
    }

    fn add(&mut self, manifest: Manifest) {
        for object in manifest.layers() {
            self.object_keys.insert(object.key.clone());
            self.named_layers.insert(object.id);
        }
        self.snapshots.insert(manifest.id);
        self.generations.insert(GenerationRef {
            name: manifest.name,
            number: manifest.generation,
        });
    }

    /// Whether a manifest names the object with this key, or a hold names its layer.
    pub fn has_object(&self, key: &str) -> bool {
        self.object_keys.contains(key) || keys::parse_layer(key).is_some_and(|id| self.is_held(id))
    }

    /// Whether a manifest or a hold names the layer.
    pub fn has_layer(&self, layer: LayerId) -> bool {
        self.named_layers.contains(&layer) || self.is_held(layer)
    }

    pub fn is_held(&self, layer: LayerId) -> bool {
        self.held_layers.contains(&layer)
    }

    pub fn has_snapshot(&self, id: RecordId) -> bool {
        self.snapshots.contains(&id)
    }

    pub fn has_generation(&self, generation: &GenerationRef) -> bool {
        self.generations.contains(generation)
    }

    /// The number of a name's newest generation.
    pub fn newest_generation(&self, name: &Name) -> Option<u64> {
        let of_name = GenerationRef::new(name, 0)..=GenerationRef::new(name, u64::MAX);
        let newest = self.generations.range(of_name).next_back()?;
        Some(newest.number)
    }
}

/// A manifest that cannot be read stops the collection, since it may name any object.
fn read_manifests(store: &dyn Store, generations: &[GenerationRef]) -> Result<Vec<Manifest>> {
    names::get_all(store, generations).map_err(|error| {
        let remedy = if error.code == Code::Corrupt {
            " (remove it with \"snapblk rm --remote\")"
        } else {
            ""
        };
        error.within(format!(
            "gc has stopped, since a manifest that it cannot read may name any layer{remedy}"
        ))
    })
}
