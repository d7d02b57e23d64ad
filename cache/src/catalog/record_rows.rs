//! Reads and writes a record, which is one row of `records` and a row of `stacks` for each layer.

use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use super::connection::{Catalog, u64_column};
use super::json::{json_column, to_json};
use super::parts::StackName;
use super::record::{Details, Kind, Record};
use super::subject::Subject;
use super::transaction::Edit;
use super::vm_column;
use crate::model::id::{LayerId, RecordId};
use crate::model::limits::MAX_LAYERS;
use crate::model::shared_layers::SharedLayers;
use crate::{Code, Result};

/// The column `details`.
#[derive(Serialize, Deserialize)]
struct DetailsColumn {
    #[serde(flatten)]
    details: Details,
    #[serde(default, skip_serializing_if = "SharedLayers::is_default")]
    shared_layers: SharedLayers,
}

impl DetailsColumn {
    fn write(record: &Record) -> Result<String> {
        to_json(&Self {
            details: record.details.clone(),
            shared_layers: record.shared_layers,
        })
    }
}

impl Catalog {
    /// The record with this ID, if there is one.
    pub fn record(&self, id: RecordId) -> Result<Option<Record>> {
        self.consistently(|| {
            let query =
                "SELECT kind, size_bytes, created, parent, details, vm FROM records WHERE id = ?";
            let Some(mut record) = self.rows(query, [id], |row| read_record(id, row))?.pop() else {
                return Ok(None);
            };

            // The layers of a VM are in the record's `vm` too, so only the disk's are read here.
            let query =
                "SELECT layer FROM stacks WHERE record = ? AND part = 'disk' ORDER BY position";
            record.layers = self.values(query, [id])?;
            Ok(Some(record))
        })
    }

    /// Reads a record that the caller has seen before. Fails if it has been removed since.
    pub fn reload(&self, id: RecordId) -> Result<Record> {
        match self.record(id)? {
            Some(record) => Ok(record),
            None => Err(Code::NotFound.error(format!("{id} has been removed"))),
        }
    }

    /// The latest snapshot that was imported from a container image.
    pub fn import_of(&self, source: &str) -> Result<Option<RecordId>> {
        let query = "
            SELECT id FROM records
            WHERE kind = 'snapshot' AND parent IS NULL AND details ->> '$.image.source' = ?
            ORDER BY created DESC LIMIT 1";
        Ok(self.values(query, [source])?.pop())
    }
}

/// Converts a row of `records` to a record that has no layers yet.
fn read_record(id: RecordId, row: &Row<'_>) -> Result<Record> {
    let kind: String = row.get(0)?;
    let kind = if kind == "disk" {
        Kind::Disk
    } else {
        Kind::Snapshot
    };
    let DetailsColumn {
        details,
        shared_layers,
    } = json_column(row, 4)?;
    Ok(Record {
        id,
        kind,
        size_bytes: u64_column(row, 1)?,
        created: row.get(2)?,
        parent: row.get(3)?,
        details,
        shared_layers,
        vm: vm_column::read(row, 5)?,
        layers: Vec::new(),
    })
}

impl Edit<'_> {
    /// Adds a record. The caller gives it a name in the same transaction.
    pub(super) fn insert(&self, record: &Record) -> Result<()> {
        record.details.check()?;
        let values = params![
            record.id,
            record.kind.to_string(),
            record.size_bytes.cast_signed(),
            record.created,
            record.parent,
            DetailsColumn::write(record)?,
            vm_column::write(record)?,
        ];
        self.run("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", values)?;
        self.set_stacks(record)
    }

    /// Changes a disk's size, parent, details, layers and VM. The caller holds its edit lock.
    pub fn update(&self, disk: &Record) -> Result<()> {
        let old = self.catalog.reload(disk.id)?;

        let update =
            "UPDATE records SET size_bytes = ?, parent = ?, details = ?, vm = ? WHERE id = ?";
        let values = params![
            disk.size_bytes.cast_signed(),
            disk.parent,
            DetailsColumn::write(disk)?,
            vm_column::write(disk)?,
            disk.id,
        ];
        self.run(update, values)?;
        self.set_stacks(disk)?;

        let kept = disk.all_layers();
        let mut dropped = old.all_layers();
        dropped.retain(|layer| !kept.contains(layer));
        self.release_layers(&dropped)
    }

    fn set_stacks(&self, record: &Record) -> Result<()> {
        self.touch(Subject::Record(record.id));
        let mut names = Vec::new();
        for (name, contents) in record.stacks() {
            self.set_stack(record.id, name, &contents.layers)?;
            names.push(name.to_string());
        }

        let query = "SELECT DISTINCT part FROM stacks WHERE record = ?";
        for part in self.catalog.values::<String>(query, [record.id])? {
            if !names.contains(&part) {
                let delete = "DELETE FROM stacks WHERE record = ? AND part = ?";
                self.run(delete, params![record.id, part])?;
            }
        }
        Ok(())
    }

    fn set_stack(&self, id: RecordId, name: StackName, layers: &[LayerId]) -> Result<()> {
        if layers.len() > MAX_LAYERS {
            return Err(Code::Failed.error(format!("a stack holds at most {MAX_LAYERS} layers")));
        }
        let part = name.to_string();

        // Rows that stay the same are left alone, so that a snapshot writes only a few pages.
        let set_layer = "
            INSERT INTO stacks VALUES (?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET layer = ?4 WHERE layer != ?4";
        let mut position = 0;
        for &layer in layers {
            self.run(set_layer, params![id, part, position, layer])?;
            // A layer that was removed can come back, as with a pull, and is then no longer
            // garbage.
            if self.catalog.is_removed(layer)? {
                self.forget_removed(layer)?;
            }
            position += 1;
        }

        let delete_rest = "DELETE FROM stacks WHERE record = ? AND part = ? AND position >= ?";
        self.run(delete_rest, params![id, part, position])
    }
}
