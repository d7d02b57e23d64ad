//! Decides whether a disk has anything to push, and under which name.
//!
//! Every push takes the disk's push lock, captures the disk, publishes what it has captured, and
//! for a persistent disk records the outcome.

use snapblk_cache::catalog::Entry;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::model::name::Name;
use snapblk_cache::model::persistence::{Persistence, Policy};
use snapblk_cache::{Code, Error, Result};
use snapblk_snapshotter::jobs::{Pushed, Succession, Trimmed};

use super::base::{self, SafeCopy};
use super::capture::{capture, capture_quickly};
use super::outcome::{self, PushedAs};
use super::policy::milliseconds;
use super::publish::{Publisher, name_and_succession};
use super::report;
use super::streaks::Streaks;
use crate::engine::freeze::{Freeze, Freezer};
use crate::engine::host::Host;
use crate::engine::merge;

/// What to do to a disk before it is pushed.
#[derive(Clone, Copy, Debug, Default)]
pub struct PushOptions {
    pub trim: bool,
    /// How to freeze its guest.
    pub freezer: Option<Freezer>,
}

#[derive(Debug)]
pub struct PushResult {
    pub pushed: Pushed,
    /// What came of freezing the disk's guest, if one was asked.
    pub freeze: Option<Freeze>,
}

/// Pushes what a disk holds now, under the `requested` name or else under its own.
pub fn push(
    host: &Host,
    disk: &Entry,
    requested: Option<Name>,
    options: PushOptions,
) -> Result<PushResult> {
    let _pushing = lock_pushes(host, disk)?;
    let is_own_name = requested.as_ref().is_none_or(|name| *name == disk.name);
    let result = despite_lost_frames(host, disk, || {
        match host.catalog.persistence(disk.record.id)? {
            Some(persistence) if is_own_name => push_persistent(host, disk, &persistence, options),
            _ => push_plain(host, disk, requested.clone(), options),
        }
    });
    report::note_failure(host.root(), Some(&disk.name), result)
}

/// Runs a push, and runs it again if it has failed for want of frames that the disk can do without.
fn despite_lost_frames<T>(host: &Host, disk: &Entry, push: impl Fn() -> Result<T>) -> Result<T> {
    let shed_lost_frames = || {
        let _editing = Lock::edit(host.root(), disk.record.id)?;
        merge::shed_lost_frames(host, &mut host.catalog.reload(disk.record.id)?)
    };
    match push() {
        Err(error) if error.code == Code::Corrupt && shed_lost_frames()? => push(),
        result => result,
    }
}

/// Pushes a disk as if it were a snapshot. The disk does not remember the generation.
fn push_plain(
    host: &Host,
    disk: &Entry,
    requested: Option<Name>,
    options: PushOptions,
) -> Result<PushResult> {
    let policy = Policy {
        ttl_ms: disk.record.ttl().map(milliseconds),
        trim: options.trim,
        ..Policy::default()
    };
    let captured = capture(host, disk, policy, options.freezer)?;
    let publisher = Publisher {
        host,
        disk,
        snapshot: &captured.snapshot,
        trimmed: captured.trimmed.clone(),
        keep: None,
        limits: None,
        yields_to_resume: false,
        streaks: None,
    };
    let (name, succession) = name_and_succession(&disk.name, requested);
    let pushed = publisher.publish(name, succession)?;
    report::note_pushed(host.root(), Some(&disk.name), &pushed.entry);
    Ok(PushResult {
        pushed,
        freeze: captured.freeze,
    })
}

