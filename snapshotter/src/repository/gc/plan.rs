//! Decides from a scan what to mark and what to delete, and does it in the order that keeps other hosts safe.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Context, Result};

use super::report::{Collected, TurnedBack};
use super::scan::Scan;
use super::used::Used;
use crate::parallel;
use crate::repository::holds::HoldReport;
use crate::repository::marks::Mark;
use crate::repository::names::GenerationRef;
use crate::store::{Listed, Store, Unfinished, keys};

/// No hold covers the upload of a small object such as a manifest, so it gets this long, however short the grace period.
const SMALL_UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

/// What one collection is going to do.
pub struct Plan {
    used: Used,
    objects: ObjectPlan,
    abandoned_uploads: Vec<Unfinished>,
    pointers: Vec<Listed>,
    hints: Vec<Listed>,
    listings: Vec<Listed>,

    // The rest is only for the report.
    holds: Vec<HoldReport>,
    expired: Vec<Entry>,
    turned_back: Vec<TurnedBack>,
    foreign_keys: Vec<String>,
}

impl Plan {
    /// Plans to delete what has been unused for `grace`.
    pub fn new(scan: Scan, grace: Duration) -> Self {
        let turned_back = scan.turned_back();
        let foreign_keys = scan.foreign_keys();
        let objects = ObjectPlan::new(scan.objects, scan.marks, &scan.used, grace);

        let mut abandoned_uploads = scan.uploads;
        abandoned_uploads.retain(|upload| is_abandoned(upload, &scan.used, grace));

        Self {
            used: scan.used,
            objects,
            abandoned_uploads,
            pointers: scan.pointers,
            hints: scan.hints,
            listings: scan.listings,
            holds: scan.holds,
            expired: scan.expired,
            turned_back,
            foreign_keys,
        }
    }

    /// Marks, checks again what is in use, and deletes.
    ///
    /// `confirm_store` runs between the last list and the first deletion. It must fail unless this is still the right
    /// store, since one that was unmounted for a while has shown no manifests, which must not pass for having none.
    pub fn execute(
        &mut self,
        store: &dyn Store,
        confirm_store: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        write_marks(store, &self.objects.to_mark_unused, Mark::Unused)?;
        write_marks(store, &self.objects.to_mark_in_use, Mark::InUse)?;
        self.spare_newly_used(store)?;

        confirm_store()?;
        self.delete_objects(store)?;
        self.delete_leftovers(store)?;
        self.abort_uploads(store)
    }

    /// Takes out of the plan each object that some host has come to use since the scan.
    fn spare_newly_used(&mut self, store: &dyn Store) -> Result<()> {
        if self.objects.to_delete.is_empty() {
            return Ok(());
        }
        // All three lists are needed, in this order and after the marks. The module's documentation says why.
        self.used.add_holds(store)?;
        self.used.add_manifests(store)?;
        self.used.add_holds(store)?;

        self.objects
            .to_delete
            .retain(|object| !self.used.has_object(&object.key));
        Ok(())
    }

    fn delete_objects(&self, store: &dyn Store) -> Result<()> {
        parallel::map_requests(&self.objects.to_delete, |object| {
            let doing = || format!("cannot delete {}", store.url_of(&object.key));
            // The mark goes last: a push that found the object without it would rely on the object.
            store.delete(&object.key).context(doing)?;
            store.delete(&keys::mark(&object.key)).context(doing)
        })?;
        Ok(())
    }

    /// Deletes the pointers and the hints of generations that are gone, and the listings and the marks of
    /// layers that are gone.
    fn delete_leftovers(&self, store: &dyn Store) -> Result<()> {
        let mut leftovers: Vec<&str> = Vec::new();
        for pointer in &self.pointers {
            if let Some(generation) = GenerationRef::of_pointer(&pointer.key)
                && !self.used.has_generation(&generation)
            {
                leftovers.push(&pointer.key);
            }
        }
        for hints in &self.hints {
            if let Some(snapshot) = keys::parse_hints(&hints.key)
                && !self.used.has_snapshot(snapshot)
            {
                leftovers.push(&hints.key);
            }
        }
        for listing in &self.listings {
            if let Some(layer) = keys::parse_listing(&listing.key)
                && !self.used.has_layer(layer)
            {
                leftovers.push(&listing.key);
            }
        }
        for mark in &self.objects.orphaned_marks {
            leftovers.push(&mark.key);
        }

        parallel::map_requests(&leftovers, |key| {
            store
                .delete(key)
                .context(|| format!("cannot delete {}", store.url_of(key)))
        })?;
        Ok(())
    }

