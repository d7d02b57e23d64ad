//! `rm`: removes names, all or none, and then the layers that only they needed.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use snapblk_backend::control;
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::lock::Lock;
use snapblk_cache::name::Reference;
use snapblk_cache::root::RunFile;
use snapblk_cache::{Code, Context, Result, sweep};

use crate::host::Host;

#[derive(Debug, Serialize)]
pub struct Removed {
    pub removed: Vec<Entry>,
    pub freed_bytes: u64,
}

pub fn remove(host: &Host, references: &[Reference]) -> Result<Removed> {
    let root = host.root();
    // In the order of their IDs, so that two commands never wait for each other.
    let mut disks = BTreeMap::new();
    for reference in references {
        let entry = host.catalog.get(reference, &host.store)?;
        if entry.record.kind == Kind::Disk {
            disks.insert(entry.record.id, entry);
        }
    }
    let mut locks = Vec::new();
    for (&id, disk) in &disks {
        locks.push(Lock::edit(root, id)?);
        locks.push(
            control::lock_stopped(root, id, "stop that first")
                .context(|| format!("cannot remove \"{disk}\""))?,
        );
    }
    let removed = host.catalog.edit_to_free(|edit| {
        let mut removed = Vec::new();
        for reference in references {
            // Every name was there a moment ago, so one that is gone was given twice.
            if host.catalog.find(reference, &host.store)?.is_some() {
                removed.extend(edit.remove(reference)?);
            }
        }
        match removed
            .iter()
            .find(|entry| entry.record.kind == Kind::Disk && !disks.contains_key(&entry.record.id))
        {
            Some(new) => Err(Code::Busy.error(format!("\"{new}\" was replaced meanwhile; try again"))),
            None => Ok(removed),
        }
    })?;
    for (&id, file) in disks.keys().flat_map(|id| RunFile::ALL.map(|file| (id, file))) {
        let _ = std::fs::remove_file(root.run_file(id, file));
    }
    let layers: BTreeSet<_> = removed.iter().flat_map(|entry| entry.record.layers.iter().copied()).collect();
    let swept = sweep::sweep(root, &host.catalog, &Vec::from_iter(layers))?;
    host.catalog.restock();
    Ok(Removed { removed, freed_bytes: swept.bytes })
}
