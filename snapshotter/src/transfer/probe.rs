//! Finds out for `doctor` what a store does with writes, by writing holds that name no layer.

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::config::Config;

use super::hold::{self, PendingHold};
use super::identity;
use super::work::Work;
use crate::repository::listing;
use crate::store::{Store, keys};

/// How many holds are written. A store that does not sort lists this many random keys in order once in 720 times.
const PROBE_HOLDS: usize = 6;

/// What a store that can be read does with writes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Probed {
    /// It accepts them.
    Writable {
        /// Whether it refuses to create an object that exists.
        honours_conditions: bool,
        /// Whether the settings let us push to it even if it does not.
        may_overwrite: bool,
        /// Whether it lists keys in order.
        sorts_lists: bool,
    },
    /// It refuses them all, with this message.
    ReadOnly(String),
}

/// Tests the command's store. Fails if it cannot even be listed.
pub fn probe(work: &Work<'_>) -> Result<Probed> {
    let store = &*work.store()?;
    let catalog = &work.catalog;
    identity::confirm_during(catalog, store, || listing::first(store, keys::HOLDS, 1))?;

    let mut written = Vec::new();
    let probed = probe_writes(catalog, store, &mut written);
    for hold in written {
        hold.release(catalog, store);
    }
    probed
}

/// Adds each hold to `written`, so that the caller can release them even after a failure.
fn probe_writes(
    catalog: &Catalog,
    store: &dyn Store,
    written: &mut Vec<PendingHold>,
) -> Result<Probed> {
    for _ in 0..PROBE_HOLDS {
        match hold::write(catalog, store, Vec::new())? {
            Ok(hold) => written.push(hold),
            Err(denied) => return Ok(Probed::ReadOnly(denied.reason.message)),
        }
    }

    let honours_conditions = written[0].store_honours_conditions(store)?;
    let settings = Config::load(catalog.root())?.settings_of(&store.address().url);
    let listed = listing::all(store, keys::HOLDS)?;
    Ok(Probed::Writable {
        honours_conditions,
        may_overwrite: settings.allow_overwrites,
        sorts_lists: listed.is_sorted_by_key(|object| &object.key),
    })
}