    fn abort_uploads(&self, store: &dyn Store) -> Result<()> {
        for upload in &self.abandoned_uploads {
            store
                .abort(upload)
                .context(|| format!("cannot abort the upload of {}", store.url_of(&upload.key)))?;
        }
        Ok(())
    }

    /// Says what was done, or in a dry run, what would be.
    pub fn into_report(self, store: &dyn Store, dry_run: bool) -> Collected {
        Collected {
            store: store.address().url.clone(),
            expired: self.expired,
            deleted_layers: self.objects.to_delete.len(),
            freed_bytes: total_bytes(&self.objects.to_delete),
            waiting_layers: self.objects.waiting.len(),
            waiting_bytes: total_bytes(&self.objects.waiting),
            aborted_uploads: self.abandoned_uploads.len(),
            holds: self.holds,
            turned_back: self.turned_back,
            foreign: self.foreign_keys,
            dry_run,
        }
    }
}

/// What becomes of the layers' objects and of their marks.
#[derive(Default)]
struct ObjectPlan {
    /// The keys of the unused objects that are not yet marked so.
    to_mark_unused: Vec<String>,
    /// The keys of the objects that are marked as unused, and are in use after all.
    to_mark_in_use: Vec<String>,
    /// The objects that have been unused for the whole grace period.
    to_delete: Vec<Listed>,
    /// The other unused objects.
    waiting: Vec<Listed>,
    /// The marks whose objects are gone.
    orphaned_marks: Vec<Listed>,
}

impl ObjectPlan {
    fn new(objects: Vec<Listed>, marks: Vec<Listed>, used: &Used, grace: Duration) -> Self {
        let mut marks_by_object = HashMap::new();
        for mark in marks {
            if let Some(object_key) = keys::parse_mark(&mark.key) {
                marks_by_object.insert(object_key, mark);
            }
        }

        let mut plan = Self::default();
        for object in objects {
            let is_foreign = keys::parse_layer(&object.key).is_none();
            if is_foreign {
                continue;
            }
            let unused_since = match marks_by_object.remove(&object.key) {
                Some(mark) if Mark::of_length(mark.bytes) == Mark::Unused => Some(mark.modified),
                _ => None,
            };

            if used.has_object(&object.key) {
                if unused_since.is_some() {
                    plan.to_mark_in_use.push(object.key);
                }
                continue;
            }

            if unused_since.is_none() {
                plan.to_mark_unused.push(object.key.clone());
            }
            if has_grace_passed(unused_since.unwrap_or_else(SystemTime::now), grace) {
                plan.to_delete.push(object);
            } else {
                plan.waiting.push(object);
            }
        }
        plan.orphaned_marks = marks_by_object.into_values().collect();
        plan
    }
}

fn has_grace_passed(since: SystemTime, grace: Duration) -> bool {
    grace.is_zero() || since.elapsed().is_ok_and(|age| age >= grace)
}

/// Whether nobody is going to finish an upload.
fn is_abandoned(upload: &Unfinished, used: &Used, grace: Duration) -> bool {
    if !has_grace_passed(upload.started, grace) {
        return false;
    }
    if upload.key.starts_with(keys::LAYERS) {
        let is_held = layer_of(upload).is_some_and(|layer| used.is_held(layer));
        !is_held
    } else {
        let age = upload.started.elapsed();
        age.is_ok_and(|age| age > SMALL_UPLOAD_TIMEOUT)
    }
}

/// The layer in whose folder an upload lies. The rest of its key may be a temporary name.
fn layer_of(upload: &Unfinished) -> Option<LayerId> {
    let folder = upload.key.split('/').nth(1)?;
    folder.parse().ok()
}

fn write_marks(store: &dyn Store, object_keys: &[String], mark: Mark) -> Result<()> {
    parallel::map_requests(object_keys, |key| {
        mark.write(store, key)
            .context(|| format!("cannot mark {}", store.url_of(key)))
    })?;
    Ok(())
}

fn total_bytes(objects: &[Listed]) -> u64 {
    objects.iter().map(|object| object.bytes).sum()
}
