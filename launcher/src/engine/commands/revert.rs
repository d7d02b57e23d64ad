//! `revert`: puts a disk back to a snapshot, in one transaction.

use snapblk_backend::owner::control::{self, Access};
use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::{self, Event};
use snapblk_cache::{Context, Result};

use crate::engine::host::Host;
use crate::engine::restore::{self, Base};
use crate::engine::{persist, snapshotter, stack};

/// What a disk is to be put on.
pub struct Target<'a> {
    pub base: &'a Base,
    /// Whether the store has just said that it is the newest generation of its name.
    pub is_newest: bool,
    /// The disk gets this size, if the snapshot is smaller.
    pub least_bytes: u64,
}

pub fn revert(host: &Host, disk: &Reference, snapshot: &Reference) -> Result<Entry> {
    let revert = || {
        let (disk, base) = (host.get(disk, Kind::Disk)?, Base::find(host, snapshot)?);
        let is_newest = matches!(snapshot, Reference::Latest(_)) || is_newest(host, &disk, &base)?;
        revert_if(
            host,
            disk,
            &Target {
                base: &base,
                is_newest,
                least_bytes: 0,
            },
            |_, _| Ok(true),
        )
    };
    revert().context(|| format!("cannot revert \"{disk}\""))
}

/// Whether the store says that a snapshot is the newest generation of a persistent disk.
fn is_newest(host: &Host, disk: &Entry, base: &Base) -> Result<bool> {
    let (Some(known), id) = (
        host.catalog.persistence(disk.record.id)?,
        base.entry.record.id,
    ) else {
        return Ok(false);
    };
    let ask = || persist::standing(&host.at_store(&known.store)?, &disk.name);
    Ok(persist::own_generation(host, disk, &known, id)?.is_some()
        && ask().is_ok_and(|standing| standing.newest.is_some_and(|newest| newest.record.id == id)))
}

/// `may` is asked once no VMM can attach, with the disk as it then is, and whether nobody serves it.
pub fn revert_if(
    host: &Host,
    disk: Entry,
    &Target {
        base,
        is_newest,
        least_bytes,
    }: &Target<'_>,
    may: impl FnOnce(&Record, bool) -> Result<bool>,
) -> Result<Entry> {
    let (id, target) = (disk.record.id, &base.entry.record);
    // A keeper must be able to open the new stack, or it would go on serving the old one.
    restore::make_servable(host, target)?;
    let _editing = Lock::edit(host.root(), id)?;
    let old = host.catalog.reload(id)?;
    host.catalog.check_overlay(&old)?;
    let no_vmm = loop {
        match control::reach(host.root(), id)? {
            Access::Stopped(writer_lock) => break Ok(writer_lock),
            Access::Served(keeper) => match keeper.keep_vacant()? {
                Some(vacancy) => break Err(vacancy),
                None => continue,
            },
        }
    };
    if !may(&old, no_vmm.is_ok())? {
        return Ok(Entry {
            record: old,
            ..disk
        });
    }
    let mut new = Record {
        size_bytes: target.size_bytes.max(least_bytes),
        parent: Some(target.id),
        layers: target.layers.clone(),
        vm: target.vm.clone(),
        ..old.clone()
    };
    new.details.image.clone_from(&target.details.image);
    stack::with_new_overlay(host, &mut new, |edit, new| {
        host.catalog.reload(target.id)?;
        edit.update(new)?;
        let Some(known) = host.catalog.persistence(id)? else {
            return Ok(());
        };
        let last = if base.entry.name == disk.name {
            base.last_generation
        } else {
            0
        };
        let own = persist::own_generation(host, &disk, &known, target.id)?.filter(|_| is_newest);
        let Some(own) = own else {
            return edit.apply(id, Event::Reverted);
        };
        let base = persistence::BaseGeneration {
            generation: own.max(last),
            snapshot: target.id,
            fingerprint: new.fingerprint(),
        };
        edit.apply(
            id,
            Event::CaughtUp {
                base,
                is_at_rest: no_vmm.is_ok(),
            },
        )
    })?;
    drop(no_vmm);
    stack::settle(host, &new)?;
    stack::tidy(host, &old.all_layers());
    base.count(host);
    snapshotter::release_holds_later(host);
    Ok(Entry {
        record: new,
        ..disk
    })
}
