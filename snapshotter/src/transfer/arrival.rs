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
use crate::repository::names::{self, Newest};
use crate::repository::{leases, resumes};
use crate::store::Store;

/// Leaves the marker of a resume, and finds out what the store says of the name.
#[derive(Debug, Serialize, Deserialize)]
pub struct Arrive {
    /// The name.
    pub name: Name,
    /// The disk that is to run it.
    pub disk: RecordId,
}

/// What a host that resumes a name has found.
#[derive(Debug, Serialize, Deserialize)]
pub struct Arrived {
    /// The length of the name's lease, if it has one.
    pub lease: Option<Length>,
    /// A disk that has changes of its own does not need this, so it may fail by itself.
    pub status: Result<NameStatus>,
}

pub fn arrive(work: &Work<'_>, request: &Arrive) -> Result<Arrived> {
    let (lease, newest) = mark_and_look(work, &*work.store()?, request)?;
    Ok(Arrived {
        lease,
        status: newest.map(NameStatus::from),
    })
}

/// All of this takes no more round trips than finding the newest generation does.
pub fn mark_and_look(
    work: &Work<'_>,
    store: &dyn Store,
    request: &Arrive,
) -> Result<(Option<Length>, Result<Newest>)> {
    let name = &request.name;
    let look = || {
        parallel::join(
            || leases::setting(store, name),
            || names::newest(store, name),
        )
    };
    let mark = || -> Result<()> {
        identity::confirm(&work.catalog, store)?;
        // A host that may not write to the store can still resume, though nobody will know.
        let _ = resumes::write(store, name, request.disk);
        Ok(())
    };
    let ((lease, newest), marked) = parallel::join(look, mark);
    marked?;
    Ok((lease?, newest))
}