/// Pushes a persistent disk under its own name, to its own store.
fn push_persistent(
    host: &Host,
    disk: &Entry,
    persistence: &Persistence,
    options: PushOptions,
) -> Result<PushResult> {
    let host = &host.at_store(&persistence.store)?;
    let policy = Policy {
        trim: options.trim,
        ..Policy::default()
    }
    .or(persistence.policy);
    let captured = capture(host, disk, policy, options.freezer)?;

    // A mere copy of an old generation has nothing to add, and has not diverged.
    if let Some(base) = base::generation(host, disk, persistence)?
        && base.record.fingerprint() == captured.snapshot.fingerprint()
        && base::is_superseded(host, &base)?
    {
        outcome::record_unchanged(host, disk.record.id, persistence)?;
        return Ok(PushResult {
            pushed: nothing_uploaded(host, base, captured.trimmed),
            freeze: captured.freeze,
        });
    }

    let publisher = Publisher {
        host,
        disk,
        snapshot: &captured.snapshot,
        trimmed: captured.trimmed.clone(),
        keep: persistence.policy.keep,
        yields_to_resume: false,
        streaks: None,
        limits: Some(host.catalog.limits(disk.record.id)?),
    };
    Ok(PushResult {
        pushed: push_next_generation(&publisher, persistence)?,
        freeze: captured.freeze,
    })
}

/// Pushes a persistent disk, unless it holds only a base that is safe elsewhere.
///
/// Returns `None` for a new disk that was never written, which must not take the name from a host
/// that has written its own. `policy` overrides the one that the disk was created with.
pub fn push_changes(host: &Host, disk: &Entry, policy: Policy) -> Result<Option<Pushed>> {
    push_unattended(host, disk, policy, Occasion::Served)
}

/// Like [`push_changes`], for one of a server's continuous pushes. Without changes, it does not ask the store anything.
pub fn push_continuously(
    host: &Host,
    disk: &Entry,
    policy: Policy,
    streaks: &Streaks,
) -> Result<Option<Pushed>> {
    streaks.end_if_old();
    push_unattended(host, disk, policy, Occasion::Continuous(streaks))
}

/// Like [`push_changes`], some time after the disk's server has ended. It does not take the name from a host that has
/// resumed it meanwhile.
pub fn push_owed(host: &Host, disk: &Entry) -> Result<Option<Pushed>> {
    push_unattended(host, disk, Policy::default(), Occasion::Late)
}

/// Like [`push_owed`], for a read-only server. Any changes are those of an earlier server.
pub fn push_as_reader(host: &Host, disk: &Entry, policy: Policy) -> Result<Option<Pushed>> {
    push_unattended(host, disk, policy, Occasion::Late)
}

#[derive(Clone, Copy)]
enum Occasion<'a> {
    Served,
    Continuous(&'a Streaks),
    Late,
}

fn push_unattended(
    host: &Host,
    disk: &Entry,
    policy: Policy,
    occasion: Occasion<'_>,
) -> Result<Option<Pushed>> {
    report::watch(host.root(), &disk.name, policy.period(), || {
        let _pushing = lock_pushes(host, disk)?;
        despite_lost_frames(host, disk, || push_if_changed(host, disk, policy, occasion))
    })
}

