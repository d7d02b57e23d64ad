//! Pushing a disk under its own name, and keeping a persistent one in step with its store.

use std::time::Duration;

use snapblk_backend::owner::control::{self, Access};
use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::merge::WANTED_LAYERS;
use snapblk_cache::layer::{self, Layer};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::limits::MAX_NAME_BYTES;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::{self, Event, Persistence, Policy, Standing};
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::{Code, Error, Result};
use snapblk_snapshotter::jobs::{self, Push, Pushed, Succession};

use super::commands::revert::{self, Target};
use super::restore::{self, Base};
use super::{merge, snapshot, snapshotter, stack};
use crate::engine::host::Host;

pub fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

pub fn standing(host: &Host, name: &Name) -> Result<jobs::NameStatus> {
    snapshotter::run(host, jobs::LookUp { name: name.clone() })
}

/// Pushes what a disk holds now: under `other_name`, or else as the next generation of its own.
pub fn push(host: &Host, disk: &Entry, other_name: Option<Name>) -> Result<Pushed> {
    let _pushing = Lock::wait(&host.root().run_file(disk.record.id, RunFile::PushLock))?;
    let is_own_name = other_name.as_ref().is_none_or(|name| *name == disk.name);
    let Some(known) = host
        .catalog
        .persistence(disk.record.id)?
        .filter(|_| is_own_name)
    else {
        let (snapshot, _layers) = capture(host, disk, None)?;
        let succession = if other_name.is_some() {
            Succession::Next
        } else {
            Succession::First
        };
        let name = other_name.unwrap_or_else(|| disk.name.clone());
        return publish(host, disk, &snapshot, name, succession, None);
    };
    let host = &host.at_store(&known.store)?;
    let (snapshot, _layers) = capture(host, disk, Some(&known))?;
    // A copy of a generation that others have followed has nothing to add, and has not diverged.
    if let Some(base) = base_of(host, disk, &known)?
        && base.record.fingerprint() == snapshot.fingerprint()
        && standing(host, &disk.name)?
            .newest
            .is_some_and(|newest| newest.generation > base.generation)
    {
        return note_unchanged(host, disk, &known).map(|()| nothing_new(host, base));
    }
    push_next(host, disk, &known, &snapshot, known.policy.keep)
}

/// Pushes a persistent disk if it holds anything but its base. Returns nothing for one that was never written, which
/// must not take its name from a host that has.
///
/// `policy` beats the one that the disk was created with.
pub fn push_changes(host: &Host, disk: &Entry, policy: Policy) -> Result<Option<Pushed>> {
    let _pushing = Lock::wait(&host.root().run_file(disk.record.id, RunFile::PushLock))?;
    let known = host.catalog.persistence(disk.record.id)?;
    let known = known.ok_or_else(|| Code::NotFound.error("it has been removed"))?;
    let host = &host.at_store(&known.store)?;
    let (snapshot, _layers) = capture(host, disk, Some(&known))?;
    if known.is_base(&snapshot.fingerprint()) {
        if known.snapshot.is_none() && !has_only_copy(host, &disk.record, &known)? {
            return note_unchanged(host, disk, &known).map(|()| None);
        }
        if let Some(base) = base_of(host, disk, &known)?
            && is_still_stored(host, &base)?
        {
            return note_unchanged(host, disk, &known).map(|()| Some(nothing_new(host, base)));
        }
    }
    push_next(host, disk, &known, &snapshot, policy.or(known.policy).keep).map(Some)
}

/// Whether a persistent disk is to be pushed, if nobody serves it.
pub fn owes_push(host: &Host, disk: &Record) -> Result<bool> {
    let Some(known) = host.catalog.persistence(disk.id)? else {
        return Ok(false);
    };
    Ok(known.state == Standing::Owed
        || known.state == Standing::Clean && has_only_copy(host, disk, &known)?)
}

