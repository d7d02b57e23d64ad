//! Layers that no record has. The journal or the store may know whose they are, and otherwise each gets a record.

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
use snapblk_snapshotter::jobs::{self, Inventory, StoredGeneration};

use super::Recovery;
use crate::engine::restore::Base;
use crate::engine::snapshotter;

impl Recovery {
    /// The layers that nothing explains, and that no process has open.
    fn orphans(&self) -> Result<BTreeSet<LayerId>> {
        let mut orphans = BTreeSet::from_iter(sweep::unknown_layers(&self.host.catalog)?);
        // A dry run has restored them only in its report.
        for id in self
            .report
            .restored
            .iter()
            .flat_map(|entry| entry.record.all_layers())
        {
            orphans.remove(&id);
        }
        Ok(orphans)
    }

    pub(super) fn restore_from_journal(&mut self) -> Result<()> {
        let catalog = &self.host.catalog;
        let orphans = self.orphans()?;
        for fact in catalog.unlisted_records()? {
            if !fact
                .record
                .all_layers()
                .iter()
                .any(|id| orphans.contains(id))
            {
                continue;
            }
            let restore = |edit: &Edit<'_>| {
                edit.restore_record(&fact)?;
                catalog.get(&Reference::Id(fact.record.id), &self.host.store)
            };
            let entry = if self.report.dry_run {
                catalog.rehearse(restore)
            } else {
                catalog.edit(restore)
            }?;
            self.report.restored.push(entry);
        }
        Ok(())
    }

    /// A generation whose top layer is here was made or used here.
    pub(super) fn restore_from_store(&mut self) -> Result<()> {
        let orphans = self.orphans()?;
        if orphans.is_empty() || !self.can_use_store() {
            return Ok(());
        }
        let inventory = snapshotter::run(
            &self.host,
            jobs::List {
                prefix: String::new(),
            },
        );
        let Inventory { stored, .. } = inventory.unwrap_or_else(|error| {
            self.report.warnings.push(format!(
                "the store could not say which layers it has: {error}"
            ));
            Inventory::default()
        });
        for StoredGeneration { entry, .. } in stored {
            if !entry
                .record
                .layers
                .last()
                .is_some_and(|top| orphans.contains(top))
            {
                continue;
            }
            let restored = if self.report.dry_run {
                Ok(())
            } else {
                Base::find(&self.host, &entry.reference()).map(drop)
            };
            match restored {
                Ok(()) => self.report.restored.push(entry),
                Err(error) => self.report.warnings.push(error.message),
            }
        }
        Ok(())
    }

    pub(super) fn salvage(&mut self) -> Result<()> {
        let disks = self.host.catalog.disks()?;
        let mut overlays: HashSet<u64> = disks
            .iter()
            .filter_map(|disk| layer::data_inode(self.host.root(), *disk.record.layers.last()?))
            .collect();
        for id in self.orphans()? {
            // An overlay that was getting a new ID has its files under two, and they must not become two disks.
            let is_second_name = layer::data_inode(self.host.root(), id)
                .is_some_and(|inode| !overlays.insert(inode));
            let layer = Layer::open(self.host.root(), id)?;
            let Some(record) = record_of(&layer).filter(|_| !is_second_name) else {
                self.set_aside(id)?;
                continue;
            };
            let name = Name::recovered(id);
            if !self.report.dry_run {
                self.host.catalog.edit(|edit| edit.add(&name, &record))?;
            }
            self.report.salvaged.push(Entry::local(name, record));
        }
        self.warn_of_open_orphans()
    }

    fn warn_of_open_orphans(&mut self) -> Result<()> {
        let catalog = &self.host.catalog;
        for id in layer::all(catalog.root())? {
            let is_unknown = Safety::of(catalog, id)?.need == Need::Unknown;
            if is_unknown && sweep::lock_if(catalog, id, Need::Unknown)?.is_none() {
                let warning = format!(
                    "layer {id} has no record, and is in use; stop its server, and recover again"
                );
                self.report.warnings.push(warning);
            }
        }
        Ok(())
    }
}

/// A record that has nothing but this layer, unless that is empty or cannot be read.
fn record_of(layer: &Layer) -> Option<Record> {
    let extents = layer
        .extents()
        .ok()
        .filter(|extents| !extents.all().is_empty())?;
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
