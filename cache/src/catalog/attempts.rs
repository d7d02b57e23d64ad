//! The snapshots that each disk has tried to publish.
//!
//! They let a disk recognize a generation as its own. The disk's ID cannot do that, since a copy of
//! the root has a disk with the same ID.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::connection::Catalog;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::RecordId;

/// A snapshot of a disk that may have become a generation of a name in a store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    /// The store's URL.
    pub store: String,
    /// The name in that store.
    pub name: String,
    /// The snapshot.
    pub snapshot: RecordId,
}

impl Catalog {
    /// A disk's attempts. For each name, these are the last one that is known to have worked, and
    /// all that came after it.
    pub fn attempts(&self, disk: RecordId) -> Result<Vec<Attempt>> {
        let query = "SELECT store, name, snapshot FROM attempts WHERE disk = ? ORDER BY 1, 2, 3";
        self.rows(query, [disk], |row| {
            Ok(Attempt {
                store: row.get(0)?,
                name: row.get(1)?,
                snapshot: row.get(2)?,
            })
        })
    }
}

impl Edit<'_> {
    /// Notes an attempt before it is made. Does nothing if the disk has been removed.
    pub fn add_attempt(&self, disk: RecordId, attempt: &Attempt) -> Result<()> {
        self.touch(Subject::Record(disk));
        let add = "INSERT OR IGNORE INTO attempts SELECT id, ?2, ?3, ?4 FROM records WHERE id = ?1";
        let values = params![disk, attempt.store, attempt.name, attempt.snapshot];
        self.run(add, values)
    }

    /// If `published` is one of the disk's attempts, forgets its other attempts at the same name.
    pub fn forget_earlier_attempts(&self, disk: RecordId, published: &Attempt) -> Result<()> {
        self.touch(Subject::Record(disk));
        if !self.catalog.attempts(disk)?.contains(published) {
            return Ok(());
        }
        let delete =
            "DELETE FROM attempts WHERE disk = ? AND store = ? AND name = ? AND snapshot != ?";
        let values = params![disk, published.store, published.name, published.snapshot];
        self.run(delete, values)
    }
}
