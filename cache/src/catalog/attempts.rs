//! The snapshots that each disk has tried to publish.
//!
//! A disk's ID cannot show that a generation is its own, since a copy of the root has a disk with the same ID.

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
    /// The name.
    pub name: String,
    /// The snapshot.
    pub snapshot: RecordId,
}

impl Catalog {
    /// For each name, a disk's last attempt that is known to have worked, and those since.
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
    /// Notes an attempt before it is made. A disk that has been removed has none.
    pub fn add_attempt(&self, disk: RecordId, attempt: &Attempt) -> Result<()> {
        self.touch(Subject::Record(disk));
        let add = "INSERT OR IGNORE INTO attempts SELECT id, ?2, ?3, ?4 FROM records WHERE id = ?1";
        self.run(
            add,
            params![disk, attempt.store, attempt.name, attempt.snapshot],
        )
    }

    /// Forgets the other attempts at that name, if this one was the disk's own.
    pub fn forget_earlier_attempts(&self, disk: RecordId, published: &Attempt) -> Result<()> {
        self.touch(Subject::Record(disk));
        if !self.catalog.attempts(disk)?.contains(published) {
            return Ok(());
        }
        let delete =
            "DELETE FROM attempts WHERE disk = ? AND store = ? AND name = ? AND snapshot != ?";
        self.run(
            delete,
            params![disk, published.store, published.name, published.snapshot],
        )
    }
}
