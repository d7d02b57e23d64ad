//! `revert`: puts a disk back to a snapshot, in one transaction.

use snapblk_backend::control::{self, Access};
use snapblk_cache::catalog::{Entry, Kind, Persistence, Record, Standing};
use snapblk_cache::lock::Lock;
use snapblk_cache::name::Reference;
use snapblk_cache::{Context, Result};

use super::restore::{self, Base};
use super::{snapshotter, stack};
use crate::host::Host;

pub fn revert(host: &Host, disk: &Reference, snapshot: &Reference) -> Result<Entry> {
    let revert =
        || revert_if(host, host.get(disk, Kind::Disk)?, &Base::find(host, snapshot)?, |_, _| Ok(true));
    revert().context(|| format!("cannot revert \"{disk}\""))
}

/// `may` is asked once no VMM can attach, with the disk as it then is, and whether nobody serves it.
pub fn revert_if(
    host: &Host,
    disk: Entry,
    base: &Base,
    may: impl FnOnce(&Record, bool) -> Result<bool>,
) -> Result<Entry> {
    let (id, target) = (disk.record.id, &base.entry.record);
    // A keeper must be able to open the new stack, or it would go on serving the old one.
    restore::make_servable(host, target)?;
    let _editing = Lock::edit(host.root(), id)?;
    let old = host.catalog.reload(id)?;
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
        return Ok(Entry { record: old, ..disk });
    }
    let mut new = Record {
        size_bytes: target.size_bytes,
        parent: Some(target.id),
        layers: target.layers.clone(),
        vm: target.vm.clone(),
        ..old.clone()
    };
    new.details.image.clone_from(&target.details.image);
    stack::with_new_overlay(host, &mut new, |edit, new| {
        host.catalog.reload(target.id)?;
        edit.update(new)?;
        let Some(known) = host.catalog.persistence(id)? else { return Ok(()) };
        let own = host.catalog.generations(target.id)?.into_iter();
        let own = own
            .filter(|own| own.store == known.store && own.name == disk.name.as_str())
            .map(|own| own.generation);
        // A newer generation of its own name catches the disk up. Anything else is a change like any other.
        let caught_up =
            own.max().map(|own| own.max(if base.entry.name == disk.name { base.last_generation } else { 0 }));
        let Some(generation) = caught_up.filter(|&own| own >= known.generation) else { return edit.owe(id) };
        let state = if no_vmm.is_ok() { Standing::Clean } else { Standing::Owed };
        edit.set_persistence(id, &Persistence { state, ..known.based_on(generation, target) })
    })?;
    drop(no_vmm);
    stack::settle(host, &new)?;
    stack::tidy(host, &old.all_layers());
    base.count(host);
    snapshotter::release_holds_later(host);
    Ok(Entry { record: new, ..disk })
}
