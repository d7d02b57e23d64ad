//! Tries what `doctor` wants to know of a store, on holds that name nothing.

use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::config::Config;

use crate::jobs::Probed;
use crate::repository::names;
use crate::store::{Store, keys};
use crate::transfer::hold::{self, Held};
use crate::transfer::identity;

/// So many random keys come out in order by chance once in 720 times.
const PROBES: usize = 6;

pub fn probe(catalog: &Catalog, store: &dyn Store) -> Result<Probed> {
    identity::confirm_beside(catalog, store, || names::list(store, keys::HOLDS, 1))?;
    let mut holds = Vec::new();
    let probed = probe_with(catalog, store, &mut holds);
    holds.into_iter().for_each(|held| held.end(catalog, store));
    probed
}

fn probe_with(catalog: &Catalog, store: &dyn Store, holds: &mut Vec<Held>) -> Result<Probed> {
    for _ in 0..PROBES {
        match hold::write(catalog, store, Vec::new())? {
            Ok(held) => holds.push(held),
            Err(denial) => return Ok(Probed::ReadOnly(denial.message)),
        }
    }
    Ok(Probed::Writable {
        honours_conditions: holds[0].store_honours_conditions(store)?,
        may_overwrite: Config::load(catalog.root())?
            .settings_of(&store.address().url)
            .allow_overwrites,
        sorts_lists: names::list(store, keys::HOLDS, usize::MAX)?
            .is_sorted_by_key(|listed| listed.key.clone()),
    })
}
