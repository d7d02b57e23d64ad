//! Evicts layers and frames from the cache, each only after its copy in a store has been read back.

use std::collections::HashMap;

use snapblk_cache::catalog::{
    Catalog, Entry, Generation, Origin, PartContents, StoreAddress, StoredLayer,
};
use snapblk_cache::host::config::Config;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::name::Name;
use snapblk_cache::space::evict::{self, Evicted, Evidence, FramesToEvict, Occupancy};
use snapblk_cache::space::memory_image;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Code, Error, Result};

use super::{collision, damage, download, hold, identity, origins};
use crate::parallel;
use crate::progress::Progress;
use crate::repository::marks::Mark;
use crate::repository::names::{self, Slot};
use crate::store::{Store, Stores};
use crate::vhs::Index;

/// Evicts until `incoming_bytes` more would fit the cache's budget, and returns whether they do.
pub fn make_room(catalog: &Catalog, stores: &Stores, incoming_bytes: u64) -> Result<bool> {
    let budget = Config::load(catalog.root())?.cache.max_bytes;
    with_store_check(catalog, stores, &Progress::silent(), |evidence| {
        evict::make_room(catalog, budget, incoming_bytes, evidence)
    })
}

/// Like [`make_room`], but always measures the cache, and says how full it then is.
pub fn enforce_budget(
    catalog: &Catalog,
    stores: &Stores,
    incoming_bytes: u64,
) -> Result<Occupancy> {
    let budget = Config::load(catalog.root())?.cache.max_bytes;
    with_store_check(catalog, stores, &Progress::silent(), |evidence| {
        evict::enforce_budget(catalog, budget, incoming_bytes, evidence)
    })
}

/// Evicts until at most `max_bytes` are left.
pub fn prune(
    catalog: &Catalog,
    stores: &Stores,
    max_bytes: u64,
    progress: &Progress,
) -> Result<Evicted> {
    with_store_check(catalog, stores, progress, |evidence| {
        evict::prune(catalog, max_bytes, evidence)
    })
}

/// Makes a plain copy of a VM's memory, if eviction can make room for it.
pub fn copy_memory(catalog: &Catalog, stores: &Stores, memory: &PartContents) -> Result<()> {
    with_store_check(catalog, stores, &Progress::silent(), |evidence| {
        memory_image::copy(catalog, memory, evidence)
    })
}

/// Runs `evict` with a way to ask the stores about each layer that it wants to delete.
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
        held: HashMap::new(),
    };
    evict(Evidence::Store(&mut check))
}

/// Asks the stores about the layers of one round of eviction, and corrects the catalog where they disagree with it.
struct StoreCheck<'a> {
    catalog: &'a Catalog,
    stores: &'a Stores,
    progress: &'a Progress,
    /// The stores that have failed, by URL, so that we wait for an outage only once.
    unreachable: HashMap<String, Error>,
    /// The slots that have been read, since many layers share a generation.
    slots: HashMap<Generation, Slot>,
    /// The objects of the layers that are losing frames.
    held: HashMap<LayerId, HeldObject>,
}

/// A layer's object, which no `gc` deletes while the lock is held.
struct HeldObject {
    origin: Origin,
    index: Index,
    _hold_lock: Lock,
}

/// The layer that is being checked.
struct Candidate {
    id: LayerId,
    /// Its objects that have been read back already, since many snapshots name the same one.
    sound_origins: Vec<Origin>,
}

impl evict::StoreCheck for StoreCheck<'_> {
    /// Fails unless each snapshot that has the layer is in a store, and the object that it names there is sound.
    fn confirm_layer(&mut self, id: LayerId) -> Result<()> {
        let mut layer = Candidate {
            id,
            sound_origins: Vec::new(),
        };
        for snapshot in self.catalog.snapshots_with(id)? {
            self.confirm_snapshot(snapshot, &mut layer)?;
        }
        Ok(())
    }

    fn confirm_frames(&mut self, frames: &FramesToEvict<'_>) -> Result<()> {
        if !self.held.contains_key(&frames.id) {
            let held = self.hold_object(frames.id)?;
            self.held.insert(frames.id, held);
        }
        let HeldObject { origin, index, .. } = &self.held[&frames.id];
        let is_in_range = frames
            .numbers
            .iter()
            .all(|&frame| frame < index.frames.count());
        if index.extents != *frames.extents || index.frames != *frames.layout || !is_in_range {
            return Err(Code::Failed.error("the store's copy of it has other extents or frames"));
        }

        let store = &*self.stores.without_mirror(&origin.store)?;
        let read_back = || {
            let numbers = frames.numbers.to_vec();
            damage::check_frames(store, &origin.object, index, numbers, self.progress)
        };
        // Only a failure needs the further request that tells damage from an outage.
        read_back().or_else(|_| self.unless_damaged(store, origin, read_back))
    }
}

