//! The rows of persistent disks. [`crate::persistence`] decides what they say.

use rusqlite::params;

use super::facts::Subject;
use super::{Catalog, Edit, from_json, to_json};
use crate::Result;
use crate::id::RecordId;
use crate::persistence::{Event, Persistence};

impl Catalog {
    /// Where a disk stands, if it is persistent.
    pub fn persistence(&self, disk: RecordId) -> Result<Option<Persistence>> {
        let rows: Vec<String> =
            self.rows("SELECT standing FROM persistent WHERE disk = ?", [disk], |row| row.get(0))?;
        rows.first().map(|text| from_json(text)).transpose()
    }
}

impl Edit<'_> {
    /// Makes a new disk persistent.
    pub fn add_persistence(&self, disk: RecordId, persistence: &Persistence) -> Result<()> {
        self.touch(Subject::Record(disk));
        self.run("INSERT INTO persistent VALUES (?, ?)", params![disk, to_json(persistence)?])
    }

    /// Tells a disk's state machine what has happened, if the disk is persistent. Nothing else changes its state.
    pub fn apply(&self, disk: RecordId, event: Event) -> Result<()> {
        let Some(before) = self.catalog.persistence(disk)? else { return Ok(()) };
        let after = before.clone().after(event);
        if after == before {
            return Ok(());
        }
        self.touch(Subject::Record(disk));
        self.run("UPDATE persistent SET standing = ? WHERE disk = ?", params![to_json(&after)?, disk])
    }
}
