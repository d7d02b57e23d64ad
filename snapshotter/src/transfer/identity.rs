//! Checks that the store at a URL is the one that this host has used there.
//!
//! An empty mount point, or a bucket of the same name at another endpoint, looks like a store that has lost
//! everything. So a store has an ID, and a host uses a URL only while it finds the ID there that it found before.

use snapblk_cache::catalog::{Catalog, Entry, StoredLayer};
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::StoreId;
use snapblk_cache::model::persistence::Persistence;
use snapblk_cache::{Code, Error, Result};

use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, Slot};
use crate::repository::{objects, store_id};
use crate::store::Store;

/// Fails if this host has used another store at this one's URL.
pub fn confirm(catalog: &Catalog, store: &dyn Store) -> Result<()> {
    confirm_during(catalog, store, || Ok(()))
}

/// Like [`confirm`], but reads the ID while `request` runs, so that the check costs no round trip.
pub fn confirm_during<T>(
    catalog: &Catalog,
    store: &dyn Store,
    request: impl FnOnce() -> Result<T>,
) -> Result<T> {
    store.check_exists()?;
    let (found_id, answer) = parallel::join(|| store_id::read(store), request);

    match found_id {
        Ok(found_id) => {
            check_id(catalog, store, found_id)?;
            answer
        }
        Err(id_error) => {
            let known_id = catalog.store_id(&store.address().url)?;
            let value = answer?;
            if known_id.is_some() {
                return Err(id_error);
            }
            // A host that knows no ID needs none to read, so an access policy that names only the folders is enough.
            check_id(catalog, store, None)?;
            Ok(value)
        }
    }
}

/// Like [`confirm`], where that costs no request. A directory may be unmounted at any time, and nothing must be left in
/// its mount point.
pub fn confirm_if_directory(catalog: &Catalog, store: &dyn Store) -> Result<()> {
    if store.address().is_directory() {
        confirm(catalog, store)?;
    }
    Ok(())
}

/// Returns the error to report after a read from `store` has failed. An object that seems to be missing or damaged may
/// be intact, in a store that is not the one at this URL.
pub fn explain(catalog: &Catalog, store: &dyn Store, error: Error) -> Error {
    if error.code != Code::Corrupt {
        return error;
    }
    match confirm(catalog, store) {
        Err(cause) if cause.code == Code::Unavailable => cause,
        Ok(()) | Err(_) => error,
    }
}

/// Like [`confirm`], before a push. It creates a store that this host has never used, and gives an ID to one without.
pub fn confirm_or_create(catalog: &Catalog, store: &dyn Store) -> Result<()> {
    let url = &store.address().url;
    if catalog.store_id(url)?.is_some() {
        return confirm(catalog, store);
    }

    let has_used_store = !catalog.layers_in(url)?.is_empty();
    if has_used_store {
        store.check_exists()?;
    }
    // The store may not exist yet, or its policy may not cover the ID.
    let found_id = store_id::read(store).unwrap_or(None);
    check_id(catalog, store, found_id)?;

    if catalog.store_id(url)?.is_none() {
        let id = store_id::create(store)?;
        catalog.edit(|edit| edit.set_store_id(url, id))?;
    }
    Ok(())
}

/// Compares the ID that was found in the store with the catalog's. If the catalog has none, it records this one.
fn check_id(catalog: &Catalog, store: &dyn Store, found_id: Option<StoreId>) -> Result<()> {
    let url = &store.address().url;
    if let Some(known_id) = catalog.store_id(url)? {
        return match found_id {
            Some(id) if id == known_id => Ok(()),
            Some(_) => Err(wrong_store(store, "it has another ID")),
            None => Err(wrong_store(store, "it has no ID")),
        };
    }

    let history = History::load(catalog, url)?;
    if !history.is_empty() && !history.shows_in(store)? {
        let reason = "it has nothing that this host has pushed or pulled";
        return Err(wrong_store(store, reason));
    }
    if found_id.is_some() {
        catalog.edit_if_room(|edit| edit.set_store_id(url, found_id))?;
    }
    Ok(())
}

fn wrong_store(store: &dyn Store, reason: &str) -> Error {
    Code::Unavailable.error(format!(
        "{} is not the store that this host has used there, since {reason}; check that it is mounted, and the \
         endpoint; if it was replaced on purpose, run \"snapblk recover --adopt-store\"",
        store.address().url
    ))
}

/// What this host expects to find at a URL. Where it knows no ID, it recognises the store by any of these.
struct History {
    generations: Vec<Entry>,
    /// One object for each layer that this host lacks.
    objects: Vec<StoredLayer>,
    disks: Vec<PushedDisk>,
}

/// A persistent disk that knows of a generation in the store.
struct PushedDisk {
    entry: Entry,
    persistence: Persistence,
}

impl PushedDisk {
    fn knows(&self, manifest: &Manifest) -> bool {
        self.persistence.snapshot == Some(manifest.id)
            || manifest.writer == Some(self.entry.record.id)
    }
}

impl History {
    fn load(catalog: &Catalog, url: &str) -> Result<Self> {
        let mut disks = Vec::new();
        for entry in catalog.disks()? {
            if let Some(persistence) = catalog.persistence(entry.record.id)?
                && persistence.store == url
                && persistence.generation > 0
            {
                disks.push(PushedDisk { entry, persistence });
            }
        }

        let mut objects = Vec::new();
        for id in catalog.layers_in(url)? {
            if layer::state(catalog.root(), id) != State::Sealed
                && let Some(origin) = catalog.origins(id, url)?.into_iter().next()
            {
                objects.push(origin.object);
            }
        }

        Ok(Self {
            generations: catalog.generations_in(url)?,
            objects,
            disks,
        })
    }

    fn is_empty(&self) -> bool {
        self.generations.is_empty() && self.objects.is_empty() && self.disks.is_empty()
    }

    /// Whether the store has any of it. A tombstone in place of a generation counts too.
    fn shows_in(&self, store: &dyn Store) -> Result<bool> {
        for entry in &self.generations {
            match names::slot(store, &entry.name, entry.generation.unwrap_or(0))? {
                Slot::Live(manifest) if manifest.id == entry.record.id => return Ok(true),
                Slot::Removed => return Ok(true),
                Slot::Live(_) | Slot::Empty => {}
            }
        }
        for object in &self.objects {
            if objects::is_readable(store, object)? {
                return Ok(true);
            }
        }
        for disk in &self.disks {
            match names::slot(store, &disk.entry.name, disk.persistence.generation)? {
                Slot::Live(manifest) if disk.knows(&manifest) => return Ok(true),
                Slot::Removed => return Ok(true),
                Slot::Live(_) | Slot::Empty => {}
            }
        }
        Ok(false)
    }
}
