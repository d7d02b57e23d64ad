//! The first look at a store: what it has, and what of that is in use.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use snapblk_cache::model::id::HoldId;
use snapblk_cache::{Code, Context, Result};

use super::grace::has_grace_passed;
use super::report::TurnedBack;
use super::tombstones::Tombstones;
use super::used::{Expired, Used};
use crate::progress::Progress;
use crate::repository::holds::HoldReport;
use crate::repository::listing;
use crate::repository::marks::Mark;
use crate::repository::table::Table;
use crate::repository::walk::{self, Generations};
use crate::store::{Listed, Store, Unfinished, keys};

/// The order of the folders among the foreign keys.
const REPORT_ORDER: [&str; 5] = [
    keys::LAYERS,
    keys::MARKS,
    keys::POINTERS,
    keys::HINTS,
    keys::LISTINGS,
];

/// All that a store had when it was listed.
pub struct Scan {
    pub(super) uploads: Vec<Unfinished>,
    pub(super) objects: Objects,
    pub(super) holds: Vec<HoldReport>,
    /// What these name does not count as used. The caller removes them before it executes a plan.
    pub expired: Expired,
    pub(super) used: Used,
}

/// The objects that are kept only while something uses them.
pub(super) struct Objects {
    /// The length of each layer's object, by its key.
    pub layers: Table<String, u64>,
    /// The marks, by the keys of their objects.
    pub marks: Table<String, ListedMark>,
    /// The keys of the pointers, the hints and the listings.
    pub auxiliary: Table<String>,
    /// The keys in our folders that snapblk cannot have written. They are never touched.
    pub foreign: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ListedMark {
    pub kind: Mark,
    pub written: SystemTime,
}

impl Scan {
    /// Lists the store, and changes nothing in it. The holds in `dropped_holds` protect nothing.
    ///
    /// If there is a `prune_after`, this also returns the tombstones that are at least so old.
    pub fn new(
        store: &dyn Store,
        dropped_holds: &[HoldId],
        prune_after: Option<Duration>,
        progress: &Progress,
    ) -> Result<(Self, Tombstones)> {
        // Each kind is listed before whatever may be the reason to keep it. An object is written before its mark, and a
        // hold or a manifest before the upload, the object, the pointer or the hints that it keeps. So if one list has
        // a key, a later list has the reason for it.
        progress.stage("listing uploads", 0);
        let uploads = store
            .unfinished()
            .context(|| format!("cannot list the uploads in {}", store.address().url))?;
        let objects = Objects::list(store, progress)?;

        let mut used = Used::ignoring(dropped_holds)?;
        let holds = used.add_holds(store)?;
        let mut live = Generations::new()?;
        let mut tombstones = Tombstones::new()?;
        walk::slots(store, "", progress, |slot| {
            if slot.is_live {
                live.insert(&slot.generation, &slot.written)?;
            } else if prune_after.is_some_and(|grace| has_grace_passed(slot.written, grace)) {
                tombstones.insert(&slot.generation, &())?;
            }
            Ok(())
        })?;
        let expired = used.add_unexpired(store, &live, progress)?;

        let scan = Self {
            uploads,
            objects,
            holds,
            expired,
            used,
        };
        Ok((scan, tombstones))
    }

    /// Counts the expired generations that the store still has as used, since they could not be removed.
    pub fn keep_unremoved(&mut self, store: &dyn Store, progress: &Progress) -> Result<()> {
        self.used.add_manifests(store, progress)
    }

    /// The names whose newest generation has expired, and which have an older one left.
    pub(super) fn turned_back(&self) -> Result<Vec<TurnedBack>> {
        let mut turned_back = Vec::new();
        for batch in self.expired.batches() {
            for (generation, _) in batch? {
                if let Some(to_generation) = self.used.newest_generation(&generation.name)?
                    && to_generation < generation.number
                    && self.expired.highest_number(&generation.name)? == Some(generation.number)
                {
                    turned_back.push(TurnedBack {
                        name: generation.name,
                        from_generation: generation.number,
                        to_generation,
                    });
                }
            }
        }
        Ok(turned_back)
    }
}

impl Objects {
    fn list(store: &dyn Store, progress: &Progress) -> Result<Self> {
        let mut objects = Self {
            layers: Table::new()?,
            marks: Table::new()?,
            auxiliary: Table::new()?,
            foreign: Vec::new(),
        };
        for folder in [keys::MARKS, keys::LAYERS, keys::POINTERS, keys::HINTS] {
            listing::for_each(store, folder, progress, |object| objects.add(object))?;
        }
        // An access policy that names only the older folders may keep us out. Nobody then writes listings either.
        let listed = listing::for_each(store, keys::LISTINGS, progress, |object| {
            objects.add(object)
        });
        if let Err(error) = listed
            && error.code != Code::Unavailable
        {
            return Err(error);
        }
        objects.foreign.sort_by_cached_key(|key| {
            let folder = REPORT_ORDER
                .iter()
                .position(|folder| key.starts_with(folder));
            (folder, key.clone())
        });
        Ok(objects)
    }

    fn add(&mut self, object: Listed) -> Result<()> {
        let key = object.key;
        if keys::parse_layer(&key).is_some() {
            return self.layers.insert(&key, &object.bytes);
        }
        if let Some(marked_key) = keys::parse_mark(&key) {
            let mark = ListedMark {
                kind: Mark::of_length(object.bytes),
                written: object.modified,
            };
            return self.marks.insert(&marked_key, &mark);
        }

        let is_auxiliary = keys::parse_pointer(&key).is_some()
            || keys::parse_hints(&key).is_some()
            || keys::parse_listing(&key).is_some();
        if is_auxiliary {
            return self.auxiliary.insert(&key, &());
        }
        self.foreign.push(key);
        Ok(())
    }
}
