//! Finds records by their names, and the names of a record.
//!
//! The table `names` has both kinds of name. A *local* name exists only on this host, and its row
//! has generation 0 and an empty store. Any other row is a generation of a name in a store.

use rusqlite::{Params, params};
use serde::{Deserialize, Serialize};

use super::connection::{Catalog, u64_column};
use super::entry::Entry;
use crate::model::id::RecordId;
use crate::model::name::{Name, Reference};
use crate::{Code, Result};

/// The generation that the row of a local name has.
pub(super) const LOCAL_GENERATION: u64 = 0;

/// Picks the best match: a local name, then the store `?2`, then the newest generation.
const BEST_MATCH: &str = "ORDER BY generation = 0 DESC, store = ?2 DESC, generation DESC LIMIT 1";

/// One of a record's generations in a store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Generation {
    /// The store's URL.
    pub store: String,
    /// The name in that store.
    pub name: String,
    /// The generation's number.
    pub generation: u64,
}

/// One row of `names`, without its store.
struct NameRow {
    name: String,
    generation: u64,
    record: RecordId,
}

impl Catalog {
    /// What a reference means on this host. If a name has generations in several stores, those in
    /// `store` come first.
    pub fn find(&self, reference: &Reference, store: &str) -> Result<Option<Entry>> {
        match reference {
            Reference::Name(name) => self.best_entry("name = ?1", params![name.as_str(), store]),
            Reference::Id(id) => self.best_entry("record = ?1", params![id, store]),
            Reference::Generation(name, number) => {
                let values = params![name.as_str(), store, number.cast_signed()];
                self.best_entry("name = ?1 AND generation = ?3", values)
            }
            // Only the store knows which generation is the latest.
            Reference::Latest(_) => Ok(None),
        }
    }

    fn best_entry(&self, condition: &str, parameters: impl Params) -> Result<Option<Entry>> {
        let condition = format!("{condition} {BEST_MATCH}");
        Ok(self.entries(&condition, parameters)?.pop())
    }

    /// Like [`Self::find`], for something that must be on this host.
    pub fn get(&self, reference: &Reference, store: &str) -> Result<Entry> {
        if let Some(entry) = self.find(reference, store)? {
            return Ok(entry);
        }
        let root = self.root.path().display();
        Err(Code::NotFound.error(format!(
            "no disk or snapshot \"{reference}\" in {root}; \"snapblk ls\" shows what is there"
        )))
    }

    /// Fails if the local name is taken.
    pub fn check_free(&self, name: &Name) -> Result<()> {
        let mut entries = self.entries("name = ? AND generation = 0", [name.as_str()])?;
        match entries.pop() {
            Some(entry) => {
                Err(entry.name_taken_error("choose another name, or free it with \"snapblk rm\""))
            }
            None => Ok(()),
        }
    }

    /// Everything whose name starts with `prefix`, in order of name. A generation that is also the
    /// local snapshot of the same name is listed once, as the local one.
    pub fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        // Every character of a name sorts before char(127).
        let condition = "
            name >= ?1 AND name < ?1 || char(127)
            AND (generation = 0 OR NOT EXISTS (
                SELECT 1 FROM names AS local
                WHERE local.name = names.name AND local.generation = 0
                    AND local.record = names.record))
            GROUP BY name, generation, record
            ORDER BY name, generation";
        self.entries(condition, [prefix])
    }

    /// Every disk, in order of name.
    pub fn disks(&self) -> Result<Vec<Entry>> {
        let condition = "record IN (SELECT id FROM records WHERE kind = 'disk') ORDER BY name";
        self.entries(condition, [])
    }

    /// A record's local names.
    pub(super) fn local_names(&self, id: RecordId) -> Result<Vec<Name>> {
        let query = "SELECT name FROM names WHERE record = ? AND generation = 0 ORDER BY name";
        let names: Vec<String> = self.values(query, [id])?;
        names.into_iter().map(Name::try_from).collect()
    }

    /// The generations that a snapshot is known to have.
    pub fn generations(&self, id: RecordId) -> Result<Vec<Generation>> {
        let query = "
            SELECT store, name, generation FROM names WHERE record = ? AND generation > 0
            ORDER BY store, name, generation";
        self.rows(query, [id], |row| {
            Ok(Generation {
                store: row.get(0)?,
                name: row.get(1)?,
                generation: u64_column(row, 2)?,
            })
        })
    }

    /// The numbers of the generations of a name in a store that this host has.
    pub fn generations_of_name(&self, store: &str, name: &Name) -> Result<Vec<u64>> {
        let query = "SELECT generation FROM names WHERE name = ? AND store = ? AND generation > 0";
        self.rows(query, params![name.as_str(), store], |row| {
            u64_column(row, 0)
        })
    }

    /// The entries whose rows of `names` meet a condition.
    ///
    /// `condition` must be one of our own literals. Users' text only ever goes in `parameters`.
    pub(super) fn entries(&self, condition: &str, parameters: impl Params) -> Result<Vec<Entry>> {
        let query = format!("SELECT name, generation, record FROM names WHERE {condition}");
        self.consistently(|| {
            let rows = self.rows(&query, parameters, |row| {
                Ok(NameRow {
                    name: row.get(0)?,
                    generation: u64_column(row, 1)?,
                    record: row.get(2)?,
                })
            })?;
            rows.into_iter().map(|row| self.entry_of(row)).collect()
        })
    }

    fn entry_of(&self, row: NameRow) -> Result<Entry> {
        let generation = match row.generation {
            LOCAL_GENERATION => None,
            number => Some(number),
        };
        Ok(Entry {
            name: row.name.try_into()?,
            generation,
            record: self.reload(row.record)?,
        })
    }
}
