//! Decides from a scan what to mark and what to delete, and does it in the order that keeps other hosts safe.

use std::time::{Duration, SystemTime};

use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Context, Result};

use super::grace::has_grace_passed;
use super::report::Collected;
use super::requests::Requests;
use super::scan::{Objects, Scan};
use super::used::Used;
use crate::repository::marks::Mark;
use crate::repository::names::GenerationRef;
use crate::repository::table::Table;
use crate::store::{Store, Unfinished, keys};

/// No hold covers the upload of a small object such as a manifest, so it gets this long, however short the grace period.
const SMALL_UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

/// What one collection is going to do.
pub struct Plan {
    used: Used,
    listed: Objects,
    /// The keys of the objects that need another mark than they have.
    to_mark: Table<String, Mark>,
    /// The objects that have been unused for the whole grace period, with their lengths.
    to_delete: Table<String, u64>,
    abandoned_uploads: Vec<Unfinished>,
    /// It counts what is planned, less what has been spared since.
    report: Collected,
}

impl Plan {
    /// Plans to delete what has been unused for `grace`.
    pub fn new(store: &dyn Store, mut scan: Scan, grace: Duration) -> Result<Self> {
        scan.uploads
            .retain(|upload| is_abandoned(upload, &scan.used, grace));
        let mut report = Collected {
            store: store.address().url.clone(),
            deleted_layers: 0,
            freed_bytes: 0,
            waiting_layers: 0,
            waiting_bytes: 0,
            aborted_uploads: scan.uploads.len(),
            pruned_tombstones: 0,
            turned_back: scan.turned_back()?,
            holds: scan.holds,
            foreign: std::mem::take(&mut scan.objects.foreign),
            dry_run: true,
        };

        let mut to_mark = Table::new()?;
        let mut to_delete = Table::new()?;
        for batch in scan.objects.layers.batches() {
            for (key, bytes) in batch? {
                let unused_since = match scan.objects.marks.get(&key)? {
                    Some(mark) if mark.kind == Mark::Unused => Some(mark.written),
                    _ => None,
                };
                if scan.used.has_object(&key)? {
                    if unused_since.is_some() {
                        to_mark.insert(&key, &Mark::InUse)?;
                    }
                    continue;
                }

                if unused_since.is_none() {
                    to_mark.insert(&key, &Mark::Unused)?;
                }
                if has_grace_passed(unused_since.unwrap_or_else(SystemTime::now), grace) {
                    to_delete.insert(&key, &bytes)?;
                    report.deleted_layers += 1;
                    report.freed_bytes += bytes;
                } else {
                    report.waiting_layers += 1;
                    report.waiting_bytes += bytes;
                }
            }
        }

        Ok(Self {
            used: scan.used,
            listed: scan.objects,
            to_mark,
            to_delete,
            abandoned_uploads: scan.uploads,
            report,
        })
    }

    /// Says what the plan would do.
    pub fn into_dry_run(self) -> Collected {
        self.report
    }

    /// Marks, checks again what is in use, and deletes. The result holds only if no request has failed.
    ///
    /// `confirm_store` runs between the last list and the first deletion. It must fail unless this is still the right
    /// store, since one that was unmounted for a while has shown no manifests, which must not pass for having none.
    pub fn execute(
        mut self,
        requests: &Requests<'_>,
        confirm_store: impl FnOnce() -> Result<()>,
    ) -> Result<Collected> {
        self.write_marks(requests)?;
        if self.report.deleted_layers > 0 {
            // All three lists are needed, in this order and after the marks. The module's documentation says why.
            self.used.add_holds(requests.store)?;
            self.used.add_manifests(requests.store, requests.progress)?;
            self.used.add_holds(requests.store)?;
        }

        confirm_store()?;
        self.delete_objects(requests)?;
        self.delete_auxiliary_objects(requests)?;
        self.delete_orphaned_marks(requests)?;
        self.abort_uploads(requests)?;
        Ok(Collected {
            dry_run: false,
            ..self.report
        })
    }

