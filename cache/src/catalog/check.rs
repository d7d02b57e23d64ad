//! Checks that the catalog is whole, up to date, and in agreement with the layers.

use super::connection::Catalog;
use super::error::{behind_journal, needs_recovery};
use super::journal_file;
use super::record::Record;
use crate::layer::{self, State};
use crate::model::id::RecordId;
use crate::{Context, Result};

impl Catalog {
    /// Reads every page, and fails if any is damaged.
    pub fn check_pages(&self) -> Result<()> {
        let verdict: Option<String> = self.values("PRAGMA integrity_check(1)", [])?.pop();
        if let Some(verdict) = verdict
            && verdict != "ok"
        {
            let verdict = verdict.escape_debug();
            return Err(needs_recovery(&format!("it is damaged ({verdict})")));
        }
        Ok(())
    }

    /// Fails if the catalog has lost transactions. Returns the last transaction that the journal
    /// has, or `None` if there is no journal.
    pub(super) fn check_not_behind(&self) -> Result<Option<i64>> {
        // The journal is read first, so that a transaction which ends between the two reads only
        // puts the catalog further ahead.
        let journaled = journal_file::last_sequence(&self.root)
            .context(|| format!("cannot read {}", self.root.journal().display()))?;
        let committed = self.sequence()?;

        if journaled.is_some_and(|journaled| journaled > committed) {
            return Err(behind_journal());
        }
        Ok(journaled)
    }

    /// Fails if any disk's record disagrees with its layers. In a root without a journal, that is
    /// the only sign of lost transactions.
    pub fn check_overlays(&self) -> Result<()> {
        for disk in self.disks()? {
            if self.check_overlay(&disk.record).is_err() {
                self.check_overlay_at_rest(disk.record.id)?;
            }
        }
        Ok(())
    }

    /// While this transaction is open, no command can give the disk another overlay, or remove it.
    fn check_overlay_at_rest(&self, disk: RecordId) -> Result<()> {
        self.edit_and_roll_back(|_| match self.record(disk)? {
            Some(record) => self.check_overlay(&record),
            None => Ok(()),
        })
    }

    /// Fails if the top layer of a disk's record is not an overlay. The caller keeps the record
    /// from changing.
    pub fn check_overlay(&self, disk: &Record) -> Result<()> {
        let Some(&top) = disk.layers.last() else {
            return Ok(());
        };
        let fault = match layer::state(&self.root, top) {
            State::Open => return Ok(()),
            State::Sealed => "has been sealed",
            State::Incomplete => "is missing",
        };

        let name = match self.local_names(disk.id)?.last() {
            Some(name) => name.to_string(),
            None => disk.id.to_string(),
        };
        let why = format!("it has layer {top} as the overlay of \"{name}\", and that {fault}");
        Err(needs_recovery(&why))
    }
}
