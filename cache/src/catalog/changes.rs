//! The table `changes`, which numbers the transactions and lists the subjects that each one changed.

use std::collections::BTreeSet;

use super::connection::Catalog;
use super::json::{from_json, to_json};
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;

impl Catalog {
    /// The number of the catalog's last transaction.
    pub(super) fn sequence(&self) -> Result<i64> {
        Ok(self.rows(
            "SELECT coalesce(max(sequence), 0) FROM changes",
            [],
            |row| row.get(0),
        )?[0])
    }

    /// The subjects of the transactions after `sequence`, or `None` if the table no longer goes back so far.
    pub(super) fn changed_after(&self, sequence: i64) -> Result<Option<BTreeSet<Subject>>> {
        let query = "SELECT sequence, subjects FROM changes WHERE sequence > ? ORDER BY sequence";
        let rows: Vec<(i64, String)> =
            self.rows(query, [sequence], |row| Ok((row.get(0)?, row.get(1)?)))?;
        if rows
            .first()
            .is_some_and(|(first, _)| *first != sequence + 1)
        {
            return Ok(None);
        }
        let mut subjects = BTreeSet::new();
        for (_, text) in rows {
            subjects.extend(from_json::<Vec<Subject>>(&text)?);
        }
        Ok(Some(subjects))
    }
}

impl Edit<'_> {
    /// Notes this transaction's subjects, and drops the notes from before `journaled`. Says whether it had any.
    pub(super) fn note_changes(&self, journaled: Option<i64>) -> Result<bool> {
        let subjects = self.changed.take();
        if subjects.is_empty() {
            return Ok(false);
        }
        self.run(
            "INSERT INTO changes (subjects) VALUES (?)",
            [to_json(&subjects)?],
        )?;
        self.run(
            "DELETE FROM changes WHERE sequence <= ?",
            [journaled.unwrap_or(0)],
        )?;
        Ok(true)
    }
}
