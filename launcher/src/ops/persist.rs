//! Pushing a disk under its own name, and keeping a persistent one in step with its store.

use std::time::Duration;

use snapblk_backend::control::{self, Access};
use snapblk_cache::catalog::{Entry, Kind, Persistence, Policy, Record, Standing};
use snapblk_cache::id::RecordId;
use snapblk_cache::layer::Layer;
use snapblk_cache::limits::MAX_NAME_BYTES;
use snapblk_cache::lock::Lock;
use snapblk_cache::merge::WANTED_LAYERS;
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::root::RunFile;
use snapblk_cache::{Code, Error, Result};
use snapblk_snapshotter::job::{self, Job, Publication, Pushed, Succession};

use super::restore::{self, Base};
use super::{merge, revert, snapshot, snapshotter, stack};
use crate::host::Host;

pub fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

pub fn standing(host: &Host, name: &Name) -> Result<job::Standing> {
    snapshotter::run(host, Job::Standing { name: name.clone() }, None)
}

/// Pushes what a disk holds now: under `other_name`, or else as the next generation of its own.
///
/// `policy` beats the one that a persistent disk was created with.
pub fn push(host: &Host, disk: &Entry, other_name: Option<Name>, policy: Policy) -> Result<Pushed> {
    let id = disk.record.id;
    let _pushing = Lock::wait(&host.root().run_file(id, RunFile::PushLock))?;
    let Some(known) =
        host.catalog.persistence(id)?.filter(|_| other_name.as_ref().is_none_or(|name| *name == disk.name))
    else {
        let (snapshot, _layers) = capture(host, disk, None)?;
        let succession = if other_name.is_some() { Succession::Next } else { Succession::First };
        return publish(
            host,
            disk,
            &snapshot,
            other_name.unwrap_or_else(|| disk.name.clone()),
            succession,
            None,
        );
    };
    let host = &host.at_store(&known.store)?;
    let (snapshot, _layers) = capture(host, disk, Some(&known))?;
    let generations =
        known.snapshot.map(|last| host.catalog.generations(last)).transpose()?.unwrap_or_default();
    let last = generations.iter().find(|last| last.store == known.store && last.name == disk.name.as_str());
    let last = last
        .map(|last| {
            host.catalog.get(&Reference::Generation(disk.name.clone(), last.generation), &known.store)
        })
        .transpose()?;
    let keep = policy.or(known.policy).keep;
    let pushed = match last.filter(|last| last.record.fingerprint() == snapshot.fingerprint()) {
        // Another host may have removed the name, and then this may be the last copy.
        Some(entry) if standing(host, &disk.name)?.newest.is_some_and(|newest| follows(&newest, &entry)) => {
            Ok(Pushed { entry, store: known.store.clone(), uploaded_layers: 0, uploaded_bytes: 0 })
        }
        _ => publish(host, disk, &snapshot, disk.name.clone(), Succession::After(known.generation), keep),
    };
    match pushed {
        Ok(pushed) => note_pushed(host, id, &snapshot, &pushed.entry, Standing::Clean).map(|()| pushed),
        Err(error) if error.code == Code::Diverged => {
            let saved =
                publish(host, disk, &snapshot, saved_name(disk, known.generation)?, Succession::Next, keep)?
                    .entry;
            note_pushed(host, id, &snapshot, &saved, Standing::Diverged)?;
            let (name, saved_json) = (&disk.name, serde_json::to_value(&saved).ok().map(Box::new));
            let message = format!(
                "{error}; this host's version is saved as \"{saved}\". Take theirs with \"snapblk revert {name} \
                 {name}@latest\", or first make this one the newest with \"snapblk push {saved} --as {name}\""
            );
            Err(Error { saved: saved_json, ..Code::Diverged.error(message) })
        }
        Err(error) => Err(error),
    }
}

/// Whether a name's newest generation is this one, or has taken its place.
fn follows(newest: &Entry, ours: &Entry) -> bool {
    newest.generation > ours.generation || newest.record.id == ours.record.id
}

/// Seals what the disk holds, and returns it as a snapshot that has no name yet, with its layers locked.
///
/// They stay in the disk's stack, so a push that fails or is killed leaves nothing to tidy or to remember.
fn capture(host: &Host, disk: &Entry, known: Option<&Persistence>) -> Result<(Record, Vec<Layer>)> {
    let _editing = Lock::edit(host.root(), disk.record.id)?;
    let mut record = host.catalog.reload(disk.record.id)?;
    let changed_bytes = stack::cut(host, &mut record)?;
    // A sandbox gains a layer each time that it runs, and its server may never live long enough to merge.
    if changed_bytes > 0
        && record.layers.len() > WANTED_LAYERS + 1
        && merge::shorten_now(host, &mut record).is_err()
    {
        record = host.catalog.reload(record.id)?;
    }
    let mut snapshot = Record::new(
        Kind::Snapshot,
        record.size_bytes,
        record.parent,
        record.layers[..record.layers.len() - 1].into(),
    );
    (snapshot.details, snapshot.vm) = (record.details.clone(), record.current_vm().cloned());
    snapshot.set_ttl(known.map_or(record.ttl(), |known| known.policy.ttl_ms.map(Duration::from_millis)));
    restore::lock(host, &snapshot).map(|layers| (snapshot, layers))
}