    fn write_marks(&mut self, requests: &Requests<'_>) -> Result<()> {
        let store = requests.store;
        requests
            .progress
            .count("marking layers", self.to_mark.count()?);
        for batch in self.to_mark.batches() {
            let batch = batch?;
            let unmarked = requests.try_each(&batch, |(key, mark)| {
                mark.write(store, key)
                    .context(|| format!("cannot mark {}", store.url_of(key)))
            })?;
            // A push may still come to rely on an object that has no mark.
            for (key, _) in unmarked {
                self.to_delete.remove(key)?;
            }
            requests.progress.advance(batch.len() as u64)?;
        }
        Ok(())
    }

    /// Spares each object that some host has come to use since the scan.
    fn delete_objects(&mut self, requests: &Requests<'_>) -> Result<()> {
        requests
            .progress
            .count("deleting layers", self.to_delete.count()?);
        for batch in self.to_delete.batches() {
            let batch = batch?;
            let mut unused = Vec::new();
            for (key, bytes) in &batch {
                if self.used.has_object(key)? {
                    self.report.deleted_layers -= 1;
                    self.report.freed_bytes -= bytes;
                } else {
                    unused.push(key.clone());
                }
            }

            // The mark goes last: a push that found the object without it would rely on the object.
            let left = requests.delete(&unused)?;
            let deleted = unused.iter().filter(|key| !left.contains(key.as_str()));
            let marks: Vec<String> = deleted.map(|key| keys::mark(key)).collect();
            requests.delete(&marks)?;
            requests.progress.advance(batch.len() as u64)?;
        }
        Ok(())
    }

    /// Deletes the pointers and the hints of generations that are gone, and the listings of layers that are gone.
    fn delete_auxiliary_objects(&self, requests: &Requests<'_>) -> Result<()> {
        let listed = &self.listed.auxiliary;
        requests
            .progress
            .count("checking pointers and hints", listed.count()?);
        let mut unused = Table::new()?;
        for batch in listed.batches() {
            for (key, ()) in batch? {
                if !self.is_auxiliary_used(&key)? {
                    unused.insert(&key, &())?;
                }
                requests.progress.advance(1)?;
            }
        }
        delete_all(requests, "deleting pointers and hints", &unused)
    }

    fn is_auxiliary_used(&self, key: &str) -> Result<bool> {
        if let Some(generation) = GenerationRef::of_pointer(key) {
            self.used.has_generation(&generation)
        } else if let Some(snapshot) = keys::parse_hints(key) {
            self.used.has_snapshot(snapshot)
        } else if let Some(layer) = keys::parse_listing(key) {
            self.used.has_layer(layer)
        } else {
            Ok(true)
        }
    }

    /// Deletes the marks whose objects were gone before the scan.
    fn delete_orphaned_marks(&self, requests: &Requests<'_>) -> Result<()> {
        let mut orphaned = Table::new()?;
        for batch in self.listed.marks.batches() {
            for (object_key, _) in batch? {
                if !self.listed.layers.contains(&object_key)? {
                    orphaned.insert(&keys::mark(&object_key), &())?;
                }
            }
        }
        delete_all(requests, "deleting marks", &orphaned)
    }

    fn abort_uploads(&self, requests: &Requests<'_>) -> Result<()> {
        let store = requests.store;
        requests.try_each(&self.abandoned_uploads, |upload| {
            store
                .abort(upload)
                .context(|| format!("cannot abort the upload of {}", store.url_of(&upload.key)))
        })?;
        Ok(())
    }
}

fn delete_all(requests: &Requests<'_>, stage: &str, keys: &Table<String>) -> Result<()> {
    requests.progress.count(stage, keys.count()?);
    for batch in keys.batches() {
        let batch: Vec<String> = batch?.into_iter().map(|(key, ())| key).collect();
        requests.delete(&batch)?;
        requests.progress.advance(batch.len() as u64)?;
    }
    Ok(())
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
