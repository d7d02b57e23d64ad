//! Holds: objects that keep `gc` from the layers which a host is uploading or still lacks.
//!
//! A hold protects an object only from a `gc` that has yet to look at the holds for the last time. So after
//! writing one, a push checks that its objects are unmarked and exist, and a restore reads its manifest again.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Catalog, Hold, timestamp};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::{HoldId, LayerId};
use snapblk_cache::space::safety::{Need, Safety};
use snapblk_cache::{Code, Context, Error, Result};

use crate::jobs::HoldReport;
use crate::parallel::{self, REQUEST_THREADS};
use crate::repository::names;
use crate::store::{Created, Store, Stores, keys};
use crate::transfer::identity;

const MAX_HOLD_BYTES: u64 = 64 << 10;
/// So many IDs fit in that, beside the longest path.
const MAX_HELD_LAYERS: usize = 1024;

#[derive(Serialize, Deserialize)]
struct Object {
    #[serde(flatten)]
    format: JsonHeader,
    host: String,
    root: String,
    created: String,
    layers: Vec<LayerId>,
}

/// A hold that is in its store, and that nobody drops while `lock` is open.
pub struct Held {
    pub hold: Hold,
    pub lock: Lock,
    bytes: Vec<u8>,
}

/// Writes a hold on every copy of these layers. The inner error says that we may not write to the store.
pub fn write(
    catalog: &Catalog,
    store: &dyn Store,
    layers: Vec<LayerId>,
) -> Result<std::result::Result<Held, Error>> {
    let hold = Hold {
        id: HoldId::random(),
        store: store.address().clone(),
        layers,
        confirmed: false,
    };
    let bytes = encode(catalog, &hold)?;
    let (lock, key) = (
        Lock::share(&catalog.root().hold_lock(hold.id))?,
        keys::hold(hold.id),
    );
    // Noted first, so that no hold reaches the store that this host does not know to drop.
    catalog.edit(|edit| edit.set_hold(&hold))?;
    let doing = || format!("cannot write {}", store.url_of(&key));
    match store.create(&key, &bytes).context(doing)? {
        Created::Denied(error) => forget(catalog, hold.id).map(|()| Err(error).context(doing)),
        Created::Yes | Created::Taken => Ok(Ok(Held { hold, lock, bytes })),
    }
}

fn encode(catalog: &Catalog, hold: &Hold) -> std::io::Result<Vec<u8>> {
    let object = Object {
        format: format::HOLD.json_header(),
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        root: catalog.root().path().display().to_string(),
        created: timestamp(SystemTime::now()),
        layers: hold.layers.clone(),
    };
    Ok(serde_json::to_vec_pretty(&object)?)
}

/// Writes and confirms holds on any number of layers, and returns their locks. The inner error is as for [`write`].
pub fn keep(
    catalog: &Catalog,
    store: &dyn Store,
    layers: &[LayerId],
) -> Result<std::result::Result<Vec<Lock>, Error>> {
    let mut locks = Vec::new();
    for some in layers.chunks(MAX_HELD_LAYERS) {
        match write(catalog, store, some.into())? {
            Ok(held) => locks.push(held.confirm(catalog)?),
            Err(denial) => return Ok(Err(denial)),
        }
    }
    Ok(Ok(locks))
}

impl Held {
    /// Whether the store refuses to create an object that exists.
    pub fn store_honours_conditions(&self, store: &dyn Store) -> Result<bool> {
        Ok(!store
            .create(&keys::hold(self.hold.id), &self.bytes)?
            .allowed()?)
    }

    /// Lets any disk on this host rely on it, and returns the lock to keep until one does.
    pub fn confirm(self, catalog: &Catalog) -> Result<Lock> {
        catalog
            .edit(|edit| {
                edit.set_hold(&Hold {
                    confirmed: true,
                    ..self.hold
                })
            })
            .map(|()| self.lock)
    }

    /// Drops a hold that was never confirmed. If that fails, [`release`] tries again later.
    pub fn end(self, catalog: &Catalog, store: &dyn Store) {
        let _ = store
            .delete(&keys::hold(self.hold.id))
            .and_then(|()| forget(catalog, self.hold.id));
    }
}

/// Takes out of `layers` those that a confirmed hold covers, and returns the locks that keep such holds.
pub fn share_existing(catalog: &Catalog, layers: &mut Vec<LayerId>) -> Result<Vec<Lock>> {
    let mut locks = Vec::new();
    for Hold {
        id,
        layers: held,
        confirmed,
        ..
    } in catalog.holds()?
    {
        if confirmed && layers.iter().any(|layer| held.contains(layer)) {
            let lock = Lock::share(&catalog.root().hold_lock(id))?;
            if catalog
                .holds()?
                .iter()
                .any(|hold| hold.id == id && hold.confirmed)
            {
                layers.retain(|layer| !held.contains(layer));
                locks.push(lock);
            }
        }
    }
    Ok(locks)
}

