//! Questions to the catalog.

use rusqlite::{OptionalExtension, Params, Row, params};

use super::{Catalog, Entry, Kind, Origin, Record};
use crate::id::{LayerId, RecordId};
use crate::name::{Name, Reference};
use crate::{Code, Context, Result};

/// One of a record's generations in a store.
#[derive(Clone, Debug, serde::Serialize)]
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
            let layers =
                self.rows("SELECT layer FROM stacks WHERE record = ? ORDER BY position", [id], |row| {
                    row.get(0)
                })?;
            let mut query = self
                .db
                .prepare_cached("SELECT kind, size_bytes, created, parent FROM records WHERE id = ?")?;
            let record = query.query_row([id], |row| {
                let kind = if row.get::<_, String>(0)? == "disk" { Kind::Disk } else { Kind::Snapshot };
                Ok(Record {
                    id,
                    kind,
                    size_bytes: unsigned(row, 1)?,
                    created: row.get(2)?,
                    parent: row.get(3)?,
                    layers,
                })
            });
            Ok(record.optional()?)
        })
    }

    /// The record with this ID, which the caller has seen before.
    pub fn reload(&self, id: RecordId) -> Result<Record> {
        self.record(id)?.ok_or_else(|| Code::NotFound.error(format!("{id} has been removed")))
    }

    /// What a reference means on this host. Where several stores have given a name generations,
    /// those of `store` come first.
    pub fn find(&self, reference: &Reference, store: &str) -> Result<Option<Entry>> {
        const FIRST: &str = "ORDER BY generation = 0 DESC, store = ?2 DESC, generation DESC LIMIT 1";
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
        let taken = self.entries("name = ? AND generation = 0", [name.as_str()])?.pop();
        taken.map_or(Ok(()), |entry| Err(entry.taken("choose another name, or free it with \"snapblk rm\"")))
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

    /// The generations that a snapshot is known to have.
    pub fn generations(&self, id: RecordId) -> Result<Vec<Generation>> {
        self.rows(
            "SELECT store, name, generation FROM names WHERE record = ? AND generation > 0",
            [id],
            |row| Ok(Generation { store: row.get(0)?, name: row.get(1)?, generation: unsigned(row, 2)? }),
        )
    }

    /// Whether any record has the layer in its stack.
    pub fn is_referenced(&self, layer: LayerId) -> Result<bool> {
        Ok(self.db.prepare_cached("SELECT 1 FROM stacks WHERE layer = ?")?.exists([layer])?)
    }

    /// The layers that only this record has in its stack.
    pub fn exclusive_layers(&self, id: RecordId) -> Result<Vec<LayerId>> {
        let query = "SELECT layer FROM stacks WHERE record = ?1 AND NOT EXISTS (
                         SELECT 1 FROM stacks AS other WHERE other.layer = stacks.layer AND other.record != ?1)";
        self.rows(query, [id], |row| row.get(0))
    }

    /// The copies of a layer that stores are known to have, with that in `store` first.
    pub fn origins(&self, layer: LayerId, store: &str) -> Result<Vec<Origin>> {
        let query = "SELECT origin FROM origins WHERE layer = ? ORDER BY store = ? DESC";
        let texts: Vec<String> = self.rows(query, params![layer, store], |row| row.get(0))?;
        let parse = |text: &String| {
            serde_json::from_str(text).map_err(|error| Code::Corrupt.error(error.to_string()))
        };
        texts
            .iter()
            .map(parse)
            .collect::<Result<_>>()
            .context(|| format!("cannot read the origin of layer {layer}"))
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
                Ok(Entry { name: name.try_into()?, generation, record: self.reload(id)? })
            });
            entries.collect()
        })
    }

    fn rows<T>(
        &self,
        query: &str,
        parameters: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.db.prepare_cached(query)?.query_map(parameters, read)?.collect::<rusqlite::Result<_>>()?)
    }
}
