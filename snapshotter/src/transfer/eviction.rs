//! Eviction: a layer goes only once its copy there has been read back.

use std::collections::HashMap;

use snapblk_cache::catalog::{Catalog, Entry, Generation, Layered, Origin, StoredLayer};
use snapblk_cache::host::config::Config;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::space::evict::{self, Evicted, Evidence};
use snapblk_cache::space::memory_image;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Code, Error, Result};

use crate::progress::Progress;
use crate::repository::names::{self, Slot};
use crate::repository::objects;
use crate::store::{Store, Stores};
use crate::transfer::identity;
use crate::transfer::{collision, download};

/// Evicts until `incoming_bytes` more would fit the cache's budget, and says whether they do.
pub fn make_room(catalog: &Catalog, stores: &Stores, incoming_bytes: u64) -> Result<bool> {
    let budget = Config::load(catalog.root())?.cache.max_bytes;
    with_store_check(catalog, stores, &Progress::silent(), |evidence| {
        evict::make_room(catalog, budget, incoming_bytes, evidence)
    })
}

/// Evicts until at most `max_bytes` are left.
pub fn prune(
    catalog: &Catalog,
    stores: &Stores,
    max_bytes: u64,
    progress: &Progress,
) -> Result<Evicted> {
    let layers = evict::cached(catalog.root())?;
    with_store_check(catalog, stores, progress, |evidence| {
        evict::evict(catalog, &layers, max_bytes, evidence)
    })
}

/// Makes a plain copy of a VM's memory, if eviction can make room for it.
pub fn copy_memory(catalog: &Catalog, stores: &Stores, memory: &Layered) -> Result<()> {
    with_store_check(catalog, stores, &Progress::silent(), |evidence| {
        memory_image::copy(catalog, memory, evidence)
    })
}

fn with_store_check<T>(
    catalog: &Catalog,
    stores: &Stores,
    progress: &Progress,
    evict: impl FnOnce(Evidence<'_>) -> Result<T>,
) -> Result<T> {
    let mut check = StoreCheck {
        catalog,
        stores,
        progress,
        unreachable: HashMap::new(),
        slots: HashMap::new(),
    };
    evict(Evidence::Store(&mut |id| check.confirm(id)))
}

struct StoreCheck<'a> {
    catalog: &'a Catalog,
    stores: &'a Stores,
    progress: &'a Progress,
    /// The stores that have failed, by URL, so that an outage is waited for only once.
    unreachable: HashMap<String, Error>,
    slots: HashMap<Generation, Slot>,
}

impl StoreCheck<'_> {
    /// Fails unless each snapshot that has the layer is in a store, and the object that it names there is sound.
    fn confirm(&mut self, id: LayerId) -> Result<()> {
        let mut sound = Vec::new();
        for snapshot in self.catalog.snapshots_with(id)? {
            self.confirm_for(snapshot, id, &mut sound)?;
        }
        Ok(())
    }

    /// `sound` has the objects of the layer that have been read already.
    fn confirm_for(
        &mut self,
        snapshot: RecordId,
        id: LayerId,
        sound: &mut Vec<Origin>,
    ) -> Result<()> {
        let mut failure = Code::NotFound.error("no store has its snapshot");
        for generation in self.catalog.generations(snapshot)? {
            match self.confirm_in(&generation, snapshot, id, sound) {
                Ok(()) => return Ok(()),
                Err(error) => failure = error,
            }
        }
        // Someone has removed it from the store, and it was nothing but a copy of that.
        if self.catalog.record(snapshot)?.is_none() {
            Ok(())
        } else {
            Err(failure)
        }
    }

    fn confirm_in(
        &mut self,
        generation: &Generation,
        snapshot: RecordId,
        id: LayerId,
        sound: &mut Vec<Origin>,
    ) -> Result<()> {
        let known = Safety::preferring(self.catalog, id, &generation.store)?.origins;
        let known = known
            .into_iter()
            .find(|origin| origin.store.url == generation.store);
        let address = known
            .ok_or_else(|| Code::NotFound.error("no store is known to have it"))?
            .store;
        let store = &*self.stores.without_mirror(&address)?;

        let (name, number) = (generation.name.parse()?, generation.generation);
        let object = match self.slot(store, generation)? {
            Slot::Live(manifest) if manifest.id == snapshot => {
                manifest.layers().find(|it| it.id == id).cloned()
            }
            Slot::Removed => {
                self.catalog
                    .edit_to_free(|edit| edit.forget_generation(&address.url, &name, number))?;
                return Err(Code::NotFound.error(format!(
                    "{name}@{number} has been removed from {}",
                    address.url
                )));
            }
            Slot::Live(_) | Slot::Empty => None,
        };
        let Some(object) = object else {
            // Nobody has removed it, so its snapshot stays, and counts as unpushed.
            let lost = Entry {
                name,
                generation: Some(number),
                record: self.catalog.reload(snapshot)?,
            };
            self.catalog.edit(|edit| {
                edit.disown_generation(&address.url, &lost)?;
                edit.note_lost_in(&address.url, id)
            })?;
            return Err(
                Code::Corrupt.error(format!("{} has lost {lost}; push it again", address.url))
            );
        };
        let origin = Origin {
            object,
            store: address,
        };
        if !sound.contains(&origin) {
            self.read_back(store, &origin)?;
            sound.push(origin);
        }
        Ok(())
    }

    fn slot(&mut self, store: &dyn Store, generation: &Generation) -> Result<Slot> {
        if let Some(error) = self.unreachable.get(&generation.store) {
            return Err(error.clone());
        }
        if let Some(slot) = self.slots.get(generation) {
            return Ok(slot.clone());
        }
        let look = || names::slot(store, &generation.name.parse()?, generation.generation);
        let slot = identity::confirm_beside(self.catalog, store, look);
        match &slot {
            Ok(slot) => _ = self.slots.insert(generation.clone(), slot.clone()),
            Err(error) if error.code == Code::Unavailable => {
                self.unreachable
                    .insert(generation.store.clone(), error.clone());
            }
            Err(_) => {}
        }
        slot
    }

    /// Notes the damage that it finds, so that the layer counts as unpushed, and the next push repairs the object.
    fn read_back(&self, store: &dyn Store, origin: &Origin) -> Result<()> {
        let damage = match objects::fault(store, &origin.object)? {
            Some(fault) => fault,
            None => match self.read_what_is_here(store, &origin.object) {
                Err(error) if error.code == Code::Corrupt => error,
                other => return other,
            },
        };
        // What another store at this URL lacks says nothing of ours.
        identity::confirm(self.catalog, store)?;
        // The catalog's note is enough for this host, which is the one that can repair it.
        let _marked = objects::note_damaged(self.catalog, store, origin)?;
        Err(damage)
    }

    fn read_what_is_here(&self, store: &dyn Store, object: &StoredLayer) -> Result<()> {
        let layer = Layer::open(self.catalog.root(), object.id)?;
        let index = download::index_of(store, object, None)?;
        if !collision::fits_digest(&layer, &index)? {
            return Err(Code::Failed.error("the store has other contents under its ID"));
        }
        let mut frames = Vec::from_iter(0..index.frames.count());
        if let Some(arrivals) = layer
            .begun()
            .ok()
            .flatten()
            .and_then(|contents| contents.arrivals)
        {
            let missing = Vec::from_iter(arrivals.missing(0..frames.len())?);
            frames.retain(|frame| missing.binary_search(frame).is_err());
        }
        drop(layer);
        objects::check_frames(store, object, &index, frames, self.progress)
    }
}
