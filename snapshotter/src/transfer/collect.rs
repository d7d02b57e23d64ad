//! `gc --remote`: deletes the objects that no generation and no hold names, beside any number of other hosts.
//!
//! An object goes in three steps. It is marked, which makes every later push upload a copy of its own. Once the
//! mark is older than the grace period, the holds, the manifests, and the holds again are listed: a push that
//! missed the mark shows in the first list or has its manifest in the second, and a restore that saw a manifest
//! which the second lacks shows in the third. Only then is the object deleted, and last its mark. A mark is
//! never taken back, since another `gc` may be about to act on it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::{HoldId, LayerId, RecordId};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};

use crate::jobs::{Collected, HoldReport, TurnedBack};
use crate::parallel::{self, REQUEST_THREADS};
use crate::repository::marks::Mark;
use crate::repository::names;
use crate::store::{Listed, Store, keys};
use crate::transfer::work::Work;
use crate::transfer::{hold, identity, remove};

/// How many manifests are in memory at a time.
const MANIFEST_BATCH: usize = 1024;

pub fn collect(
    work: &mut Work<'_>,
    grace: Duration,
    drop_holds: &[HoldId],
    dry_run: bool,
) -> Result<Collected> {
    let store = &*work.store()?;
    identity::confirm(&work.catalog, store)?;
    if !dry_run {
        // One that cannot be dropped, perhaps from another store, is reported like any other.
        let _ = hold::release(&work.catalog, &work.stores);
        let _ = hold::renew(&work.catalog, &work.stores);
        each(
            store,
            "drop",
            &Vec::from_iter(drop_holds.iter().map(|&id| keys::hold(id))),
            |key| store.delete(key),
        )?;
    }
    work.progress.stage("listing", 0);
    // Each is listed before whatever may explain it: an object is older than its mark, and a hold or a manifest
    // is older than the upload, the object, the pointer or the hints that it keeps.
    let list = |prefix| names::list(store, prefix, usize::MAX);
    let uploads = store
        .unfinished()
        .context(|| format!("cannot list the uploads in {}", store.address().url))?;
    let (marks, objects, pointers, hints) = (
        list(keys::MARKS)?,
        list(keys::LAYERS)?,
        list(keys::POINTERS)?,
        list(keys::HINTS)?,
    );
    let mut used = Used {
        ignored: drop_holds,
        ..Used::default()
    };
    let holds = used.add_holds(store)?;
    let expired = used.add_manifests(store, true)?;
    let turned_back = used.turned_back(&expired);
    let foreign = foreign_keys(&objects, &marks, &pointers, &hints);
    if !dry_run {
        remove::bury(
            work,
            store,
            &Vec::from_iter(
                expired
                    .iter()
                    .map(|entry| (entry.name.clone(), entry.generation.unwrap_or(0))),
            ),
        )?;
    }

    let is_ripe =
        |since: SystemTime| grace.is_zero() || since.elapsed().is_ok_and(|age| age >= grace);
    let mut marks: HashMap<String, Listed> = marks
        .into_iter()
        .filter_map(|mark| Some((keys::parse_mark(&mark.key)?, mark)))
        .collect();
    let (mut to_mark, mut in_use, mut ripe, mut waiting) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for object in objects
        .iter()
        .filter(|object| keys::parse_layer(&object.key).is_some())
    {
        let mark = marks
            .remove(&object.key)
            .filter(|mark| Mark::of_length(mark.bytes) == Mark::Unused);
        let unused_since = mark.map(|mark| mark.modified);
        if used.has(&object.key) {
            in_use.extend(unused_since.map(|_| object.key.clone()));
            continue;
        }
        to_mark.extend(unused_since.is_none().then(|| object.key.clone()));
        if is_ripe(unused_since.unwrap_or_else(SystemTime::now)) {
            &mut ripe
        } else {
            &mut waiting
        }
        .push(object);
    }
    let is_held = |key: &str| {
        key.split('/')
            .nth(1)
            .and_then(|id| id.parse().ok())
            .is_some_and(|id| used.held.contains(&id))
    };
    // A small object's upload takes a moment and has no hold, so it gets time whatever the grace.
    let is_over = |key: &str, started| {
        if key.starts_with(keys::LAYERS) {
            !is_held(key)
        } else {
            is_old(started)
        }
    };
    let abandoned: Vec<_> = uploads
        .iter()
        .filter(|upload| is_ripe(upload.started) && is_over(&upload.key, upload.started))
        .collect();

    if !dry_run {
        work.progress.stage("collecting", 0);
        each(store, "mark", &to_mark, |key| {
            Mark::Unused.write(store, key)
        })?;
        each(store, "mark", &in_use, |key| Mark::InUse.write(store, key))?;
        if !ripe.is_empty() {
            used.add_holds(store)?;
            used.add_manifests(store, false)?;
            used.add_holds(store)?;
            ripe.retain(|object| !used.has(&object.key));
        }
        // A store that was unmounted for a while has shown no manifests, which must not pass for having none.
        identity::confirm(&work.catalog, store)?;
        let doomed: Vec<String> = ripe.iter().map(|object| object.key.clone()).collect();
        each(store, "delete", &doomed, |key| {
            store
                .delete(key)
                .and_then(|()| store.delete(&keys::mark(key)))
        })?;
        let strays = used
            .strays(&pointers, &hints)
            .chain(marks.into_values().map(|mark| mark.key));
        each(store, "delete", &Vec::from_iter(strays), |key| {
            store.delete(key)
        })?;
        for upload in &abandoned {
            store
                .abort(upload)
                .context(|| format!("cannot abort the upload of {}", store.url_of(&upload.key)))?;
        }
    }
    let bytes = |objects: &[&Listed]| objects.iter().map(|object| object.bytes).sum();
    Ok(Collected {
        store: store.address().url.clone(),
        expired,
        deleted_layers: ripe.len(),
        freed_bytes: bytes(&ripe),
        waiting_layers: waiting.len(),
        waiting_bytes: bytes(&waiting),
        aborted_uploads: abandoned.len(),
        holds,
        turned_back,
        foreign,
        dry_run,
    })
}

