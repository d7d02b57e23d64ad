//! The table `changes`, which numbers the transactions and lists the subjects that each changed.

use std::collections::BTreeSet;

use super::connection::Catalog;
use super::json::{from_json, to_json};
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;

/// One row of the table.
struct Change {
    sequence: i64,
    /// A list of subjects, as JSON.
    subjects: String,
}

impl Catalog {
    /// The number of the catalog's last transaction, or 0 if it has had none.
    pub(super) fn sequence(&self) -> Result<i64> {
        let query = "SELECT coalesce(max(sequence), 0) FROM changes";
        Ok(self.values(query, [])?.pop().unwrap_or(0))
    }

    /// The subjects of the transactions after `sequence`, or `None` if the table no longer goes
    /// back that far.
    pub(super) fn changed_after(&self, sequence: i64) -> Result<Option<BTreeSet<Subject>>> {
        let query = "SELECT sequence, subjects FROM changes WHERE sequence > ? ORDER BY sequence";
        let changes = self.rows(query, [sequence], |row| {
            Ok(Change {
                sequence: row.get(0)?,
                subjects: row.get(1)?,
            })
        })?;
        if let Some(first) = changes.first()
            && first.sequence != sequence + 1
        {
            return Ok(None);
        }

        let mut all_subjects = BTreeSet::new();
        for change in changes {
            let subjects: Vec<Subject> = from_json(&change.subjects)?;
            all_subjects.extend(subjects);
        }
        Ok(Some(all_subjects))
    }
}

impl Edit<'_> {
    /// Adds a row for this transaction, and drops the rows up to `journaled`, which is the last
    /// transaction that the journal has.
    pub(super) fn note_changes(
        &self,
        subjects: &BTreeSet<Subject>,
        journaled: Option<i64>,
    ) -> Result<()> {
        let insert = "INSERT INTO changes (subjects) VALUES (?)";
        self.run(insert, [to_json(subjects)?])?;
        let delete = "DELETE FROM changes WHERE sequence <= ?";
        self.run(delete, [journaled.unwrap_or(0)])
    }
}
