//! Finds records by their names, and the names of a record.

use rusqlite::{Params, params};

use super::connection::{Catalog, unsigned};
use super::entry::Entry;
use crate::model::id::RecordId;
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

impl Catalog {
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

    /// Every disk, in order of name.
    pub fn disks(&self) -> Result<Vec<Entry>> {
        self.entries(
            "record IN (SELECT id FROM records WHERE kind = 'disk') ORDER BY name",
            [],
        )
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
