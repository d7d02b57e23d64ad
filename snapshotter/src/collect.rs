//! `gc --remote`: deletes the objects that no generation and no hold names, beside any number of other hosts.
//!
//! An object goes in three steps. It is marked, which makes every later push upload a copy of its own. Once the
//! mark is older than the grace period, the holds, the manifests, and the holds again are listed: a push that
//! missed the mark shows in the first list or has its manifest in the second, and a restore that saw a manifest
//! which the second lacks shows in the third. Only then is the object deleted, and last its mark. A mark is
//! never taken back, since another `gc` may be about to act on it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use snapblk_cache::id::{HoldId, LayerId, RecordId};
use snapblk_cache::name::Name;
use snapblk_cache::{Code, Context, Result};

use crate::job::{Collected, HoldReport};
use crate::parallel::{self, REQUEST_THREADS};
use crate::process::Work;
use crate::store::{Listed, Store, keys};
use crate::{hold, names, remove};

/// What a mark holds while its object is in use after all. Emptying it starts the grace period afresh.
const IN_USE: &[u8] = b"in use\n";
/// How many manifests are in memory at a time.
const MANIFEST_BATCH: usize = 1024;

pub fn collect(
    work: &mut Work<'_>,
    grace: Duration,
    drop_holds: &[HoldId],
    dry_run: bool,
) -> Result<Collected> {
    let store = &*work.store()?;
    store.check_exists()?;
    if !dry_run {
        // One that cannot be dropped, perhaps from another store, is reported like any other.
        let _ = hold::release(&work.catalog, &work.stores);
        each(store, "drop", &Vec::from_iter(drop_holds.iter().map(|&id| keys::hold(id))), |key| {
            store.delete(key)
        })?;
    }
    work.progress.stage("listing", 0);
    // Each is listed before whatever may explain it: an object is older than its mark, and a hold or a manifest
    // is older than the upload, the object, the pointer or the hints that it keeps.
    let list = |prefix| names::list(store, prefix, usize::MAX);
    let uploads =
        store.unfinished().context(|| format!("cannot list the uploads in {}", store.address().url))?;
    let (marks, objects, pointers, hints) =
        (list(keys::MARKS)?, list(keys::LAYERS)?, list(keys::POINTERS)?, list(keys::HINTS)?);
    let mut used = Used { ignored: drop_holds, ..Used::default() };
    let holds = used.add_holds(store)?;
    let expired = used.add_manifests(store, true)?;
    if !dry_run {
        remove::bury(
            work,
            store,
            &Vec::from_iter(expired.iter().map(|entry| (entry.name.clone(), entry.generation.unwrap_or(0)))),
        )?;
    }

    let is_ripe = |since: SystemTime| grace.is_zero() || since.elapsed().is_ok_and(|age| age >= grace);
    let mut marks: HashMap<String, Listed> =
        marks.into_iter().map(|mark| (keys::marked(&mark.key), mark)).collect();
    let (mut to_mark, mut in_use, mut ripe, mut waiting) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for object in objects.iter().filter(|object| keys::parse_layer(&object.key).is_some()) {
        let unused_since = marks.remove(&object.key).filter(|mark| mark.bytes == 0).map(|mark| mark.modified);
        if used.has(&object.key) {
            in_use.extend(unused_since.map(|_| object.key.clone()));
            continue;
        }
        to_mark.extend(unused_since.is_none().then(|| keys::mark(&object.key)));
        if is_ripe(unused_since.unwrap_or_else(SystemTime::now)) { &mut ripe } else { &mut waiting }
            .push(object);
    }
    let is_held = |key: &str| {
        key.split('/').nth(1).and_then(|id| id.parse().ok()).is_some_and(|id| used.held.contains(&id))
    };
    // A small object's upload takes a moment and has no hold, so it gets time whatever the grace.
    let is_over =
        |key: &str, started| if key.starts_with(keys::LAYERS) { !is_held(key) } else { is_old(started) };
    let abandoned: Vec<_> = uploads
        .iter()
        .filter(|upload| is_ripe(upload.started) && is_over(&upload.key, upload.started))
        .collect();

    if !dry_run {
        work.progress.stage("collecting", 0);
        each(store, "write", &to_mark, |key| store.put(key, &[]))?;
        each(store, "mark", &in_use, |key| mark_in_use(store, key))?;
        if !ripe.is_empty() {
            used.add_holds(store)?;
            used.add_manifests(store, false)?;
            used.add_holds(store)?;
            ripe.retain(|object| !used.has(&object.key));
        }
        let doomed: Vec<String> = ripe.iter().map(|object| object.key.clone()).collect();
        each(store, "delete", &doomed, |key| {
            store.delete(key).and_then(|()| store.delete(&keys::mark(key)))
        })?;
        let strays = used.strays(&pointers, &hints).chain(marks.into_values().map(|mark| mark.key));
        each(store, "delete", &Vec::from_iter(strays), |key| store.delete(key))?;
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
        dry_run,
    })
}

/// Keeps every later push from relying on an object, and does not start its grace period.
pub fn mark_in_use(store: &dyn Store, key: &str) -> Result<()> {
    store.put(&keys::mark(key), IN_USE)
}

fn is_old(started: SystemTime) -> bool {
    started.elapsed().is_ok_and(|age| age > Duration::from_secs(600))
}

fn each(
    store: &dyn Store,
    verb: &str,
    keys: &[String],
    act: impl Fn(&str) -> Result<()> + Sync,
) -> Result<()> {
    let act = |(): &mut (), key: &String| act(key).context(|| format!("cannot {verb} {}", store.url_of(key)));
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
    generations: HashSet<(Name, u64)>,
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
    fn add_manifests(
        &mut self,
        store: &dyn Store,
        expire: bool,
    ) -> Result<Vec<snapblk_cache::catalog::Entry>> {
        let (mut places, mut expired) = (names::generations(store, "")?, Vec::new());
        // A manifest never changes, so one look at each is enough.
        places.retain(|place| !self.generations.contains(place));
        for batch in places.chunks(MANIFEST_BATCH) {
            let manifests = names::get_all(store, batch);
            let is_damaged = manifests.as_ref().is_err_and(|error| error.code == Code::Corrupt);
            let remedy = if is_damaged { " (remove it with \"snapblk rm --remote\")" } else { "" };
            let doing =
                || format!("stopping, since a manifest that cannot be read may name anything{remedy}");
            for manifest in manifests.context(doing)? {
                if expire && manifest.entry().record.has_expired() {
                    expired.push(manifest.entry());
                    continue;
                }
                self.named.extend(manifest.layers().map(|layer| layer.key.clone()));
                self.snapshots.insert(manifest.id);
                self.generations.insert((manifest.name, manifest.generation));
            }
        }
        Ok(expired)
    }

    /// The pointers and hints of generations that are gone.
    fn strays<'a>(
        &'a self,
        pointers: &'a [Listed],
        hints: &'a [Listed],
    ) -> impl Iterator<Item = String> + 'a {
        let is_stray_pointer =
            |key: &str| keys::parse_pointer(key).is_some_and(|place| !self.generations.contains(&place));
        let are_stray_hints = |key: &str| {
            let snapshot = key[keys::HINTS.len()..].split('.').next().unwrap_or_default();
            snapshot.parse().is_ok_and(|id| !self.snapshots.contains(&id))
        };
        let pointers = pointers.iter().filter(move |pointer| is_stray_pointer(&pointer.key));
        pointers
            .chain(hints.iter().filter(move |hints| are_stray_hints(&hints.key)))
            .map(|stray| stray.key.clone())
    }
}
