//! Gives records their names, and takes them away. A record lives for as long as it has a name.

use rusqlite::{ToSql, params};

use super::entry::Entry;
use super::lookup::{Generation, LOCAL_GENERATION};
use super::record::Record;
use super::subject::Subject;
use super::transaction::Edit;
use crate::model::id::RecordId;
use crate::model::name::{Name, Reference};
use crate::{Code, Result};

/// Selects the row of one generation in one store.
const ONE_GENERATION: &str = "name = ? AND generation = ? AND store = ?";

impl Edit<'_> {
    /// Adds a new record under a local name, which must be free.
    pub fn add(&self, name: &Name, record: &Record) -> Result<Entry> {
        self.catalog.check_free(name)?;
        self.insert(record)?;
        let add_name = "INSERT INTO names VALUES (?, 0, '', ?)";
        self.run(add_name, params![name.as_str(), record.id])?;
        Ok(Entry::local(name.clone(), record.clone()))
    }

    /// Notes that a snapshot is a generation of `name` in `store`. Adds the snapshot too, if it is
    /// new to this host.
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

        let number = generation.cast_signed();
        let key = params![name.as_str(), number, store];
        let replaced = self.catalog.entries(ONE_GENERATION, key)?;
        self.touch(Subject::Record(record.id));
        let row = params![name.as_str(), number, store, record.id];
        self.run("REPLACE INTO names VALUES (?, ?, ?, ?)", row)?;

        // A store that has lost a generation can give its number to another snapshot. Nobody
        // removed the old snapshot, and this host may have its last copy, so it must keep a name.
        for old in replaced {
            self.name_if_nameless(old.record.id)?;
        }
        Ok(Entry {
            name: name.clone(),
            generation: Some(generation),
            record: record.clone(),
        })
    }

    /// Removes the names that a reference means on this host, and returns their entries.
    ///
    /// | reference | what is removed |
    /// | --- | --- |
    /// | an ID | every name of that record |
    /// | `NAME@N` | that generation, from `store` if stores disagree on its snapshot |
    /// | a local name | that name, and its generations that are the same record |
    /// | any other name | all of its generations |
    pub fn remove(&self, reference: &Reference, store: &str) -> Result<Vec<Entry>> {
        let found = self.catalog.get(reference, store)?;
        match reference {
            Reference::Id(id) => self.remove_where("record = ?", params![id]),
            Reference::Name(name) | Reference::Latest(name) if found.generation.is_some() => {
                self.remove_where("name = ?", params![name.as_str()])
            }
            _ => self.remove_entry(&found),
        }
    }

    /// Removes an entry, if its name still leads to its record. With a local name go its generations that are the
    /// same record.
    pub fn remove_entry(&self, entry: &Entry) -> Result<Vec<Entry>> {
        let name = entry.name.as_str();
        let id = entry.record.id;
        match entry.generation {
            None => self.remove_where("name = ? AND record = ?", params![name, id]),
            Some(_) => self.remove_where(
                "name = ? AND generation = ? AND record = ?",
                params![name, generation_column(entry), id],
            ),
        }
    }

    fn remove_where(&self, condition: &str, values: &[&dyn ToSql]) -> Result<Vec<Entry>> {
        let mut removed = self.catalog.entries(condition, values)?;
        self.run(&format!("DELETE FROM names WHERE {condition}"), values)?;

        // A snapshot can have one name both locally and in stores. That is reported once.
        removed.dedup_by(|later, earlier| {
            later.name == earlier.name && later.record.id == earlier.record.id
        });
        for entry in &removed {
            self.delete_if_nameless(&entry.record)?;
        }
        Ok(removed)
    }

    /// Notes that a generation has been removed from a store. Returns its snapshot, if this host
    /// knew of it. The snapshot goes too, unless it has another name.
    pub fn forget_generation(
        &self,
        store: &str,
        name: &Name,
        generation: u64,
    ) -> Result<Option<Record>> {
        let key = params![name.as_str(), generation.cast_signed(), store];
        let Some(known) = self.catalog.entries(ONE_GENERATION, key)?.pop() else {
            return Ok(None);
        };
        self.run(&format!("DELETE FROM names WHERE {ONE_GENERATION}"), key)?;
        self.delete_if_nameless(&known.record)?;
        Ok(Some(known.record))
    }

    /// Notes that a store has lost a generation that nobody removed. The snapshot stays, under a
    /// new name if it has no other.
    pub fn disown_generation(&self, store: &str, entry: &Entry) -> Result<()> {
        let id = entry.record.id;
        let key = params![entry.name.as_str(), generation_column(entry), store, id];
        let delete = format!("DELETE FROM names WHERE {ONE_GENERATION} AND record = ?");
        self.run(&delete, key)?;
        self.name_if_nameless(id)
    }

    /// Gives a record back those of its names that are still free. If none is, it gets a new one.
    pub(super) fn restore_names(
        &self,
        id: RecordId,
        local_names: &[Name],
        generations: &[Generation],
    ) -> Result<()> {
        let add_name = "INSERT OR IGNORE INTO names VALUES (?, ?, ?, ?)";
        for name in local_names {
            let number = LOCAL_GENERATION.cast_signed();
            self.run(add_name, params![name.as_str(), number, "", id])?;
        }
        for pushed in generations {
            let number = pushed.generation.cast_signed();
            self.run(add_name, params![pushed.name, number, pushed.store, id])?;
        }
        self.name_if_nameless(id)
    }

    /// Keeps a record that nobody has removed. If it has no name left, it gets one under
    /// `recovered/`.
    fn name_if_nameless(&self, id: RecordId) -> Result<()> {
        self.touch(Subject::Record(id));
        let add_name = "
            INSERT INTO names SELECT ?2, 0, '', id FROM records
            WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM names WHERE record = ?1)";
        self.run(add_name, params![id, Name::recovered(id).as_str()])
    }

    fn delete_if_nameless(&self, record: &Record) -> Result<()> {
        self.touch(Subject::Record(record.id));
        let delete = "
            DELETE FROM records
            WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM names WHERE record = ?1)";
        self.run(delete, [record.id])?;
        self.release_layers(&record.all_layers())
    }
}

/// An entry's generation, as its row has it.
fn generation_column(entry: &Entry) -> i64 {
    entry.generation.unwrap_or(LOCAL_GENERATION).cast_signed()
}
