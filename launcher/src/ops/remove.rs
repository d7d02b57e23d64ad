//! `rm`: removes names, all or none, and then the layers that only they needed.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use snapblk_backend::control;
use snapblk_cache::catalog::{Edit, Entry, Kind};
use snapblk_cache::id::LayerId;
use snapblk_cache::lock::Lock;
use snapblk_cache::name::Reference;
use snapblk_cache::root::RunFile;
use snapblk_cache::{Code, Context, Result, layer, sweep};

use crate::host::Host;

#[derive(Debug, Serialize)]
pub struct Removed {
    pub removed: Vec<Entry>,
    pub freed_bytes: u64,
    pub dry_run: bool,
}

pub fn remove(host: &Host, references: &[Reference], dry_run: bool) -> Result<Removed> {
    let root = host.root();
    // In the order of their IDs, so that two commands never wait for each other.
    let mut disks = BTreeMap::new();
    for reference in references {
        let entry = host.catalog.get(reference, &host.store)?;
        if entry.record.kind == Kind::Disk {
            disks.insert(entry.record.id, entry);
        }
    }
    if dry_run {
        return host.catalog.rehearse(|edit| {
            let (removed, mut freed_bytes) = (remove_names(host, edit, references)?, 0);
            for id in layers_of(&removed) {
                freed_bytes +=
                    if host.catalog.is_referenced(id)? { 0 } else { layer::allocated_bytes(root, id) };
            }
            Ok(Removed { removed, freed_bytes, dry_run })
        });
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
        let removed = remove_names(host, edit, references)?;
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
    let swept = sweep::sweep(root, &host.catalog, &layers_of(&removed))?;
    host.catalog.restock();
    Ok(Removed { removed, freed_bytes: swept.bytes, dry_run })
}

fn remove_names(host: &Host, edit: &Edit<'_>, references: &[Reference]) -> Result<Vec<Entry>> {
    let mut removed = Vec::new();
    for reference in references {
        // Every name was there a moment ago, so one that is gone was given twice.
        if host.catalog.find(reference, &host.store)?.is_some() {
            removed.extend(edit.remove(reference)?);
        }
    }
    Ok(removed)
}

fn layers_of(entries: &[Entry]) -> Vec<LayerId> {
    entries
        .iter()
        .flat_map(|entry| entry.record.layers.iter().copied())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}
