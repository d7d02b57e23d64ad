//! This host's holds: writing them, sharing them between disks, and releasing them once nothing needs them.
//!
//! A hold keeps `gc` from deleting some layers in a store (see [`holds`]). It goes through these states:
//!
//! 1. It is *pending* while the process that wrote it checks that it came in time. A push's hold goes no further.
//! 2. It is *confirmed* once that check has passed. Any disk on this host may then rely on it.
//! 3. It is *released* when no process has its lock, and no record lacks any of its layers.
//!
//! The catalog has a hold from before the store gets it until after the store has lost it.

use std::os::fd::{AsFd, BorrowedFd};

use snapblk_cache::catalog::{Catalog, Edit, Hold, StoredLayer};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::medium;
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::id::{HoldId, LayerId};
use snapblk_cache::space::safety::{self, Need, Safety};
use snapblk_cache::{Context, Error, Result};

use super::{identity, origins};
use crate::repository::holds::{self, HoldObject, MAX_LAYERS_PER_HOLD};

use crate::store::{Created, Store, Stores};

/// The store does not let us write. A host that only restores can go on without holds.
pub struct WriteDenied {
    pub reason: Error,
}

impl From<WriteDenied> for Error {
    fn from(denied: WriteDenied) -> Self {
        denied.reason
    }
}

/// What a write gives if the store allows it.
pub type IfAllowed<T> = std::result::Result<T, WriteDenied>;

/// A hold that is in its store, and is not confirmed.
pub struct PendingHold {
    record: Hold,
    /// Nobody releases the hold while this is open.
    lock: Lock,
    object: HoldObject,
}

impl PendingHold {
    pub fn id(&self) -> HoldId {
        self.record.id
    }

