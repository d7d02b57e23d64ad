//! What a host tells the store and asks of it when it resumes a persistent disk.

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::Name;

use super::identity;
use super::query::NameStatus;
use super::work::Work;
use crate::parallel;
use crate::repository::leases;
use crate::repository::names::{self, Newest};
use crate::repository::resumes::{self, Marker};
use crate::store::Store;

/// Leaves the marker of a resume, and finds out what the store says of the name.
#[derive(Debug, Serialize, Deserialize)]
pub struct Arrive {
    /// The name.
    pub name: Name,
    /// The disk that is to run it.
    pub disk: RecordId,
    /// The generation that is most likely the newest, or 0.
    pub known_generation: u64,
}

/// What a host that resumes a name has found.
#[derive(Debug, Serialize, Deserialize)]
pub struct Arrived<T = NameStatus> {
    /// The length of the name's lease, if it has one.
    pub lease: Option<Length>,
    /// Whether the store now has this disk's marker.
    pub is_marked: bool,
    /// A disk that has changes of its own does not need this, so it may fail by itself.
    pub status: Result<T>,
}

pub fn arrive(work: &Work<'_>, request: &Arrive) -> Result<Arrived> {
    let arrived = mark_and_look(work, &*work.store()?, request)?;
    Ok(Arrived {
        lease: arrived.lease,
        is_marked: arrived.is_marked,
        status: arrived.status.map(NameStatus::from),
    })
}

/// All of this takes no more round trips than finding the newest generation does.
pub fn mark_and_look(
    work: &Work<'_>,
    store: &dyn Store,
    request: &Arrive,
) -> Result<Arrived<Newest>> {
    let name = &request.name;
    let look = || {
        parallel::join(
            || leases::setting(store, name),
            || names::newest_guessing(store, name, request.known_generation),
        )
    };
    let mark = || -> Result<bool> {
        let is_ours = |marker: Marker| marker.disk == request.disk;
        let read = || Ok(resumes::read(store, name).unwrap_or(None));
        let marker = identity::confirm_during(&work.catalog, store, read)?;
        // A host that may not write to the store can still resume, though nobody will know.
        Ok(marker.is_some_and(is_ours) || resumes::write(store, name, request.disk).is_ok())
    };
    let ((lease, status), is_marked) = parallel::join(look, mark);
    Ok(Arrived {
        is_marked: is_marked?,
        lease: lease?,
        status,
    })
}
