//! What a host tells the store and asks of it when it resumes a persistent disk.

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::Name;
use snapblk_cache::model::persistence::Event;

use super::identity;
use super::query::NameStatus;
use super::work::Work;
use crate::parallel;
use crate::repository::{leases, names, resumes};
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
pub struct Arrived {
    /// The length of the name's lease, if it has one.
    pub lease: Option<Length>,
    /// Whether the store now has this disk's marker.
    pub is_marked: bool,
    /// A disk that has changes of its own does not need this, so it may fail by itself.
    pub status: Result<NameStatus>,
}

/// If the known generation is the newest, this takes one round trip.
pub fn arrive(work: &Work<'_>, request: &Arrive) -> Result<Arrived> {
    let store = &*work.store()?;
    let name = &request.name;
    let look = || {
        parallel::join(
            || leases::setting(store, name),
            || names::newest_guessing(store, name, request.known_generation),
        )
    };
    // A host that may not write to the store can still resume, though nobody will know.
    let mark = || resumes::write(store, name, request.disk).is_ok();

    identity::confirm_if_directory(&work.catalog, store)?;
    let (is_marked, (lease, newest)) =
        identity::confirm_during(&work.catalog, store, || Ok(parallel::join(mark, look)))?;
    Ok(Arrived {
        lease: lease?,
        is_marked,
        status: newest.map(NameStatus::from),
    })
}

/// Leaves the marker that a disk's resume could not, now that the disk has pushed.
pub fn make_up_marker(
    catalog: &Catalog,
    store: &dyn Store,
    name: &Name,
    disk: RecordId,
) -> Result<()> {
    let persistence = catalog.persistence(disk)?;
    if persistence.is_some_and(|known| known.lacks_marker)
        && resumes::write(store, name, disk).is_ok()
    {
        catalog.edit(|edit| edit.apply(disk, Event::Announced { is_marked: true }))?;
    }
    Ok(())
}