fn publish(
    host: &Host,
    disk: &Entry,
    snapshot: &Record,
    name: Name,
    succession: Succession,
    keep: Option<u64>,
) -> Result<Pushed> {
    snapshot::inherit_hints(host, snapshot, disk.record.id);
    let (snapshot, writer) = (Entry::local(disk.name.clone(), snapshot.clone()), Some(disk.record.id));
    snapshotter::run(host, Job::Push(Publication { snapshot, name, succession, writer, keep }), None)
}

/// Notes that `captured` is in the store as `pushed`. The disk gets `state` only if it holds nothing more.
fn note_pushed(host: &Host, id: RecordId, captured: &Record, pushed: &Entry, state: Standing) -> Result<()> {
    let _editing = Lock::edit(host.root(), id)?;
    let (access, mut disk) = (control::reach(host.root(), id)?, host.catalog.reload(id)?);
    let Some(mut known) = host.catalog.persistence(id)? else { return Ok(()) };
    // A disk that has diverged stays based on the generation that it left, so it is never taken for a stale copy.
    if let Some(generation) =
        pushed.generation.filter(|&own| state == Standing::Clean && own >= known.generation)
    {
        known = known.based_on(generation, &pushed.record);
    }
    if disk.parent == captured.parent {
        disk.parent = Some(pushed.record.id);
    }
    if pushed.record.id == captured.id {
        disk.details.expires.clone_from(&captured.details.expires);
    }
    let is_all =
        matches!(access, Access::Stopped(_)) && holds_only(host, &disk, Some(&pushed.record.fingerprint()))?;
    known.state = if is_all { state } else { Standing::Owed };
    host.catalog.edit(|edit| edit.update(&disk).and_then(|()| edit.set_persistence(id, &known)))
}

/// Puts a persistent disk that has no changes of its own on its name's newest generation.
pub fn catch_up(host: &Host, disk: Entry) -> Result<Entry> {
    let Some(known) = host.catalog.persistence(disk.record.id)? else { return Ok(disk) };
    // The catalog's word is not enough, since the disk is about to lose whatever else it holds.
    let is_unchanged = |record: &Record, is_stopped: bool| {
        Ok(is_stopped && holds_only(host, record, known.fingerprint.as_deref())?)
    };
    let editing = Lock::edit(host.root(), disk.record.id)?;
    let access = control::reach(host.root(), disk.record.id)?;
    if !is_unchanged(&host.catalog.reload(disk.record.id)?, matches!(access, Access::Stopped(_)))? {
        return Ok(disk);
    }
    drop((access, editing));
    let host = &host.at_store(&known.store)?;
    let newer = |standing: job::Standing| {
        let is_newer = standing.newest.is_some_and(|newest| newest.generation > Some(known.generation));
        is_newer.then(|| Base::find(host, &Reference::Latest(disk.name.clone()))).transpose()
    };
    match standing(host, &disk.name).and_then(newer) {
        Ok(None) => Ok(disk),
        Ok(Some(base)) => {
            tracing::info!("catching up with {}", base.entry);
            revert::revert_if(host, disk, &base, true, is_unchanged)
        }
        Err(error) if error.code == Code::Unavailable => {
            tracing::warn!("serving this host's copy, which may be stale: {error}");
            Ok(disk)
        }
        Err(error) => Err(error),
    }
}

/// Whether a disk is the snapshot with this fingerprint, under an empty overlay. The caller holds its writer lock.
fn holds_only(host: &Host, disk: &Record, fingerprint: Option<&str>) -> Result<bool> {
    Ok(fingerprint == Some(&disk.fingerprint()) && stack::is_unwritten(host, disk)?)
}

/// Where a disk that has left a generation is pushed: beside its name, under one that no other branch has.
fn saved_name(disk: &Entry, left: u64) -> Result<Name> {
    let (name, ending) =
        (disk.name.as_str(), format!(".diverged-{left}-{}", &disk.record.id.to_string()[..12]));
    format!("{}{ending}", name[..name.len().min(MAX_NAME_BYTES - ending.len())].trim_end_matches('/'))
        .try_into()
}
