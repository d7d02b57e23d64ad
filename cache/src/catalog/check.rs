//! Checks that the catalog can be believed: that it is whole, up to date, and agrees with the layers.

use super::connection::Catalog;
use super::error::lost;
use super::journal_file::{self, Journal};
use super::record::Record;
use crate::layer::{self, State};
use crate::{Context, Result};

impl Catalog {
    /// Reads every page, and fails if any is damaged.
    pub fn check_pages(&self) -> Result<()> {
        match self
            .rows::<String>("PRAGMA integrity_check(1)", [], |row| row.get(0))?
            .pop()
        {
            Some(verdict) if verdict != "ok" => {
                Err(lost(&format!("it is damaged ({})", verdict.escape_debug())))
            }
            _ => Ok(()),
        }
    }

    /// Fails if the catalog has lost transactions. Returns the last one that the journal has, if there is a journal.
    pub(super) fn check_not_behind(&self) -> Result<Option<i64>> {
        // The journal is read first, so that a transaction which ends meanwhile only puts the catalog further ahead.
        let read = || match Journal::open(&self.root)? {
            Some(journal) => Ok(Some(journal.end.sequence)),
            None => Result::Ok(journal_file::read(&self.root)?.sequence),
        };
        let journaled =
            read().context(|| format!("cannot read {}", self.root.journal().display()))?;
        if journaled > Some(self.sequence()?) {
            return Err(lost("it has lost its latest changes"));
        }
        Ok(journaled)
    }

    /// Fails if any disk's record disagrees with its layers. Without a journal, only that shows lost transactions.
    pub fn check_overlays(&self) -> Result<()> {
        // While this transaction is open, no command can give a disk another overlay.
        self.rehearse(|_| {
            self.disks()?
                .iter()
                .try_for_each(|disk| self.check_overlay(&disk.record))
        })
    }

    /// Fails if the layer that a disk's record has on top is no overlay. The caller keeps the record from changing.
    pub fn check_overlay(&self, disk: &Record) -> Result<()> {
        let Some(&top) = disk.layers.last() else {
            return Ok(());
        };
        let fault = match layer::state(&self.root, top) {
            State::Open => return Ok(()),
            State::Sealed => "has been sealed",
            State::Incomplete => "is missing",
        };
        let name = self
            .local_names(disk.id)?
            .pop()
            .map_or_else(|| disk.id.to_string(), |name| name.to_string());
        Err(lost(&format!(
            "it has layer {top} as the overlay of \"{name}\", and that {fault}"
        )))
    }
}
