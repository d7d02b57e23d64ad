//! `revert`: puts a disk back to a snapshot, in one transaction.

use snapblk_backend::control::{self, Access};
use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::lock::Lock;
use snapblk_cache::name::Reference;
use snapblk_cache::{Context, Result};

use super::{stack, transfer};
use crate::host::Host;

pub fn revert(host: &Host, disk: &Reference, snapshot: &Reference) -> Result<Entry> {
    let revert = || {
        let Entry { name, record: Record { id, .. }, .. } = host.get(disk, Kind::Disk)?;
        let target = transfer::find_or_pull(host, snapshot)?.record;
        // A keeper must be able to open the new stack, or it would go on serving the old one.
        transfer::mend(host, &target.layers)?;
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
        let mut new = Record {
            size_bytes: target.size_bytes,
            parent: Some(target.id),
            layers: target.layers,
            ..old.clone()
        };
        stack::with_new_overlay(host, &mut new, |edit, new| {
            host.catalog.reload(target.id).and_then(|_| edit.update(new))
        })?;
        drop(no_vmm);
        stack::settle(host, &new)?;
        stack::tidy(host, &old.layers);
        Result::Ok(Entry::local(name, new))
    };
    revert().context(|| format!("cannot revert \"{disk}\""))
}
