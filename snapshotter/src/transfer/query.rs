//! Answers questions about the names in a store.

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, NameFilter};
use snapblk_cache::model::name::Name;
use snapblk_cache::space::usage::Usage;

use super::identity;
use super::work::Work;
use crate::repository::inventory::{self, StoredGeneration, Unreadable};
use crate::repository::names::{self, Newest};
use crate::repository::{usage, walk};

/// How far a name has come in the store.
#[derive(Debug, Serialize, Deserialize)]
pub struct NameStatus {
    /// Its newest generation, if it has any.
    pub newest: Option<Entry>,
    /// The last number that it has used, or 0.
    pub last_generation: u64,
}

impl From<Newest> for NameStatus {
    fn from(newest: Newest) -> Self {
        Self {
            newest: newest.manifest.map(|manifest| manifest.entry()),
            last_generation: newest.last_generation,
        }
    }
}

/// Finds the newest generation of a name.
pub fn look_up(work: &Work<'_>, name: &Name) -> Result<NameStatus> {
    let store = &*work.store()?;
    let newest = identity::confirm_during(&work.catalog, store, || names::newest(store, name))?;
    Ok(newest.into())
}

/// Describes to `visit` every generation of the names that start with `prefix`.
pub fn list(
    work: &Work<'_>,
    prefix: &str,
    visit: impl FnMut(StoredGeneration) -> Result<()>,
) -> Result<Unreadable> {
    let store = &*work.store()?;
    let live = identity::confirm_during(&work.catalog, store, || {
        walk::live_generations(store, prefix, work.progress)
    })?;
    inventory::describe(store, &live, work.progress, visit)
}

/// Finds the space that some generations use.
pub fn measure(work: &Work<'_>, filter: &NameFilter) -> Result<Usage> {
    let store = &*work.store()?;
    identity::confirm_during(&work.catalog, store, || {
        usage::measure(store, work.progress, |entry| Ok(filter.matches(entry)))
    })
}
