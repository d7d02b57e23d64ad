//! Gives records their names, and takes them away. A record lives for as long as it has a name.

use rusqlite::params;

use super::entry::Entry;
use super::record::Record;
use super::subject::Subject;
use super::transaction::Edit;
use crate::model::id::RecordId;
use crate::model::name::{Name, Reference};
use crate::{Code, Result};

impl Edit<'_> {
    /// Adds a new record under a local name that nothing has yet.
    pub fn add(&self, name: &Name, record: &Record) -> Result<Entry> {
        self.catalog.check_free(name)?;
        self.insert(record)?;
        self.run(
            "INSERT INTO names VALUES (?, 0, '', ?)",
            params![name.as_str(), record.id],
        )?;
        Ok(Entry::local(name.clone(), record.clone()))
    }

    /// Notes that a snapshot is a generation of `name` in `store`, and adds the snapshot if it is new here.
    pub fn add_generation(
        &self,
        store: &str,
        name: &Name,
        generation: u64,
        record: &Record,
    ) -> Result<Entry> {
        match self.catalog.record(record.id)? {
            None => self.insert(record)?,
            Some(known) if known == *record => {}
            Some(_) => {
                let message =
                    format!("{name}@{generation} has the ID of a different record on this host");
                return Err(Code::Corrupt.error(message));
            }
        }
        let key = params![name.as_str(), generation.cast_signed(), store];
        let replaced = self
            .catalog
            .entries("name = ? AND generation = ? AND store = ?", key)?;
        self.touch(Subject::Record(record.id));
        self.run(
            "REPLACE INTO names VALUES (?, ?, ?, ?)",
            [key[0], key[1], key[2], &record.id],
        )?;
        // A store that has lost a generation can give its number to another snapshot. Nobody removed the old one,
        // and this host may have its last copy.
        replaced
            .iter()
            .try_for_each(|old| self.name_if_nameless(old.record.id))?;
        Ok(Entry {
            name: name.clone(),
            generation: Some(generation),
            record: record.clone(),
        })
    }

    /// Removes what a reference names on this host: a local name, one generation, every generation
    /// of a name that is not local, or every name of an ID. Returns the entries that went.
    ///
    /// If two stores gave a generation's number to different snapshots, only that of `store` goes.
    pub fn remove(&self, reference: &Reference, store: &str) -> Result<Vec<Entry>> {
        let first = self.catalog.get(reference, store)?;
        let (name, id) = (first.name.as_str(), first.record.id);
        let generation = first.generation.unwrap_or(0).cast_signed();
        let (condition, values) = match reference {
            Reference::Id(_) => ("record = ?", params![id]),
            Reference::Generation(..) => (
                "name = ? AND generation = ? AND record = ?",
                params![name, generation, id],
            ),
            _ if first.generation.is_none() => ("name = ? AND record = ?", params![name, id]),
            _ => ("name = ?", params![name]),
        };
        let mut removed = self.catalog.entries(condition, values)?;
        self.run(&format!("DELETE FROM names WHERE {condition}"), values)?;
        removed.dedup_by(|later, earlier| {
            later.name == earlier.name && later.record.id == earlier.record.id
        });
        removed
            .iter()
            .try_for_each(|entry| self.drop_if_nameless(&entry.record))?;
        Ok(removed)
    }

    /// Notes that a store no longer has a generation. Returns the snapshot that it was, if this host knew of it.
    pub fn forget_generation(
        &self,
        store: &str,
        name: &Name,
        generation: u64,
    ) -> Result<Option<Record>> {
        const WHICH: &str = "name = ? AND generation = ? AND store = ?";
        let key = params![name.as_str(), generation.cast_signed(), store];
        let Some(known) = self.catalog.entries(WHICH, key)?.pop() else {
            return Ok(None);
        };
        self.run(&format!("DELETE FROM names WHERE {WHICH}"), key)?;
        self.drop_if_nameless(&known.record)
            .map(|()| Some(known.record))
    }

    /// Notes that a store lacks a generation which nobody has removed. Its snapshot stays, if need be under a new name.
    pub fn disown_generation(&self, store: &str, entry: &Entry) -> Result<()> {
        let key = params![
            entry.name.as_str(),
            entry.generation.unwrap_or(0).cast_signed(),
            store,
            entry.record.id
        ];
        self.run(
            "DELETE FROM names WHERE name = ? AND generation = ? AND store = ? AND record = ?",
            key,
        )?;
        self.name_if_nameless(entry.record.id)
    }

    /// Gives a record that has lost its names, and that nobody has removed, one under `recovered/`.
    pub(super) fn name_if_nameless(&self, id: RecordId) -> Result<()> {
        self.touch(Subject::Record(id));
        let add = "INSERT INTO names SELECT ?2, 0, '', id FROM records
            WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM names WHERE record = ?1)";
        self.run(add, params![id, Name::recovered(id).as_str()])
    }

    fn drop_if_nameless(&self, record: &Record) -> Result<()> {
        self.touch(Subject::Record(record.id));
        self.run(
            "DELETE FROM records WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM names WHERE record = ?1)",
            [record.id],
        )?;
        self.release_layers(record.all_layers())
    }
}
