//! Gives each *orphan*, a layer that no record has, a record again.
//!
//! The journal or the store may know whose layer it is. Otherwise it gets a record of its own.

use std::collections::{BTreeSet, HashSet};
use std::fs;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Edit, Entry, Kind, Record};
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::space::safety::{Need, Safety};
use snapblk_cache::space::sweep;
use snapblk_snapshotter::jobs;

use super::recovery::Recovery;
use crate::engine::host::Host;
use crate::engine::restore::Base;
use crate::engine::snapshotter;

/// The orphans that no process has open.
fn find_orphans(recovery: &Recovery) -> Result<BTreeSet<LayerId>> {
    let mut orphans = BTreeSet::from_iter(sweep::unknown_layers(&recovery.host.catalog)?);
    // A dry run has restored these records only in its report.
    for entry in &recovery.report.restored {
        for id in entry.record.all_layers() {
            orphans.remove(&id);
        }
    }
    Ok(orphans)
}

/// Restores each record that only the journal has, if one of its layers is an orphan.
pub fn restore_from_journal(recovery: &mut Recovery) -> Result<()> {
    let orphans = find_orphans(recovery)?;
    let host = &recovery.host;
    for journaled in host.catalog.unlisted_records()? {
        let layers = journaled.record.all_layers();
        if !layers.iter().any(|id| orphans.contains(id)) {
            continue;
        }

        let restore = |edit: &Edit<'_>| {
            edit.restore_record(&journaled)?;
            let reference = Reference::Id(journaled.record.id);
            host.catalog.get(&reference, &host.store)
        };
        let entry = if recovery.report.dry_run {
            host.catalog.edit_and_roll_back(restore)?
        } else {
            host.catalog.edit(restore)?
        };
        recovery.report.restored.push(entry);
    }
    Ok(())
}

/// Restores each generation in the store whose top layer is an orphan, since such a generation was
/// made or used on this host.
pub fn restore_from_store(recovery: &mut Recovery) -> Result<()> {
    let orphans = find_orphans(recovery)?;
    if orphans.is_empty() {
        return Ok(());
    }
    if !recovery.can_use_store() {
        let warning = "this dry run has not asked the store, which may know the names of some \
                       of the layers without a record";
        recovery.report.warn(warning);
        return Ok(());
    }

    let job = jobs::List {
        prefix: String::new(),
    };
    let mut owners = Vec::new();
    let listed = snapshotter::run_streaming(&recovery.host, job, |generation| {
        let top = generation.entry.record.layers.last();
        if top.is_some_and(|top| orphans.contains(top)) {
            owners.push(generation.entry);
        }
        Ok(())
    });
    if let Err(error) = listed {
        let warning = format!("the store could not say which layers it has: {error}");
        recovery.report.warn(warning);
        return Ok(());
    }

    for entry in owners {
        // Finding a generation in the store adds it to the catalog.
        if !recovery.report.dry_run
            && let Err(error) = Base::find(&recovery.host, &entry.reference())
        {
            recovery.report.warn(error.message);
            continue;
        }
        recovery.report.restored.push(entry);
    }
    Ok(())
}

/// Gives each remaining orphan a record of its own, or sets it aside if it cannot be used.
pub fn salvage(recovery: &mut Recovery) -> Result<()> {
    let mut seen_inodes = overlay_inodes(&recovery.host)?;
    for id in find_orphans(recovery)? {
        // An overlay that was just getting a new ID has its files under both IDs, and those must
        // not become two disks.
        let is_duplicate = match layer::data_inode(recovery.host.root(), id) {
            Some(inode) => !seen_inodes.insert(inode),
            None => false,
        };
        let layer = Layer::open(recovery.host.root(), id)?;
        match record_of(&layer) {
            Some(record) if !is_duplicate => add_salvaged(recovery, Name::recovered(id), record)?,
            _ => recovery.set_aside(id)?,
        }
    }
    Ok(())
}

/// The inodes of the data files of all the disks' overlays.
fn overlay_inodes(host: &Host) -> Result<HashSet<u64>> {
    let mut inodes = HashSet::new();
    for disk in host.catalog.disks()? {
        if let Some(&overlay) = disk.record.layers.last()
            && let Some(inode) = layer::data_inode(host.root(), overlay)
        {
            inodes.insert(inode);
        }
    }
    Ok(inodes)
}

/// A new record that has nothing but this layer, unless the layer is empty or cannot be read.
fn record_of(layer: &Layer) -> Option<Record> {
    let extents = layer.extents().ok()?;
    if extents.all().is_empty() {
        return None;
    }

    let file_bytes = fs::metadata(layer.data_path()).ok()?.len();
    let size_bytes = file_bytes
        .max(extents.end().offset())
        .next_multiple_of(SECTOR_BYTES);
    let kind = if layer.state() == State::Open {
        Kind::Disk
    } else {
        Kind::Snapshot
    };
    Some(Record::new(kind, size_bytes, None, vec![layer.id()]))
}

fn add_salvaged(recovery: &mut Recovery, name: Name, record: Record) -> Result<()> {
    if !recovery.report.dry_run {
        let catalog = &recovery.host.catalog;
        catalog.edit(|edit| edit.add(&name, &record))?;
    }
    recovery.report.salvaged.push(Entry::local(name, record));
    Ok(())
}

/// Reports the orphans that some process has open, which the other steps have had to leave alone.
pub fn warn_of_those_in_use(recovery: &mut Recovery) -> Result<()> {
    let catalog = &recovery.host.catalog;
    for id in layer::all(catalog.root())? {
        let is_orphan = Safety::of(catalog, id)?.need == Need::Unknown;
        if is_orphan && sweep::lock_if(catalog, id, Need::Unknown)?.is_none() {
            recovery.report.warn(format!(
                "layer {id} has no record, and is in use; stop its server, and run \"snapblk \
                 recover\" again"
            ));
        }
    }
    Ok(())
}