/// The keys in our folders that snapblk cannot have written. They are never touched.
fn foreign_keys(
    objects: &[Listed],
    marks: &[Listed],
    pointers: &[Listed],
    hints: &[Listed],
) -> Vec<String> {
    let objects = objects
        .iter()
        .filter(|it| keys::parse_layer(&it.key).is_none());
    let marks = marks
        .iter()
        .filter(|it| keys::parse_mark(&it.key).is_none());
    let pointers = pointers
        .iter()
        .filter(|it| keys::parse_pointer(&it.key).is_none());
    let hints = hints
        .iter()
        .filter(|it| keys::parse_hints(&it.key).is_none());
    objects
        .chain(marks)
        .chain(pointers)
        .chain(hints)
        .map(|it| it.key.clone())
        .collect()
}

fn is_old(started: SystemTime) -> bool {
    started
        .elapsed()
        .is_ok_and(|age| age > Duration::from_secs(600))
}

fn each(
    store: &dyn Store,
    verb: &str,
    keys: &[String],
    act: impl Fn(&str) -> Result<()> + Sync,
) -> Result<()> {
    let act = |(): &mut (), key: &String| {
        act(key).context(|| format!("cannot {verb} {}", store.url_of(key)))
    };
    parallel::map(REQUEST_THREADS, keys, act).map(drop)
}

/// Everything that any look has found to be in use.
#[derive(Default)]
struct Used<'a> {
    /// Holds that were dropped, or in a dry run, would have been.
    ignored: &'a [HoldId],
    held: HashSet<LayerId>,
    named: HashSet<String>,
    snapshots: HashSet<RecordId>,
    generations: BTreeSet<(Name, u64)>,
}

impl Used<'_> {
    fn has(&self, key: &str) -> bool {
        self.named.contains(key) || keys::parse_layer(key).is_some_and(|id| self.held.contains(&id))
    }

    fn add_holds(&mut self, store: &dyn Store) -> Result<Vec<HoldReport>> {
        let mut holds = hold::list(store)
            .context(|| "stopping, since the hold may name anything (drop it with --drop-hold)")?;
        holds.retain(|hold| !self.ignored.contains(&hold.id));
        self.held.extend(holds.iter().flat_map(|hold| &hold.layers));
        Ok(holds)
    }

    /// With `expire`, leaves out the generations whose time is up, and returns them.
    fn add_manifests(&mut self, store: &dyn Store, expire: bool) -> Result<Vec<Entry>> {
        let (mut places, mut expired) = (names::generations(store, "")?, Vec::new());
        // A manifest never changes, so one look at each is enough.
        places.retain(|place| !self.generations.contains(place));
        for batch in places.chunks(MANIFEST_BATCH) {
            let manifests = names::get_all(store, batch);
            let is_damaged = manifests
                .as_ref()
                .is_err_and(|error| error.code == Code::Corrupt);
            let remedy = if is_damaged {
                " (remove it with \"snapblk rm --remote\")"
            } else {
                ""
            };
            let doing = || {
                format!("stopping, since a manifest that cannot be read may name anything{remedy}")
            };
            for manifest in manifests.context(doing)? {
                if expire && manifest.entry().record.has_expired() {
                    expired.push(manifest.entry());
                    continue;
                }
                self.named
                    .extend(manifest.layers().map(|layer| layer.key.clone()));
                self.snapshots.insert(manifest.id);
                self.generations
                    .insert((manifest.name, manifest.generation));
            }
        }
        Ok(expired)
    }

    /// The names whose newest generation is among `expired`, and which have an older one left.
    fn turned_back(&self, expired: &[Entry]) -> Vec<TurnedBack> {
        let mut newest_expired = BTreeMap::new();
        for entry in expired {
            let newest = newest_expired.entry(&entry.name).or_default();
            *newest = entry.generation.unwrap_or(0).max(*newest);
        }
        let turned_back = |(name, from_generation): (&Name, u64)| {
            let of_name = (name.clone(), 0)..=(name.clone(), u64::MAX);
            let &(_, to_generation) = self.generations.range(of_name).next_back()?;
            (to_generation < from_generation).then(|| TurnedBack {
                name: name.clone(),
                from_generation,
                to_generation,
            })
        };
        newest_expired.into_iter().filter_map(turned_back).collect()
    }

    /// The pointers and hints of generations that are gone.
    fn strays<'a>(
        &'a self,
        pointers: &'a [Listed],
        hints: &'a [Listed],
    ) -> impl Iterator<Item = String> + 'a {
        let is_stray_pointer = |key: &str| {
            keys::parse_pointer(key).is_some_and(|place| !self.generations.contains(&place))
        };
        let are_stray_hints =
            |key: &str| keys::parse_hints(key).is_some_and(|id| !self.snapshots.contains(&id));
        let pointers = pointers
            .iter()
            .filter(move |pointer| is_stray_pointer(&pointer.key));
        pointers
            .chain(
                hints
                    .iter()
                    .filter(move |hints| are_stray_hints(&hints.key)),
            )
            .map(|stray| stray.key.clone())
    }
}
