//! The first look at a store: what it has, and what of that is in use.

use std::collections::BTreeMap;

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::HoldId;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Context, Result};

use super::report::TurnedBack;
use super::used::Used;
use crate::repository::holds::HoldReport;
use crate::repository::listing;
use crate::repository::names::GenerationRef;
use crate::store::{Listed, Store, Unfinished, keys};

/// All that a store had when it was listed.
pub struct Scan {
    pub(super) uploads: Vec<Unfinished>,
    pub(super) marks: Vec<Listed>,
    pub(super) objects: Vec<Listed>,
    pub(super) pointers: Vec<Listed>,
    pub(super) hints: Vec<Listed>,
    pub(super) listings: Vec<Listed>,
    pub(super) holds: Vec<HoldReport>,
    /// The generations that have expired. What they name does not count as used.
    pub(super) expired: Vec<Entry>,
    pub(super) used: Used,
}

impl Scan {
    /// Lists the store, and changes nothing in it. The holds in `dropped_holds` protect nothing.
    pub fn new(store: &dyn Store, dropped_holds: &[HoldId]) -> Result<Self> {
        // Each kind is listed before whatever may be the reason to keep it. An object is written before its mark, and a
        // hold or a manifest before the upload, the object, the pointer or the hints that it keeps. So if one list has
        // a key, a later list has the reason for it.
        let uploads = store
            .unfinished()
            .context(|| format!("cannot list the uploads in {}", store.address().url))?;
        let marks = listing::all(store, keys::MARKS)?;
        let objects = listing::all(store, keys::LAYERS)?;
        let pointers = listing::all(store, keys::POINTERS)?;
        let hints = listing::all(store, keys::HINTS)?;
        // An access policy that names only the older folders may keep us out. Nobody then writes listings either.
        let listings = listing::all(store, keys::LISTINGS).unwrap_or_default();

        let mut used = Used::ignoring(dropped_holds);
        let holds = used.add_holds(store)?;
        let expired = used.add_unexpired_manifests(store)?;

        Ok(Self {
            uploads,
            marks,
            objects,
            pointers,
            hints,
            listings,
            holds,
            expired,
            used,
        })
    }

    /// The generations that have expired. The caller removes them before it executes a plan.
    pub fn expired_generations(&self) -> Vec<GenerationRef> {
        self.expired.iter().map(GenerationRef::of_entry).collect()
    }

    /// The names whose newest generation has expired, and which have an older one left.
    pub(super) fn turned_back(&self) -> Vec<TurnedBack> {
        let mut newest_expired: BTreeMap<Name, u64> = BTreeMap::new();
        for generation in self.expired_generations() {
            let newest = newest_expired.entry(generation.name).or_default();
            *newest = generation.number.max(*newest);
        }

        let mut turned_back = Vec::new();
        for (name, from_generation) in newest_expired {
            if let Some(to_generation) = self.used.newest_generation(&name)
                && to_generation < from_generation
            {
                turned_back.push(TurnedBack {
                    name,
                    from_generation,
                    to_generation,
                });
            }
        }
        turned_back
    }

    /// The keys in our folders that snapblk cannot have written. They are never touched.
    pub(super) fn foreign_keys(&self) -> Vec<String> {
        [
            keys_that_fail(&self.objects, keys::parse_layer),
            keys_that_fail(&self.marks, keys::parse_mark),
            keys_that_fail(&self.pointers, keys::parse_pointer),
            keys_that_fail(&self.hints, keys::parse_hints),
            keys_that_fail(&self.listings, keys::parse_listing),
        ]
        .concat()
    }
}

/// The keys that `parse` does not accept.
fn keys_that_fail<T>(objects: &[Listed], parse: fn(&str) -> Option<T>) -> Vec<String> {
    objects
        .iter()
        .filter(|object| parse(&object.key).is_none())
        .map(|object| object.key.clone())
        .collect()
}