    /// The hold stays for as long as any process has this open.
    pub fn lock(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    /// Creates the hold a second time, and returns whether the store has refused that, as it should.
    pub fn store_honours_conditions(&self, store: &dyn Store) -> Result<bool> {
        let was_overwritten = self.object.create(store)?.allowed()?;
        Ok(!was_overwritten)
    }

    /// Lets any disk on this host rely on the hold, and returns the lock to keep until one does.
    pub fn confirm(mut self, catalog: &Catalog) -> Result<Lock> {
        self.record.confirmed = true;
        catalog.edit(|edit| edit.set_hold(&self.record))?;
        Ok(self.lock)
    }

    /// Deletes the hold. If that fails, the catalog keeps it, and [`release`] tries again later.
    pub fn release(self, catalog: &Catalog, store: &dyn Store) {
        if holds::delete(store, self.record.id).is_ok() {
            // If this fails, `release` only deletes the hold a second time.
            let _ = forget(catalog, self.record.id);
        }
    }
}

/// Writes a hold on every copy of these layers.
pub fn write(
    catalog: &Catalog,
    store: &dyn Store,
    layers: Vec<LayerId>,
) -> Result<IfAllowed<PendingHold>> {
    let record = Hold {
        id: HoldId::random(),
        store: store.address().clone(),
        layers,
        confirmed: false,
    };
    let object = HoldObject::new(record.id, catalog.root().path(), &record.layers)?;
    let lock = Lock::wait_shared(&catalog.root().hold_lock(record.id))?;

    // The catalog goes first, so that no hold reaches the store that this host does not know to release.
    catalog.edit(|edit| edit.set_hold(&record))?;
    if let Created::Denied(reason) = object.create(store)? {
        forget(catalog, record.id)?;
        return Ok(Err(WriteDenied { reason }));
    }
    Ok(Ok(PendingHold {
        record,
        lock,
        object,
    }))
}

/// Makes a pending hold cover these layers in place of its own. The caller has its lock.
///
/// The catalog does not change, since nothing relies on the layers of a hold that is not confirmed.
pub fn rewrite(catalog: &Catalog, store: &dyn Store, id: HoldId, layers: &[LayerId]) -> Result<()> {
    HoldObject::new(id, catalog.root().path(), layers)?.replace(store)
}

/// Writes and confirms as many holds as these layers need, and returns their locks.
pub fn keep(
    catalog: &Catalog,
    store: &dyn Store,
    layers: &[LayerId],
) -> Result<IfAllowed<Vec<Lock>>> {
    let mut locks = Vec::new();
    for chunk in layers.chunks(MAX_LAYERS_PER_HOLD) {
        match write(catalog, store, chunk.to_vec())? {
            Ok(pending) => locks.push(pending.confirm(catalog)?),
            Err(denied) => return Ok(Err(denied)),
        }
    }
    Ok(Ok(locks))
}

/// Takes out of `layers` those that a confirmed hold covers, and returns the locks that keep such holds.
pub fn share_existing(catalog: &Catalog, layers: &mut Vec<LayerId>) -> Result<Vec<Lock>> {
    let mut locks = Vec::new();
    for hold in catalog.holds()? {
        if !layers.iter().any(|&layer| hold.protects(layer)) {
            continue;
        }
        let lock = Lock::wait_shared(&catalog.root().hold_lock(hold.id))?;
        // It may have been released before we had its lock.
        if catalog.is_hold_confirmed(hold.id)? {
            layers.retain(|layer| !hold.layers.contains(layer));
            locks.push(lock);
        }
    }
    Ok(locks)
}

/// Returns the lock of a confirmed hold on a layer, if the store shows that it has one.
pub fn find_in_store(catalog: &Catalog, store: &dyn Store, layer: LayerId) -> Result<Option<Lock>> {
    for hold in catalog.holds()? {
        if hold.protects(layer) && hold.store.url == store.address().url {
            let lock = Lock::wait_shared(&catalog.root().hold_lock(hold.id))?;
            if catalog.is_hold_confirmed(hold.id)? && holds::exists(store, hold.id)? {
                return Ok(Some(lock));
            }
        }
    }
    Ok(None)
}

/// Releases this host's holds that no process and no record needs. One failure does not stop the others.
pub fn release(catalog: &Catalog, stores: &Stores) -> Result<()> {
    for_each_hold(catalog, |hold| release_if_unneeded(catalog, stores, hold))
}

fn release_if_unneeded(catalog: &Catalog, stores: &Stores, hold: &Hold) -> Result<()> {
    let Some(_lock) = Lock::try_take(&catalog.root().hold_lock(hold.id))? else {
        return Ok(());
    };
    if is_needed(catalog, hold)? {
        return Ok(());
    }
    let is_withdrawn = catalog.edit_to_free(|edit| withdraw_if_unneeded(catalog, edit, hold))?;
    if !is_withdrawn {
        return Ok(());
    }

    // A sealed layer needs no hold, but its seal survives a power cut only once its folder has been synced.
    for &id in &hold.layers {
        if_present(medium::sync_folder(&catalog.root().layer(id)))?;
    }

    let store = &*stores.at(&hold.store)?;
    identity::confirm(catalog, store)
        .context(|| format!("cannot drop {}", holds::url(store, hold.id)))?;
    holds::delete(store, hold.id)?;
    forget(catalog, hold.id)
}

/// Takes back a hold's confirmation unless a record needs the hold, and returns whether it did.
///
/// The check and the change are one transaction, so a disk that comes to need the hold either keeps it or sees it go.
fn withdraw_if_unneeded(catalog: &Catalog, edit: &Edit<'_>, hold: &Hold) -> Result<bool> {
    if is_needed(catalog, hold)? {
        return Ok(false);
    }
    edit.set_hold(&Hold {
        confirmed: false,
        ..hold.clone()
    })?;
    Ok(true)
}

/// Writes again each hold that this host needs and its store lacks. One failure does not stop the others.
///
/// A hold can go missing because a copy of this root has the same holds, and releases them when it is done with them.
pub fn renew(catalog: &Catalog, stores: &Stores) -> Result<()> {
    for_each_hold(catalog, |hold| renew_if_needed(catalog, stores, hold))
}

fn renew_if_needed(catalog: &Catalog, stores: &Stores, hold: &Hold) -> Result<()> {
    let _lock = Lock::wait_shared(&catalog.root().hold_lock(hold.id))?;
    if !is_needed(catalog, hold)? {
        return Ok(());
    }

    let store = &*stores.at(&hold.store)?;
    let exists = identity::confirm_during(catalog, store, || holds::exists(store, hold.id))?;
    if !exists {
        let object = HoldObject::new(hold.id, catalog.root().path(), &hold.layers)?;
        // A host that may not write to the store goes on without the hold.
        let _created = object.create(store)?;
    }
    Ok(())
}

/// Releases the holds that nothing needs, and writes those that are lacking. A step that fails does not
/// stop the next.
pub fn tend(catalog: &Catalog, stores: &Stores) -> Result<()> {
    let released = release(catalog, stores);
    let renewed = renew(catalog, stores);
    write_missing(catalog, stores)?;
    released.and(renewed)
}

/// Writes the holds that could not be written when their disks started, in every store that still has
/// the layers. One store's failure does not stop the others.
fn write_missing(catalog: &Catalog, stores: &Stores) -> Result<()> {
    let mut outcome = Ok(());
    for group in origins::by_store(safety::unheld_origins(catalog)?) {
        let result = stores.at(&group.address).and_then(|store| {
            identity::confirm(catalog, &*store)?;
            keep_existing(catalog, &*store, &group.objects)
        });
        // A host that may not write to the store goes on without a hold.
        outcome = outcome.and(result.map(drop));
    }
    outcome
}

/// Like [`keep`], for those of some objects that the store still has, even if archived or damaged. A hold on one
/// that has gone would make its layer count as stored.
pub fn keep_existing(
    catalog: &Catalog,
    store: &dyn Store,
    objects: &[StoredLayer],
) -> Result<IfAllowed<Vec<Lock>>> {
    let mut layers = Vec::new();
    for object in objects {
        if !layers.contains(&object.id) && store.length(&object.key)?.is_some() {
            layers.push(object.id);
        }
    }
    keep(catalog, store, &layers)
}

/// Runs `action` on every hold in the catalog, even after a failure, and returns the first error.
fn for_each_hold(catalog: &Catalog, action: impl Fn(&Hold) -> Result<()>) -> Result<()> {
    let mut outcome = Ok(());
    for hold in catalog.holds()? {
        let result = action(&hold);
        if outcome.is_ok() {
            outcome = result;
        }
    }
    outcome
}

/// Whether the hold is confirmed, and covers a layer that a record requires and that is not yet sealed here.
fn is_needed(catalog: &Catalog, hold: &Hold) -> Result<bool> {
    // `hold.confirmed` may be out of date, since the hold was listed before it was locked.
    if !catalog.is_hold_confirmed(hold.id)? {
        return Ok(false);
    }
    for &id in &hold.layers {
        let is_sealed = layer::state(catalog.root(), id) == State::Sealed;
        if !is_sealed && Safety::of(catalog, id)?.need == Need::Required {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Removes this host's traces of a hold that its store does not have.
fn forget(catalog: &Catalog, id: HoldId) -> Result<()> {
    catalog.edit_to_free(|edit| edit.remove_hold(id))?;
    // A lock file that stays is empty, and no other hold will have its name.
    let _ = std::fs::remove_file(catalog.root().hold_lock(id));
    Ok(())
}