fn push_if_changed(
    host: &Host,
    disk: &Entry,
    policy: Policy,
    occasion: Occasion<'_>,
) -> Result<Option<Pushed>> {
    let Some(persistence) = &host.catalog.persistence(disk.record.id)? else {
        return Err(Code::NotFound.error("the disk has been removed from this host"));
    };
    let host = &host.at_store(&persistence.store)?;
    let policy = policy.or(persistence.policy);
    let streaks = match occasion {
        Occasion::Continuous(streaks) => Some(streaks),
        Occasion::Served | Occasion::Late => None,
    };
    let captured = if let Some(streaks) = streaks {
        match base::find_safe_copy(host, disk, persistence)? {
            Some(SafeCopy::Generation(base)) => {
                return Ok(Some(nothing_uploaded(host, *base, None)));
            }
            Some(SafeCopy::Elsewhere) => return Ok(None),
            Some(SafeCopy::InDoubt) if streaks.has_just_looked() => return Ok(None),
            Some(SafeCopy::InDoubt) | None => capture_quickly(host, disk, policy)?,
        }
    } else {
        capture(host, disk, policy, None)?
    };

    if persistence.is_base(&captured.snapshot.fingerprint()) {
        let is_new = persistence.snapshot.is_none();
        if is_new && !base::has_only_copy(host, &disk.record, persistence)? {
            outcome::record_unchanged(host, disk.record.id, persistence)?;
            return Ok(None);
        }
        if let Some(base) = base::generation(host, disk, persistence)?
            && !base::needs_push(host, disk, &base)?
        {
            streaks.inspect(|streaks| streaks.note_look());
            outcome::record_unchanged(host, disk.record.id, persistence)?;
            return Ok(Some(nothing_uploaded(host, base, captured.trimmed)));
        }
    }

    let publisher = Publisher {
        host,
        disk,
        snapshot: &captured.snapshot,
        trimmed: captured.trimmed.clone(),
        keep: policy.keep,
        yields_to_resume: matches!(occasion, Occasion::Late) && persistence.trusts_marker(),
        limits: Some(host.catalog.limits(disk.record.id)?),
        streaks,
    };
    if streaks.is_some() && persistence.saved_as.is_some() {
        // The divergence has been reported, and another try for the disk's own name would end the streak.
        let saved = save_diverged(&publisher, persistence)?;
        report::note_pushed(host.root(), Some(&disk.name), &saved);
        return Ok(None);
    }
    let pushed = push_next_generation(&publisher, persistence)?;
    Ok(Some(pushed))
}

/// Waits until no other process is pushing the disk.
fn lock_pushes(host: &Host, disk: &Entry) -> Result<Lock> {
    Lock::wait(&host.root().run_file(disk.record.id, RunFile::PushLock))
}

/// Publishes the next generation of a persistent disk's name.
///
/// If another host has done so first, the disk has diverged. It is then saved under another name,
/// and the push fails.
fn push_next_generation(publisher: &Publisher<'_>, persistence: &Persistence) -> Result<Pushed> {
    let root = publisher.host.root();
    let name = &publisher.disk.name;
    let succession = match persistence.saved_as {
        None => Succession::After(persistence.generation),
        Some(_) => Succession::Diverged,
    };
    match publisher.publish(name.clone(), succession) {
        Ok(pushed) => {
            outcome::record_pushed(publisher, &pushed.entry, PushedAs::OwnName)?;
            report::note_pushed(root, Some(name), &pushed.entry);
            Ok(pushed)
        }
        Err(error) if error.code == Code::Diverged => {
            let saved = save_diverged(publisher, persistence)?;
            let error = diverged_error(&error, name, &saved);
            match persistence.saved_as {
                None => report::note_diverged(root, name, &saved, &error.message),
                Some(_) => report::note_pushed(root, Some(name), &saved),
            }
            Err(error)
        }
        Err(error) => Err(error),
    }
}

fn save_diverged(publisher: &Publisher<'_>, persistence: &Persistence) -> Result<Entry> {
    let saved = publisher.publish_diverged(persistence)?.entry;
    outcome::record_pushed(publisher, &saved, PushedAs::DivergedName)?;
    Ok(saved)
}

fn diverged_error(cause: &Error, name: &Name, saved: &Entry) -> Error {
    let message = format!(
        "{cause}; this host's version is saved as \"{saved}\". Take theirs with \"snapblk revert \
         {name} {name}@latest\", or first make this one the newest with \"snapblk push {saved} \
         --as {name}\""
    );
    Error {
        saved: serde_json::to_value(saved).ok().map(Box::new),
        ..Code::Diverged.error(message)
    }
}

/// The result of a push whose contents the store already has, as `base`.
fn nothing_uploaded(host: &Host, base: Entry, trim: Option<Trimmed>) -> Pushed {
    Pushed {
        entry: base,
        store: host.store.clone(),
        uploaded_layers: 0,
        uploaded_bytes: 0,
        trim,
    }
}
