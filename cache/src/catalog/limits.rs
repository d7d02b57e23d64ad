//! The limits that an operator has put on a disk.

use rusqlite::params;

use super::connection::Catalog;
use super::json::to_json;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::disk_limits::Limits;
use crate::model::id::RecordId;
use crate::model::persistence::Event;

impl Catalog {
    /// A disk's limits.
    pub fn limits(&self, disk: RecordId) -> Result<Limits> {
        let query = "SELECT limits FROM limits WHERE disk = ?";
        let limits = self.json_values(query, [disk])?.pop();
        Ok(limits.unwrap_or_default())
    }

    /// Whether a disk is persistent, and has other limits than it last pushed or found in its store.
    pub fn has_unpushed_limits(&self, disk: RecordId) -> Result<bool> {
        let Some(persistence) = self.persistence(disk)? else {
            return Ok(false);
        };
        Ok(self.limits(disk)? != persistence.stored_limits)
    }
}

impl Edit<'_> {
    /// Replaces a disk's limits.
    pub fn set_limits(&self, disk: RecordId, limits: Limits) -> Result<()> {
        self.touch(Subject::Record(disk));
        self.run(
            "REPLACE INTO limits VALUES (?, ?)",
            params![disk, to_json(&limits)?],
        )
    }

    /// Gives a persistent disk the limits that its name has in the store, unless its own have yet to be pushed.
    pub fn adopt_limits(&self, disk: RecordId, stored: Limits) -> Result<()> {
        // A store's contents are not trusted, and no limit may be zero.
        let stored = Limits::default().changed_by(stored);
        if !self.catalog.has_unpushed_limits(disk)? {
            self.set_limits(disk, stored)?;
        }
        self.apply(disk, Event::LimitsStored(stored))
    }
}
