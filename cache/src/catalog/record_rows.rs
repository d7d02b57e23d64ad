//! Reads and writes a record, which is one row of `records` and a row of `stacks` for each layer.

use rusqlite::params;

use super::connection::{Catalog, unsigned};
use super::json::{from_json, to_json};
use super::record::{Kind, Record};
use super::subject::Subject;
use super::transaction::Edit;
use crate::model::id::RecordId;
use crate::model::limits::MAX_LAYERS;
use crate::model::part::Part;
use crate::{Code, Result};

impl Catalog {
    /// The record with this ID.
    pub fn record(&self, id: RecordId) -> Result<Option<Record>> {
        self.consistently(|| {
            let query =
                "SELECT layer FROM stacks WHERE record = ? AND part = 'disk' ORDER BY position";
            let layers = self.rows(query, [id], |row| row.get(0))?;
            let query =
                "SELECT kind, size_bytes, created, parent, details, vm FROM records WHERE id = ?";
            let mut rows = self.rows(query, [id], |row| {
                let kind = if row.get::<_, String>(0)? == "disk" {
                    Kind::Disk
                } else {
                    Kind::Snapshot
                };
                let json: [String; 2] = [row.get(4)?, row.get(5)?];
                Ok((kind, unsigned(row, 1)?, row.get(2)?, row.get(3)?, json))
            })?;
            let Some((kind, size_bytes, created, parent, [details, vm])) = rows.pop() else {
                return Ok(None);
            };
            let (details, vm) = (from_json(&details)?, from_json(&vm)?);
            Ok(Some(Record {
                id,
                kind,
                size_bytes,
                created,
                parent,
                layers,
                vm,
                details,
            }))
        })
    }

    /// The record with this ID, which the caller has seen before.
    pub fn reload(&self, id: RecordId) -> Result<Record> {
        self.record(id)?
            .ok_or_else(|| Code::NotFound.error(format!("{id} has been removed")))
    }

    /// The latest snapshot that was imported from a container image.
    pub fn import_of(&self, source: &str) -> Result<Option<RecordId>> {
        let query = "SELECT id FROM records WHERE kind = 'snapshot' AND parent IS NULL
            AND details ->> '$.image.source' = ? ORDER BY created DESC LIMIT 1";
        Ok(self.rows(query, [source], |row| row.get(0))?.pop())
    }
}

impl Edit<'_> {
    pub(super) fn insert(&self, record: &Record) -> Result<()> {
        let Record {
            id,
            kind,
            size_bytes,
            created,
            parent,
            vm,
            details,
            ..
        } = record;
        details.check()?;
        let (details, vm) = (to_json(details)?, to_json(vm)?);
        let values = params![
            id,
            kind.to_string(),
            size_bytes.cast_signed(),
            created,
            parent,
            details,
            vm
        ];
        self.run("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", values)?;
        self.set_stacks(record)
    }

    /// Changes a disk's size, parent, details, layers and VM. The caller holds its edit lock.
    pub fn update(&self, disk: &Record) -> Result<()> {
        let old = self.catalog.reload(disk.id)?;
        let (details, vm) = (to_json(&disk.details)?, to_json(&disk.vm)?);
        let values = params![
            disk.size_bytes.cast_signed(),
            disk.parent,
            details,
            vm,
            disk.id
        ];
        self.run(
            "UPDATE records SET size_bytes = ?, parent = ?, details = ?, vm = ? WHERE id = ?",
            values,
        )?;
        self.set_stacks(disk)?;
        let kept = disk.all_layers();
        self.release_layers(
            old.all_layers()
                .into_iter()
                .filter(|layer| !kept.contains(layer)),
        )
    }

    /// Rows that stay the same are left alone, so that a snapshot writes only a few pages.
    fn set_stacks(&self, record: &Record) -> Result<()> {
        let set = "INSERT INTO stacks VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET layer = ?4 WHERE layer != ?4";
        let trim = "DELETE FROM stacks WHERE record = ? AND part = ? AND position >= ?";
        self.touch(Subject::Record(record.id));
        for part in Part::ALL {
            let (layers, part) = (
                record.part(part).map_or(Vec::new(), |part| part.layers),
                part.to_string(),
            );
            if layers.len() > MAX_LAYERS {
                return Err(
                    Code::Failed.error(format!("a stack holds at most {MAX_LAYERS} layers"))
                );
            }
            let mut position = 0;
            for layer in layers {
                self.run(set, params![record.id, part, position, layer])?;
                position += 1;
                if self.catalog.is_removed(layer)? {
                    self.forget_removed(layer)?;
                }
            }
            self.run(trim, params![record.id, part, position])?;
        }
        Ok(())
    }
}