impl StoreCheck<'_> {
    /// Makes sure of the object from which the fill daemon would fetch a layer's frames.
    fn hold_object(&mut self, id: LayerId) -> Result<HeldObject> {
        let origin = origins::held_or_best(self.catalog, id, "")?
            .ok_or_else(|| Code::NotFound.error("no store is known to have it"))?;
        let url = origin.store.url.clone();
        if let Some(error) = self.unreachable.get(&url) {
            return Err(error.clone());
        }
        if layer::state(self.catalog.root(), id) == State::Sealed {
            self.confirm_generations(id)?;
        }

        let held = self.hold_origin(origin);
        if let Err(error) = &held
            && error.code == Code::Unavailable
        {
            self.unreachable.insert(url, error.clone());
        }
        held
    }

    /// Fails if a snapshot that has the layer has left its store. The catalog then no longer takes that snapshot for a
    /// copy, whose hold could be released.
    fn confirm_generations(&mut self, id: LayerId) -> Result<()> {
        for snapshot in self.catalog.snapshots_with(id)? {
            for generation in self.catalog.generations(snapshot)? {
                let address = self.address_of(&generation.store, id)?;
                let store = &*self.stores.without_mirror(&address)?;
                self.object_in_manifest(store, &generation, snapshot, id)?;
            }
        }
        Ok(())
    }

    fn hold_origin(&self, origin: Origin) -> Result<HeldObject> {
        let store = &*self.stores.without_mirror(&origin.store)?;
        let object = &origin.object;
        let find_hold = || hold::find_in_store(self.catalog, store, object.id);
        let hold_lock = match identity::confirm_during(self.catalog, store, find_hold)? {
            Some(lock) => lock,
            None => {
                // A hold on an object that has gone would make its layer count as stored.
                self.unless_damaged(store, &origin, || Ok(()))?;
                hold::write(self.catalog, store, vec![object.id])??.confirm(self.catalog)?
            }
        };

        // The hold, then the mark, and later the frames: a `gc` that has missed the hold has left a mark, or no object.
        let (mark, index) = parallel::join(
            || Mark::read(store, &object.key),
            || self.index_of_same_layer(store, object),
        );
        if mark?.is_some() {
            let url = store.url_of(&object.key);
            return Err(Code::Failed.error(format!("{url} is marked, so it may be deleted")));
        }
        if index.is_err() {
            self.unless_damaged(store, &origin, || Ok(()))?;
        }
        Ok(HeldObject {
            index: index?,
            origin,
            _hold_lock: hold_lock,
        })
    }

    /// Fails unless one of the snapshot's generations has a sound copy of the layer.
    fn confirm_snapshot(&mut self, snapshot: RecordId, layer: &mut Candidate) -> Result<()> {
        let mut last_failure = Code::NotFound.error("no store has its snapshot");
        for generation in self.catalog.generations(snapshot)? {
            match self.confirm_generation(&generation, snapshot, layer) {
                Ok(()) => return Ok(()),
                Err(error) => last_failure = error,
            }
        }

        // A snapshot that was only a copy of a removed generation has just left the catalog, and needs no layer.
        if self.catalog.record(snapshot)?.is_none() {
            return Ok(());
        }
        Err(last_failure)
    }

    fn confirm_generation(
        &mut self,
        generation: &Generation,
        snapshot: RecordId,
        layer: &mut Candidate,
    ) -> Result<()> {
        let address = self.address_of(&generation.store, layer.id)?;
        let store = &*self.stores.without_mirror(&address)?;
        let object = self.object_in_manifest(store, generation, snapshot, layer.id)?;

        let origin = Origin {
            store: address,
            object,
        };
        if !layer.sound_origins.contains(&origin) {
            self.unless_damaged(store, &origin, || {
                self.check_cached_frames(store, &origin.object)
            })?;
            layer.sound_origins.push(origin);
        }
        Ok(())
    }

    /// How to reach the store at `url`, as one of the layer's origins says.
    fn address_of(&self, url: &str, layer: LayerId) -> Result<StoreAddress> {
        let origins = Safety::preferring(self.catalog, layer, url)?.origins;
        match origins.into_iter().find(|origin| origin.store.url == url) {
            Some(origin) => Ok(origin.store),
            None => Err(Code::NotFound.error("no store is known to have it")),
        }
    }

    /// The object that a generation names for the layer. If the store has no such generation, the catalog is told.
    fn object_in_manifest(
        &mut self,
        store: &dyn Store,
        generation: &Generation,
        snapshot: RecordId,
        layer: LayerId,
    ) -> Result<StoredLayer> {
        let url = &generation.store;
        let name: Name = generation.name.parse()?;
        let number = generation.generation;

        let slot = self.slot(store, generation)?;
        if let Slot::Live(manifest) = &slot
            && manifest.id == snapshot
            && let Some(object) = manifest.object_of(layer)
        {
            return Ok(object.clone());
        }

        if let Slot::Removed = slot {
            self.catalog
                .edit_to_free(|edit| edit.forget_generation(url, &name, number))?;
            let message = format!("{name}@{number} has been removed from {url}");
            return Err(Code::NotFound.error(message));
        }

        // Nobody has removed the generation, so its snapshot stays, and counts as unpushed.
        let lost = Entry {
            name,
            generation: Some(number),
            record: self.catalog.reload(snapshot)?,
        };
        self.catalog.edit(|edit| {
            edit.disown_generation(url, &lost)?;
            edit.note_lost_in(url, layer)
        })?;
        Err(Code::Corrupt.error(format!("{url} has lost {lost}; push it again")))
    }

    /// Reads a generation's slot, unless this round knows the answer already.
    fn slot(&mut self, store: &dyn Store, generation: &Generation) -> Result<Slot> {
        if let Some(error) = self.unreachable.get(&generation.store) {
            return Err(error.clone());
        }
        if let Some(slot) = self.slots.get(generation) {
            return Ok(slot.clone());
        }

        let read_slot = || names::slot(store, &generation.name.parse()?, generation.generation);
        match identity::confirm_during(self.catalog, store, read_slot) {
            Ok(slot) => {
                self.slots.insert(generation.clone(), slot.clone());
                Ok(slot)
            }
            Err(error) => {
                if error.code == Code::Unavailable {
                    let url = generation.store.clone();
                    self.unreachable.insert(url, error.clone());
                }
                Err(error)
            }
        }
    }

    /// Fails unless the object passes a quick check, and then `read_frames`.
    ///
    /// Any damage is recorded, so that the layer counts as unpushed, and the next push repairs the object.
    fn unless_damaged(
        &self,
        store: &dyn Store,
        origin: &Origin,
        read_frames: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(error) = damage::find(store, &origin.object, read_frames)? else {
            return Ok(());
        };
        // What another store at this URL lacks says nothing about ours.
        identity::confirm(self.catalog, store)?;
        // It does not matter whether other hosts hear of it, since this host has the layer and can repair the object.
        let _known_to = damage::record(self.catalog, store, origin)?;
        Err(error)
    }

    /// Checks those frames of an object that this host has, since eviction can lose no others.
    fn check_cached_frames(&self, store: &dyn Store, object: &StoredLayer) -> Result<()> {
        let index = self.index_of_same_layer(store, object)?;
        let frames = match Layer::open(self.catalog.root(), object.id)?.present_frames() {
            Ok(Some(present)) if present.layout == index.frames => present.numbers,
            _ => (0..index.frames.count()).collect(),
        };
        damage::check_frames(store, object, &index, frames, self.progress)
    }

    /// Reads an object's index from the store. Fails if it describes other contents than this host has under its ID.
    fn index_of_same_layer(&self, store: &dyn Store, object: &StoredLayer) -> Result<Index> {
        let index = download::index_of(store, object, None)?;
        let layer = Layer::open(self.catalog.root(), object.id)?;
        if collision::has_other_digest(&layer, &index)? {
            return Err(Code::Failed.error("the store has other contents under its ID"));
        }
        Ok(index)
    }
}
