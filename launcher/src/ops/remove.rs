//! `rm`: removes names, all or none, and then the layers that only they needed.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use snapblk_backend::control;
use snapblk_cache::catalog::{Edit, Entry, Kind, Part};
use snapblk_cache::hints::Subject;
use snapblk_cache::id::LayerId;
use snapblk_cache::lock::Lock;
use snapblk_cache::name::Reference;
use snapblk_cache::root::RunFile;
use snapblk_cache::{Code, Context, Result, layer, sweep};
use snapblk_snapshotter::job::{Job, Selection};

use super::{restore, snapshotter};
use crate::host::Host;

#[derive(Debug, Serialize)]
pub struct Removed {
    pub removed: Vec<Entry>,
    pub freed_bytes: u64,
    pub dry_run: bool,
}

/// A store's space is freed by `gc --remote`, not here.
pub fn remove(host: &Host, selection: Selection, remote: bool, dry_run: bool) -> Result<Removed> {
    match selection {
        selection if remote => {
            let removed = snapshotter::run(host, Job::Remove { selection, dry_run }, None)?;
            Ok(Removed { removed, freed_bytes: 0, dry_run })
        }
        Selection::References(references) => {
            let settled = references.iter().map(|reference| restore::settle(host, reference));
            let (mut settled, mut seen) = (settled.collect::<Result<Vec<_>>>()?, BTreeSet::new());
            // The second time, it could mean another store's.
            settled.retain(|reference| seen.insert(reference.to_string()));
            remove_here(host, &settled, dry_run)
        }
        Selection::Prefixes(prefixes) => {
            let found =
                prefixes.iter().map(|prefix| host.catalog.list(prefix)).collect::<Result<Vec<_>>>()?;
            remove_here(host, &Vec::from_iter(found.iter().flatten().map(Entry::reference)), dry_run)
        }
    }
}

pub fn remove_here(host: &Host, references: &[Reference], dry_run: bool) -> Result<Removed> {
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
    // Each disk takes two locks.
    snapblk_cache::process::allow_all_descriptors();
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
    for id in removed.iter().map(|entry| entry.record.id) {
        if host.catalog.record(id)?.is_none() {
            Part::ALL.iter().for_each(|&part| _ = std::fs::remove_file(root.hints_of(Subject(id, part))));
        }
    }
    host.catalog.restock();
    snapshotter::release_holds_later(host);
    Ok(Removed { removed, freed_bytes: swept.bytes, dry_run })
}

fn remove_names(host: &Host, edit: &Edit<'_>, references: &[Reference]) -> Result<Vec<Entry>> {
    let mut removed = Vec::new();
    for reference in references {
        // Every name was there a moment ago, so one that is gone was given twice.
        if host.catalog.find(reference, &host.store)?.is_some() {
            removed.extend(edit.remove(reference, &host.store)?);
        }
    }
    Ok(removed)
}

fn layers_of(entries: &[Entry]) -> Vec<LayerId> {
    entries.iter().flat_map(|entry| entry.record.all_layers()).collect::<BTreeSet<_>>().into_iter().collect()
}