/// Drops this host's holds that no process and no record needs. One failure does not stop the others.
pub fn release(catalog: &Catalog, stores: &Stores) -> Result<()> {
    let release = |hold: &Hold| {
        let Some(_lock) = Lock::try_take(&catalog.root().hold_lock(hold.id))? else {
            return Ok(());
        };
        let is_needed = || is_needed(catalog, hold);
        // In one transaction, so that a disk which comes to need the hold either keeps it or sees it go.
        let withdraw = |edit: &snapblk_cache::catalog::Edit<'_>| match is_needed()? {
            true => Ok(false),
            false => edit
                .set_hold(&Hold {
                    confirmed: false,
                    ..hold.clone()
                })
                .map(|()| true),
        };
        if is_needed()? || !catalog.edit_to_free(withdraw)? {
            return Ok(());
        }
        // A seal counts only once the name of its extent list is durable.
        let sync = |&id: &LayerId| {
            snapblk_cache::model::error::if_present(snapblk_cache::host::medium::sync_folder(
                &catalog.root().layer(id),
            ))
        };
        hold.layers.iter().try_for_each(|id| sync(id).map(drop))?;
        let (store, key) = (stores.at(&hold.store)?, keys::hold(hold.id));
        identity::confirm(catalog, &*store)
            .and_then(|()| store.delete(&key))
            .context(|| format!("cannot drop {}", store.url_of(&key)))?;
        forget(catalog, hold.id)
    };
    let results: Vec<Result<()>> = catalog.holds()?.iter().map(release).collect();
    results.into_iter().collect()
}

fn is_needed(catalog: &Catalog, hold: &Hold) -> Result<bool> {
    // It may have been confirmed since it was listed.
    if !catalog
        .holds()?
        .iter()
        .any(|now| now.id == hold.id && now.confirmed)
    {
        return Ok(false);
    }
    for &id in hold
        .layers
        .iter()
        .filter(|&&id| layer::state(catalog.root(), id) != State::Sealed)
    {
        if Safety::of(catalog, id)?.need == Need::Required {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Writes again each hold that this host needs and its store lacks. A copy of this root has the same holds, and
/// drops them when it is done with them. One failure does not stop the others.
pub fn renew(catalog: &Catalog, stores: &Stores) -> Result<()> {
    let renew = |hold: &Hold| {
        let _lock = Lock::share(&catalog.root().hold_lock(hold.id))?;
        if !is_needed(catalog, hold)? {
            return Ok(());
        }
        let (store, key) = (&*stores.at(&hold.store)?, keys::hold(hold.id));
        if identity::confirm_beside(catalog, store, || store.length(&key))?.is_none() {
            store
                .create(&key, &encode(catalog, hold)?)
                .context(|| format!("cannot write {}", store.url_of(&key)))?;
        }
        Ok(())
    };
    let results: Vec<Result<()>> = catalog.holds()?.iter().map(renew).collect();
    results.into_iter().collect()
}

fn forget(catalog: &Catalog, id: HoldId) -> Result<()> {
    catalog.edit_to_free(|edit| edit.remove_hold(id))?;
    let _ = std::fs::remove_file(catalog.root().hold_lock(id));
    Ok(())
}

/// Every hold in a store. One that cannot be read is an error, since it may name anything.
pub fn list(store: &dyn Store) -> Result<Vec<HoldReport>> {
    let read = |(): &mut (), listed: &crate::store::Listed| {
        let read = || {
            let id = keys::parse_hold(&listed.key)
                .ok_or_else(|| Code::Corrupt.error("it is no hold; remove it"))?;
            let Some(bytes) = store.get(&listed.key, MAX_HOLD_BYTES)? else {
                return Ok(None);
            };
            let Object {
                host,
                root,
                created,
                layers,
                ..
            } = format::HOLD.parse_json(&bytes, "the hold")?;
            Result::Ok(Some(HoldReport {
                id,
                host,
                root,
                created,
                layers,
            }))
        };
        read().context(|| format!("cannot read {}", store.url_of(&listed.key)))
    };
    let holds = parallel::map(
        REQUEST_THREADS,
        &names::list(store, keys::HOLDS, usize::MAX)?,
        read,
    )?;
    Ok(holds.into_iter().flatten().collect())
}
