//! Questions to the catalog.

use rusqlite::{Params, Row, params};

use super::connection::Catalog;
use super::json::from_json;
use super::record::{Entry, Kind, Record};
use crate::model::id::{LayerId, RecordId};
use crate::model::name::{Name, Reference};
use crate::{Code, Result};

/// One of a record's generations in a store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Generation {
    /// The store's URL.
    pub store: String,
    /// The name there.
    pub name: String,
    /// Its number.
    pub generation: u64,
}

fn unsigned(row: &Row<'_>, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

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

    /// What a reference means on this host. Where several stores have given a name generations,
    /// those of `store` come first.
    pub fn find(&self, reference: &Reference, store: &str) -> Result<Option<Entry>> {
        const FIRST: &str =
            "ORDER BY generation = 0 DESC, store = ?2 DESC, generation DESC LIMIT 1";
        let mut found = match reference {
            Reference::Name(name) => {
                self.entries(&format!("name = ?1 {FIRST}"), params![name.as_str(), store])
            }
            Reference::Id(id) => self.entries(&format!("record = ?1 {FIRST}"), params![id, store]),
            Reference::Generation(name, number) => self.entries(
                &format!("name = ?1 AND generation = ?3 {FIRST}"),
                params![name.as_str(), store, number.cast_signed()],
            ),
            Reference::Latest(_) => Ok(Vec::new()),
        }?;
        Ok(found.pop())
    }

    /// Like [`Self::find`], for something that must be on this host.
    pub fn get(&self, reference: &Reference, store: &str) -> Result<Entry> {
        self.find(reference, store)?.ok_or_else(|| {
            Code::NotFound.error(format!(
                "no disk or snapshot \"{reference}\" in {}; \"snapblk ls\" shows what is there",
                self.root.path().display()
            ))
        })
    }

    /// Fails if the local name is taken.
    pub fn check_free(&self, name: &Name) -> Result<()> {
        let taken = self
            .entries("name = ? AND generation = 0", [name.as_str()])?
            .pop();
        taken.map_or(Ok(()), |entry| {
            Err(entry.taken("choose another name, or free it with \"snapblk rm\""))
        })
    }

    /// Everything whose name starts with `prefix`, in order of name. A generation that is also the
    /// local snapshot of the same name is listed once, as the local one.
    pub fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.entries(
            "name >= ?1 AND name < ?1 || char(127) AND (generation = 0 OR NOT EXISTS (
                 SELECT 1 FROM names AS local
                 WHERE local.name = names.name AND local.generation = 0 AND local.record = names.record))
             GROUP BY name, generation, record ORDER BY name, generation",
            [prefix],
        )
    }

    /// The names that a record has on this host alone.
    pub fn local_names(&self, id: RecordId) -> Result<Vec<Name>> {
        let query = "SELECT name FROM names WHERE record = ? AND generation = 0 ORDER BY name";
        let names: Vec<String> = self.rows(query, [id], |row| row.get(0))?;
        names.into_iter().map(Name::try_from).collect()
    }

    /// The generations that a snapshot is known to have.
    pub fn generations(&self, id: RecordId) -> Result<Vec<Generation>> {
        self.rows(
            "SELECT store, name, generation FROM names WHERE record = ? AND generation > 0 ORDER BY 1, 2, 3",
            [id],
            |row| Ok(Generation { store: row.get(0)?, name: row.get(1)?, generation: unsigned(row, 2)? }),
        )
    }

    /// Whether any record has the layer in its stack.
    pub fn is_referenced(&self, layer: LayerId) -> Result<bool> {
        Ok(self
            .db()?
            .prepare_cached("SELECT 1 FROM stacks WHERE layer = ?")?
            .exists([layer])?)
    }

    /// Whether the layer's last record was removed or changed on purpose.
    pub fn is_removed(&self, layer: LayerId) -> Result<bool> {
        Ok(self
            .db()?
            .prepare_cached("SELECT 1 FROM removed_layers WHERE layer = ?")?
            .exists([layer])?)
    }

    /// Every such layer.
    pub fn removed_layers(&self) -> Result<Vec<LayerId>> {
        self.rows("SELECT layer FROM removed_layers", [], |row| row.get(0))
    }

    /// The layers that only this record has in its stack.
    pub fn exclusive_layers(&self, id: RecordId) -> Result<Vec<LayerId>> {
        let query = "SELECT layer FROM stacks WHERE record = ?1 AND NOT EXISTS (
                         SELECT 1 FROM stacks AS other WHERE other.layer = stacks.layer AND other.record != ?1)";
        self.rows(query, [id], |row| row.get(0))
    }

    /// This layer and those above it, in each VM's memory that has it.
    pub fn memory_from(&self, layer: LayerId) -> Result<Vec<LayerId>> {
        let query = "SELECT DISTINCT above.layer FROM stacks AS own JOIN stacks AS above USING (record, part)
            WHERE own.layer = ? AND part = 'memory' AND above.position >= own.position";
        self.rows(query, [layer], |row| row.get(0))
    }

    /// Whether a generation in this store is known to have the layer.
    pub(crate) fn has_generation_with(&self, layer: LayerId, store: &str) -> Result<bool> {
        let query =
            "SELECT 1 FROM stacks CROSS JOIN names USING (record) WHERE layer = ? AND store = ?";
        Ok(self
            .db()?
            .prepare_cached(query)?
            .exists(params![layer, store])?)
    }

    /// Whether any record that has the layer is more than a copy of a store's: anything but a pushed snapshot
    /// without a pin, or a clean persistent disk on such a snapshot.
    pub(crate) fn has_own_record_with(&self, layer: LayerId) -> Result<bool> {
        let query = "SELECT 1 FROM stacks AS own WHERE own.layer = ?1 AND (
            EXISTS (SELECT 1 FROM pins WHERE pins.record = own.record)
            OR NOT EXISTS (SELECT 1 FROM names WHERE names.record = own.record AND generation > 0)
                AND NOT EXISTS (SELECT 1 FROM persistent
                    CROSS JOIN names ON names.record = unhex(standing ->> 'snapshot')
                    CROSS JOIN stacks AS base ON base.record = names.record
                    WHERE disk = own.record AND standing ->> 'state' = 'clean' AND generation > 0 AND base.layer = ?1))";
        Ok(self.db()?.prepare_cached(query)?.exists([layer])?)
    }

    /// The snapshots that have the layer.
    pub fn snapshots_with(&self, layer: LayerId) -> Result<Vec<RecordId>> {
        let query = "SELECT record FROM stacks CROSS JOIN records ON id = record WHERE layer = ? AND kind = 'snapshot'";
        self.rows(query, [layer], |row| row.get(0))
    }

    /// Every disk, in order of name.
    pub fn disks(&self) -> Result<Vec<Entry>> {
        self.entries(
            "record IN (SELECT id FROM records WHERE kind = 'disk') ORDER BY name",
            [],
        )
    }

    /// The latest snapshot that was imported from a container image.
    pub fn import_of(&self, source: &str) -> Result<Option<RecordId>> {
        let query = "SELECT id FROM records WHERE kind = 'snapshot' AND parent IS NULL
            AND details ->> '$.image.source' = ? ORDER BY created DESC LIMIT 1";
        Ok(self.rows(query, [source], |row| row.get(0))?.pop())
    }

    /// Whether a snapshot is pinned in the cache.
    pub fn is_pinned(&self, id: RecordId) -> Result<bool> {
        Ok(self
            .db()?
            .prepare_cached("SELECT 1 FROM pins WHERE record = ?")?
            .exists([id])?)
    }

    /// The layers that only the names with this prefix have in their stacks.
    pub fn layers_only_under(&self, prefix: &str) -> Result<Vec<LayerId>> {
        let query = "SELECT layer FROM stacks JOIN names USING (record) WHERE name >= ?1 AND name < ?1 || char(127)
            EXCEPT SELECT layer FROM stacks JOIN names USING (record) WHERE name < ?1 OR name >= ?1 || char(127)";
        self.rows(query, [prefix], |row| row.get(0))
    }

    /// `condition` is one of our own literals. Users' text only ever arrives as parameters.
    pub(super) fn entries(&self, condition: &str, parameters: impl Params) -> Result<Vec<Entry>> {
        self.consistently(|| {
            let query = format!("SELECT name, generation, record FROM names WHERE {condition}");
            let rows = self.rows(&query, parameters, |row| {
                Ok((row.get::<_, String>(0)?, unsigned(row, 1)?, row.get(2)?))
            })?;
            let entries = rows.into_iter().map(|(name, generation, id)| {
                let generation = (generation > 0).then_some(generation);
                Ok(Entry {
                    name: name.try_into()?,
                    generation,
                    record: self.reload(id)?,
                })
            });
            entries.collect()
        })
    }
}