/// Whether a disk was made afresh from a snapshot that has since been removed, and that no store has.
fn has_only_copy(host: &Host, disk: &Record, known: &Persistence) -> Result<bool> {
    if known.snapshot.is_some() {
        return Ok(false);
    }
    let disk = host.catalog.reload(disk.id)?;
    for id in host
        .catalog
        .exclusive_layers(disk.id)?
        .into_iter()
        .filter(|&id| id != disk.overlay())
    {
        let has_data = layer::allocated_bytes(host.root(), id) > 0;
        if has_data && Safety::of(&host.catalog, id)?.stored == Stored::Nowhere {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The generation of its own name that is a disk's base, if the store is not known to have lost it.
fn base_of(host: &Host, disk: &Entry, known: &Persistence) -> Result<Option<Entry>> {
    let Some(snapshot) = known.snapshot else {
        return Ok(None);
    };
    let Some(generation) = own_generation(host, disk, known, snapshot)? else {
        return Ok(None);
    };
    host.catalog.find(
        &Reference::Generation(disk.name.clone(), generation),
        &known.store,
    )
}

/// The highest generation of a disk's own name that a snapshot is known to be.
pub fn own_generation(
    host: &Host,
    disk: &Entry,
    known: &Persistence,
    snapshot: RecordId,
) -> Result<Option<u64>> {
    let all = host.catalog.generations(snapshot)?.into_iter();
    let own = all.filter(|own| own.store == known.store && own.name == disk.name.as_str());
    Ok(own.map(|own| own.generation).max())
}

/// Whether the store has this generation, or one that has taken its place. If another host has removed the name, or
/// an object is damaged, this host may have the last copy.
fn is_still_stored(host: &Host, base: &Entry) -> Result<bool> {
    let Some(newest) = standing(host, &base.name)?.newest else {
        return Ok(false);
    };
    if newest.generation > base.generation {
        return Ok(true);
    }
    for id in base.record.all_layers() {
        if Safety::preferring(&host.catalog, id, &host.store)?.stored == Stored::Nowhere {
            return Ok(false);
        }
    }
    Ok(newest.record.id == base.record.id)
}

fn nothing_new(host: &Host, base: Entry) -> Pushed {
    Pushed {
        entry: base,
        store: host.store.clone(),
        uploaded_layers: 0,
        uploaded_bytes: 0,
    }
}

/// Publishes the next generation of a persistent disk, or if another host has done so first, saves it beside that.
fn push_next(
    host: &Host,
    disk: &Entry,
    known: &Persistence,
    snapshot: &Record,
    keep: Option<u64>,
) -> Result<Pushed> {
    let name = &disk.name;
    let divergence = match publish(
        host,
        disk,
        snapshot,
        name.clone(),
        Succession::After(known.generation),
        keep,
    ) {
        Err(error) if error.code == Code::Diverged => error,
        Err(error) => return Err(error),
        Ok(pushed) => {
            let Entry {
                generation, record, ..
            } = &pushed.entry;
            let base = persistence::BaseGeneration {
                generation: generation.unwrap_or(0),
                snapshot: record.id,
                fingerprint: record.fingerprint(),
            };
            note_pushed(host, disk, snapshot, &pushed.entry, |is_at_rest| {
                Event::Pushed { base, is_at_rest }
            })?;
            return Ok(pushed);
        }
    };
    let saved = save(host, disk, known, snapshot, keep)?.entry;
    note_pushed(host, disk, snapshot, &saved, |is_at_rest| Event::Saved {
        name: saved.name.clone(),
        is_at_rest,
    })?;
    let message = format!(
        "{divergence}; this host's version is saved as \"{saved}\". Take theirs with \"snapblk revert {name} \
         {name}@latest\", or first make this one the newest with \"snapblk push {saved} --as {name}\""
    );
    Err(Error {
        saved: serde_json::to_value(&saved).ok().map(Box::new),
        ..Code::Diverged.error(message)
    })
}

/// Pushes a disk that has diverged under a name that no other branch has.
fn save(
    host: &Host,
    disk: &Entry,
    known: &Persistence,
    snapshot: &Record,
    keep: Option<u64>,
) -> Result<Pushed> {
    let usual = known
        .saved_as
        .clone()
        .map_or_else(|| saved_name(disk, known.generation, disk.record.id), Ok)?;
    match publish(host, disk, snapshot, usual, Succession::First, keep) {
        // A copy of this root has a disk with the same ID.
        Err(error) if error.code == Code::Exists => publish(
            host,
            disk,
            snapshot,
            saved_name(disk, known.generation, snapshot.id)?,
            Succession::First,
            keep,
        ),
        saved => saved,
    }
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
        record.fixed_layers().into(),
    );
    (snapshot.details, snapshot.vm) = (record.details.clone(), record.current_vm().cloned());
    snapshot.set_ttl(known.map_or(record.ttl(), |known| {
        known.policy.ttl_ms.map(Duration::from_millis)
    }));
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
    let (snapshot, writer) = (
        Entry::local(disk.name.clone(), snapshot.clone()),
        Some(disk.record.id),
    );
    snapshotter::run(
        host,
        Push {
            snapshot,
            name,
            succession,
            writer,
            keep,
        },
    )
}

/// Notes that `captured` is in the store as `pushed`. `event` is told whether the disk holds nothing more.
fn note_pushed(
    host: &Host,
    disk: &Entry,
    captured: &Record,
    pushed: &Entry,
    event: impl FnOnce(bool) -> Event,
) -> Result<()> {
    let id = disk.record.id;
    let _editing = Lock::edit(host.root(), id)?;
    let access = control::reach(host.root(), id)?;
    let mut disk = host.catalog.reload(id)?;
    if disk.parent == captured.parent {
        disk.parent = Some(pushed.record.id);
    }
    if pushed.record.id == captured.id {
        disk.details.expires.clone_from(&captured.details.expires);
    }
    let is_at_rest = is_at_rest(
        host,
        &access,
        &disk,
        disk.fingerprint() == pushed.record.fingerprint(),
    )?;
    host.catalog.edit(|edit| {
        edit.update(&disk)?;
        edit.apply(id, event(is_at_rest))
    })
}

/// Notes that the disk held only the base that it has in `known`, when it was last captured.
fn note_unchanged(host: &Host, disk: &Entry, known: &Persistence) -> Result<()> {
    let id = disk.record.id;
    let _editing = Lock::edit(host.root(), id)?;
    let access = control::reach(host.root(), id)?;
    let disk = host.catalog.reload(id)?;
    let has_that_base = host
        .catalog
        .persistence(id)?
        .is_some_and(|now| now.fingerprint == known.fingerprint);
    let is_at_rest = is_at_rest(
        host,
        &access,
        &disk,
        has_that_base && known.is_base(&disk.fingerprint()),
    )?;
    host.catalog
        .edit(|edit| edit.apply(id, Event::FoundUnchanged { is_at_rest }))
}

/// Whether nobody serves a disk, and it is nothing but an empty overlay on the layers that it should have.
fn is_at_rest(host: &Host, access: &Access, disk: &Record, has_right_layers: bool) -> Result<bool> {
    Ok(
        has_right_layers
            && matches!(access, Access::Stopped(_))
            && stack::is_unwritten(host, disk)?,
    )
}

/// Puts a persistent disk that has no changes of its own on its name's newest generation.
pub fn catch_up(host: &Host, disk: Entry) -> Result<Entry> {
    let Some(known) = host.catalog.persistence(disk.record.id)? else {
        return Ok(disk);
    };
    // The catalog's word is not enough, since the disk is about to lose whatever else it holds.
    let is_unchanged = |record: &Record, is_stopped: bool| {
        let is_base = known.is_base(&record.fingerprint()) && !has_only_copy(host, record, &known)?;
        Ok(is_stopped && is_base && stack::is_unwritten(host, record)?)
    };
    let editing = Lock::edit(host.root(), disk.record.id)?;
    let access = control::reach(host.root(), disk.record.id)?;
    let record = host.catalog.reload(disk.record.id)?;
    host.catalog.check_overlay(&record)?;
    if !is_unchanged(&record, matches!(access, Access::Stopped(_)))? {
        return Ok(disk);
    }
    drop((access, editing));
    let host = &host.at_store(&known.store)?;
    let newer = |standing: jobs::NameStatus| {
        let is_newer = standing
            .newest
            .is_some_and(|newest| newest.generation > Some(known.generation));
        is_newer
            .then(|| Base::find(host, &Reference::Latest(disk.name.clone())))
            .transpose()
    };
    match standing(host, &disk.name).and_then(newer) {
        Ok(None) => Ok(disk),
        Ok(Some(base)) => {
            tracing::info!("catching up with {}", base.entry);
            // The size that `create` gave it beyond its base's is the user's own choice.
            let old_base = known
                .snapshot
                .map(|id| host.catalog.record(id))
                .transpose()?;
            let was_sized = old_base
                .is_none_or(|old| old.is_some_and(|old| old.size_bytes < record.size_bytes));
            let least_bytes = if was_sized { record.size_bytes } else { 0 };
            revert::revert_if(
                host,
                disk,
                &Target {
                    base: &base,
                    is_newest: true,
                    least_bytes,
                },
                is_unchanged,
            )
        }
        Err(error) if error.code == Code::Unavailable => {
            tracing::warn!("serving this host's copy, which may be stale: {error}");
            Ok(disk)
        }
        Err(error) => Err(error),
    }
}

/// Where a disk that has left a generation is pushed: beside its name, under one that has part of the ID `branch`.
fn saved_name(disk: &Entry, left: u64, branch: RecordId) -> Result<Name> {
    let name = disk.name.as_str();
    let ending = format!(".diverged-{left}-{}", &branch.to_string()[..12]);
    let start = name[..name.len().min(MAX_NAME_BYTES - ending.len())].trim_end_matches('/');
    format!("{start}{ending}").try_into()
}
