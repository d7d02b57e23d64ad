//! Keeps a push from publishing under a name that another host is running.
//!
//! A leased name takes a manifest only from the holder of its lease. Any other name takes none from a server that has
//! died, if another host has resumed the name since.

use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::identity::new_holder;
use snapblk_cache::model::lease::{Holder, Length};
use snapblk_cache::model::persistence::Event;
use snapblk_cache::{Code, Error, Result};

use super::request::Push;
use crate::repository::{leases, resumes};
use crate::store::Store;

/// Why a push may publish.
pub enum Admission {
    /// The name has no lease, or the disk's own server holds it.
    Standing,
    /// The push has taken the lease for itself, as this epoch.
    Borrowed(u64),
}

impl Admission {
    /// Releases a lease that the push has taken.
    pub fn end(self, store: &dyn Store, request: &Push) {
        if let Self::Borrowed(epoch) = self
            && let Err(error) = leases::follow(store, &request.name, epoch, None)
        {
            tracing::warn!("the next host to run it will wait for its lease: {error}");
        }
    }
}

/// Has a persistent disk remember that its name is leased, so that its next server takes the lease whatever happens.
pub fn remember_lease(catalog: &Catalog, request: &Push, lease: Option<Length>) -> Result<()> {
    if let (Some(length), Some(disk)) = (lease, request.own_disk())
        && catalog
            .persistence(disk)?
            .is_some_and(|known| known.lease.is_none())
    {
        let name = &request.name;
        tracing::warn!("\"{name}\" has been given a lease, which only its next server will obey");
        catalog.edit(|edit| edit.apply(disk, Event::Leased(length)))?;
    }
    Ok(())
}

/// Fails if [`begin`] would now, so that a push need not upload anything first. `lease` is the name's setting.
pub fn check(
    catalog: &Catalog,
    store: &dyn Store,
    request: &Push,
    lease: Option<Length>,
) -> Result<()> {
    if let Some(length) = lease {
        free_epoch(store, request, &holder_for(catalog, request, length)?)?;
    }
    Ok(())
}

/// Call this after the name has been listed, and before the manifest is written. A host that takes the lease later
/// then fences the very number that the push has chosen, or sees its manifest.
pub fn begin(
    catalog: &Catalog,
    store: &dyn Store,
    request: &Push,
    lease: Option<Length>,
) -> Result<Admission> {
    let Some(length) = lease else {
        if request.yields_to_resume {
            check_not_resumed(store, request)?;
        }
        return Ok(Admission::Standing);
    };

    let holder = holder_for(catalog, request, length)?;
    let Some(epoch) = free_epoch(store, request, &holder)? else {
        return Ok(Admission::Standing);
    };
    if !leases::follow(store, &request.name, epoch, Some(&holder))? {
        let name = &request.name;
        let message = format!("another host has just taken the lease of \"{name}\"; try again");
        return Err(Code::Busy.error(message));
    }
    Ok(Admission::Borrowed(epoch + 1))
}

/// Whether the disk may publish the number after one that it knows to be the last, without taking a lease for that.
pub fn is_standing(catalog: &Catalog, store: &dyn Store, request: &Push) -> Result<bool> {
    let Some(length) = leases::setting(store, &request.name)? else {
        return Ok(true);
    };
    let holder = holder_for(catalog, request, length)?;
    Ok(free_epoch(store, request, &holder)?.is_none())
}

fn holder_for(catalog: &Catalog, request: &Push, length: Length) -> Result<Holder> {
    Ok(new_holder(catalog.root(), request.own_disk(), length)?)
}

/// The epoch to follow if nobody holds the lease, or `None` if our own disk does.
fn free_epoch(store: &dyn Store, request: &Push, ours: &Holder) -> Result<Option<u64>> {
    if !request.knows_leases {
        let name = &request.name;
        let message =
            format!("\"{name}\" is leased, and this server is of a release that has no leases");
        return Err(refusal(request, ours, message));
    }
    let seen = leases::look(store, &request.name)?;
    let Some(holder) = seen.holder else {
        return Ok(Some(seen.epoch));
    };
    if holder.has_same_disk(ours) {
        return Ok(None);
    }

    let message = format!("{holder} holds the lease of \"{}\"", request.name);
    // A holder without a disk, or this disk before a reboot, has not run the sandbox anywhere else.
    if holder.disk.is_none() || holder.disk == ours.disk {
        return Err(Code::Busy.error(message));
    }
    Err(refusal(request, ours, message))
}

/// A persistent disk has diverged, and is saved under another name. Any other push can be tried again.
fn refusal(request: &Push, ours: &Holder, message: String) -> Error {
    match ours.disk {
        Some(_) => Code::Diverged.error(message),
        None => Code::Busy.error(format!("{message}; stop \"{}\" there first", request.name)),
    }
}

fn check_not_resumed(store: &dyn Store, request: &Push) -> Result<()> {
    let host = match resumes::read(store, &request.name) {
        Ok(Some(marker)) if Some(marker.disk) != request.writer => {
            format!("host {:?}", marker.host)
        }
        Ok(_) => return Ok(()),
        // We wrote ours whole, so a marker that is damaged is most likely not that.
        Err(error) if error.code == Code::Corrupt => "another host".into(),
        Err(error) => return Err(error),
    };
    let name = &request.name;
    Err(Code::Diverged.error(format!(
        "{host} has resumed \"{name}\" since this host ran it"
    )))
}
