//! Brings a persistent disk up to date with what other hosts have pushed.

use snapblk_backend::owner::control::{self, Access};
use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::{Event, Persistence};
use snapblk_cache::{Code, Error, Result};
use snapblk_snapshotter::jobs::NameStatus;

use super::base;
use crate::engine::host::Host;
use crate::engine::restore::Base;
use crate::engine::revert::{self, Target};
use crate::engine::{lookup, stack};

/// Puts a persistent disk that has no changes of its own on its name's newest generation. Any other
/// disk is returned as it is.
pub fn catch_up(host: &Host, disk: Entry) -> Result<Entry> {
    catch_up_with(host, disk, lookup::name_status)
}

/// Like [`catch_up`]. `look_up` says how far the name has come, and is called only if that matters.
pub fn catch_up_with(
    host: &Host,
    disk: Entry,
    look_up: impl FnOnce(&Host, &Name) -> Result<NameStatus>,
) -> Result<Entry> {
    let Some(persistence) = host.catalog.persistence(disk.record.id)? else {
        return Ok(disk);
    };
    let Some(record) = record_if_unchanged(host, disk.record.id, &persistence)? else {
        return Ok(disk);
    };

    let host = &host.at_store(&persistence.store)?;
    let found =
        look_up(host, &disk.name).and_then(|status| find_newer(host, &disk, &persistence, &status));
    let newest = match found {
        Ok(Some(newest)) => newest,
        Ok(None) => return Ok(disk),
        // A leased disk has had its store a moment ago, and must not go on from anything but the newest.
        Err(error) if error.code == Code::Unavailable && persistence.lease.is_none() => {
            return go_on_stale(disk, &error);
        }
        Err(error) => return Err(error),
    };

    tracing::info!("catching up with {}", newest.entry);
    let target = Target {
        base: &newest,
        is_newest: true,
        min_size_bytes: size_to_keep(host, &record, &persistence)?,
    };
    // The disk was not locked while we asked the store, so it is checked again.
    revert::revert_if(host, disk, &target, |record, is_stopped| {
        is_unchanged(host, record, &persistence, is_stopped)
    })
}

/// The disk's current record, if the disk has nothing to lose by catching up.
pub fn record_if_unchanged(
    host: &Host,
    id: RecordId,
    persistence: &Persistence,
) -> Result<Option<Record>> {
    let _editing = Lock::edit(host.root(), id)?;
    let access = control::reach(host.root(), id)?;
    let record = host.catalog.reload(id)?;
    host.catalog.check_overlay(&record)?;

    let is_stopped = matches!(access, Access::Stopped(_));
    if is_unchanged(host, &record, persistence, is_stopped)? {
        Ok(Some(record))
    } else {
        Ok(None)
    }
}

/// Whether a disk is stopped, and holds only a base of which there is another copy.
///
/// This looks at the layers and does not trust the state in the catalog, since the disk is about to
/// lose whatever else it holds.
fn is_unchanged(
    host: &Host,
    disk: &Record,
    persistence: &Persistence,
    is_stopped: bool,
) -> Result<bool> {
    if !persistence.is_base(&disk.fingerprint()) || base::has_only_copy(host, disk, persistence)? {
        return Ok(false);
    }
    Ok(is_stopped && stack::is_unwritten(host, disk)?)
}

/// The store's newest generation of an unchanged disk's name, if that is later than the disk's.
fn find_newer(
    host: &Host,
    disk: &Entry,
    persistence: &Persistence,
    status: &NameStatus,
) -> Result<Option<Base>> {
    let newest = status.newest.as_ref();
    if newest.is_some_and(|newest| newest.generation > Some(persistence.generation)) {
        return Base::find(host, &Reference::Latest(disk.name.clone())).map(Some);
    }

    // A host that has taken over and pushed nothing has left only its fence. A new disk would follow that too.
    let is_on_newest = newest.map(|newest| newest.record.id) == persistence.snapshot;
    if persistence.lease.is_some() && is_on_newest {
        let fenced = Event::Fenced(status.last_generation);
        host.catalog
            .edit(|edit| edit.apply(disk.record.id, fenced))?;
    }
    Ok(None)
}

/// Does without a store that cannot be reached.
pub fn go_on_stale(disk: Entry, error: &Error) -> Result<Entry> {
    tracing::warn!("serving this host's copy, which may be stale: {error}");
    Ok(disk)
}

/// The size below which catching up must not shrink a disk.
///
/// That is its present size if the user chose it in `create`, and otherwise zero. The user chose it
/// if the disk was not resumed from a generation, or is larger than the one it was resumed from.
fn size_to_keep(host: &Host, disk: &Record, persistence: &Persistence) -> Result<u64> {
    let Some(old_base) = persistence.snapshot else {
        return Ok(disk.size_bytes);
    };
    match host.catalog.record(old_base)? {
        Some(old_base) if old_base.size_bytes < disk.size_bytes => Ok(disk.size_bytes),
        _ => Ok(0),
    }
}
