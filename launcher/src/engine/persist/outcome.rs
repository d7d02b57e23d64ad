//! Records in the catalog how a push of a persistent disk has ended.
//!
//! The disk may have been served, written or reverted during the push. So each function locks it
//! again, and checks whether it is still *at rest*: stopped, and holding only what was pushed.

use snapblk_backend::owner::control::{self, Access};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::persistence::{BaseGeneration, Event, Persistence};

use super::publish::Publisher;
use crate::engine::host::Host;
use crate::engine::stack;

/// Under which name a disk has reached the store.
#[derive(Clone, Copy)]
pub enum PushedAs {
    OwnName,
    DivergedName,
}

/// Records that what the publisher has captured of its disk is in the store as `pushed`.
pub fn record_pushed(publisher: &Publisher<'_>, pushed: &Entry, pushed_as: PushedAs) -> Result<()> {
    let host = publisher.host;
    let id = publisher.disk.record.id;
    let captured = publisher.snapshot;
    let _editing = Lock::edit(host.root(), id)?;
    let access = control::reach(host.root(), id)?;
    let mut disk = host.catalog.reload(id)?;

    // A snapshot or a revert during the push has given the disk a newer parent, which it keeps.
    if disk.parent == captured.parent {
        disk.parent = Some(pushed.record.id);
    }
    // The disk lives as long as its new generation. The IDs differ if the store had these contents
    // already.
    if pushed.record.id == captured.id {
        disk.details.expires.clone_from(&captured.details.expires);
    }

    let fingerprint = pushed.record.fingerprint();
    let is_at_rest =
        disk.fingerprint() == fingerprint && is_stopped_and_unwritten(host, &access, &disk)?;
    let event = match pushed_as {
        PushedAs::OwnName => Event::Pushed {
            base: BaseGeneration {
                generation: pushed.generation.unwrap_or(0),
                snapshot: pushed.record.id,
                fingerprint,
            },
            is_at_rest,
        },
        PushedAs::DivergedName => Event::Saved {
            name: pushed.name.clone(),
            is_at_rest,
        },
    };
    host.catalog.edit(|edit| {
        edit.update(&disk)?;
        if let Some(limits) = publisher.limits {
            edit.apply(id, Event::LimitsStored(limits))?;
        }
        edit.apply(id, event)
    })
}

/// Records that when the disk was captured, it held only the base that it had in `before`.
pub fn record_unchanged(host: &Host, id: RecordId, before: &Persistence) -> Result<()> {
    let _editing = Lock::edit(host.root(), id)?;
    let access = control::reach(host.root(), id)?;
    let disk = host.catalog.reload(id)?;

    let now = host.catalog.persistence(id)?;
    let has_same_base = now.is_some_and(|now| now.fingerprint == before.fingerprint);
    let is_at_rest = has_same_base
        && before.is_base(&disk.fingerprint())
        && is_stopped_and_unwritten(host, &access, &disk)?;
    host.catalog
        .edit(|edit| edit.apply(id, Event::FoundUnchanged { is_at_rest }))
}

fn is_stopped_and_unwritten(host: &Host, access: &Access, disk: &Record) -> Result<bool> {
    match access {
        Access::Stopped(_) => stack::is_unwritten(host, disk),
        Access::Served(_) => Ok(false),
    }
}
