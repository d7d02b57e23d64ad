//! Which store lies at a URL.
//!
//! An empty mount point, or a bucket of the same name at another endpoint, looks like a store that lacks
//! everything. So a store has an ID, and a host uses a URL only while it finds the ID there that it found before.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Catalog, Entry, StoredLayer};
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::StoreId;
use snapblk_cache::model::persistence::Persistence;
use snapblk_cache::{Code, Context, Error, Result};

use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, Slot};
use crate::repository::objects;
use crate::store::{Store, keys};

const MAX_OBJECT_BYTES: u64 = 4096;

#[derive(Serialize, Deserialize)]
struct Object {
    #[serde(flatten)]
    format: JsonHeader,
    id: StoreId,
}

/// Fails unless this is the store that the host has used at its URL, if any.
pub fn confirm(catalog: &Catalog, store: &dyn Store) -> Result<()> {
    confirm_beside(catalog, store, || Ok(()))
}

/// Like [`confirm`], while `request` runs, so that it costs no round trip.
pub fn confirm_beside<T>(
    catalog: &Catalog,
    store: &dyn Store,
    request: impl FnOnce() -> Result<T>,
) -> Result<T> {
    store.check_exists()?;
    let (found, answer) = parallel::join(|| read(store), request);
    let found = match found {
        // Reading needs no ID, so a policy that names only the folders still does for that.
        Err(_) if catalog.store_id(&store.address().url)?.is_none() && answer.is_ok() => None,
        Err(error) => return Err(answer.err().unwrap_or(error)),
        Ok(found) => found,
    };
    accept(catalog, store, found)?;
    answer
}

/// Like [`confirm`], before a push. It makes a store that this host has never used, and gives an ID to one without.
pub fn confirm_or_create(catalog: &Catalog, store: &dyn Store) -> Result<()> {
    let url = &store.address().url;
    if catalog.store_id(url)?.is_some() {
        return confirm(catalog, store);
    }
    if !catalog.layers_in(url)?.is_empty() {
        store.check_exists()?;
    }
    accept(catalog, store, read(store).unwrap_or(None))?;
    if catalog.store_id(url)?.is_none() {
        let id = create(store)?;
        catalog.edit(|edit| edit.set_store_id(url, id))?;
    }
    Ok(())
}

/// The store's ID, if it has one.
pub fn read(store: &dyn Store) -> Result<Option<StoreId>> {
    let read = || {
        let Some(bytes) = store.get(keys::IDENTITY, MAX_OBJECT_BYTES)? else {
            return Ok(None);
        };
        let object: Object = format::STORE.parse_json(&bytes, "the store's ID")?;
        Result::Ok(Some(object.id))
    };
    read().context(|| format!("cannot read {}", store.url_of(keys::IDENTITY)))
}

/// Gives the store an ID unless it has one, and returns whichever won. Returns `None` if we may not write it.
pub fn create(store: &dyn Store) -> Result<Option<StoreId>> {
    let created = store.create(keys::IDENTITY, &encode(StoreId::random())?);
    let created = created.context(|| format!("cannot write {}", store.url_of(keys::IDENTITY)))?;
    if created.allowed().is_ok() {
        read(store)
    } else {
        Ok(None)
    }
}

/// Writes an ID over one that is damaged.
pub fn overwrite(store: &dyn Store, id: StoreId) -> Result<()> {
    store
        .put(keys::IDENTITY, &encode(id)?)
        .context(|| format!("cannot write {}", store.url_of(keys::IDENTITY)))
}

fn encode(id: StoreId) -> std::io::Result<Vec<u8>> {
    Ok(serde_json::to_vec_pretty(&Object {
        format: format::STORE.json_header(),
        id,
    })?)
}

fn accept(catalog: &Catalog, store: &dyn Store, found: Option<StoreId>) -> Result<()> {
    let url = &store.address().url;
    match (catalog.store_id(url)?, found) {
        (Some(known), Some(found)) if known == found => Ok(()),
        (Some(_), Some(_)) => Err(another_store(store, "it has another ID")),
        (Some(_), None) => Err(another_store(store, "it has no ID")),
        (None, _) => {
            if !History::of(catalog, url)?.allows(store)? {
                return Err(another_store(
                    store,
                    "it has nothing that this host has pushed or pulled",
                ));
            }
            found.map_or(Ok(()), |id| {
                catalog.edit_if_room(|edit| edit.set_store_id(url, Some(id)))
            })
        }
    }
}

fn another_store(store: &dyn Store, how: &str) -> Error {
    Code::Unavailable.error(format!(
        "{} is not the store that this host has used there, since {how}; check that it is mounted, and the \
         endpoint; if it was replaced on purpose, run \"snapblk recover --adopt-store\"",
        store.address().url
    ))
}

/// What a host that knows no ID for a store counts on finding there.
struct History {
    generations: Vec<Entry>,
    /// The persistent disks that know of a generation.
    disks: Vec<(Entry, Persistence)>,
    /// The objects of the layers that it lacks.
    objects: Vec<StoredLayer>,
}

impl History {
    fn of(catalog: &Catalog, url: &str) -> Result<Self> {
        let mut disks = Vec::new();
        for disk in catalog.disks()? {
            let known = catalog.persistence(disk.record.id)?;
            let known = known.filter(|known| known.store == url && known.generation > 0);
            disks.extend(known.map(|known| (disk, known)));
        }
        let mut objects = Vec::new();
        for id in catalog.layers_in(url)? {
            if layer::state(catalog.root(), id) != State::Sealed {
                objects.extend(
                    catalog
                        .origins(id, url)?
                        .into_iter()
                        .take(1)
                        .map(|origin| origin.object),
                );
            }
        }
        Ok(Self {
            generations: catalog.generations_in(url)?,
            disks,
            objects,
        })
    }

    /// Whether there is none, or the store shows some of it.
    fn allows(&self, store: &dyn Store) -> Result<bool> {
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
        for (disk, known) in &self.disks {
            let is_known =
                |it: &Manifest| Some(it.id) == known.snapshot || it.writer == Some(disk.record.id);
            match names::slot(store, &disk.name, known.generation)? {
                Slot::Live(manifest) if is_known(&manifest) => return Ok(true),
                Slot::Removed => return Ok(true),
                Slot::Live(_) | Slot::Empty => {}
            }
        }
        Ok(self.generations.is_empty() && self.objects.is_empty() && self.disks.is_empty())
    }
}
