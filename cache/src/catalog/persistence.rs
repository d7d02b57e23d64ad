//! The rows of persistent disks. [`crate::model::persistence`] decides what they say.

use rusqlite::params;

use super::connection::Catalog;
use super::json::{from_json, to_json};
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::layer::{self, State};
use crate::model::id::{LayerId, RecordId};
use crate::model::persistence::{Event, Persistence};

impl Catalog {
    /// Where a disk stands, if it is persistent.
    pub fn persistence(&self, disk: RecordId) -> Result<Option<Persistence>> {
        let rows: Vec<String> = self.rows(
            "SELECT standing FROM persistent WHERE disk = ?",
            [disk],
            |row| row.get(0),
        )?;
        rows.first().map(|text| from_json(text)).transpose()
    }
}

impl Edit<'_> {
    /// Makes a new disk persistent.
    pub fn add_persistence(&self, disk: RecordId, persistence: &Persistence) -> Result<()> {
        self.touch(Subject::Record(disk));
        self.run(
            "INSERT INTO persistent VALUES (?, ?)",
            params![disk, to_json(persistence)?],
        )
    }

    /// Notes that a store has lost its copy of a layer, so that the disks which can put that right owe it a push.
    pub fn note_lost_in(&self, store: &str, id: LayerId) -> Result<()> {
        if layer::state(self.catalog.root(), id) != State::Sealed {
            return Ok(());
        }
        let query = "SELECT disk FROM stacks CROSS JOIN persistent ON disk = record
            WHERE layer = ? AND standing ->> 'store' = ?";
        let disks: Vec<RecordId> = self
            .catalog
            .rows(query, params![id, store], |row| row.get(0))?;
        disks
            .into_iter()
            .try_for_each(|disk| self.apply(disk, Event::CopyLost))
    }

    /// Tells a disk's state machine what has happened, if the disk is persistent. Nothing else changes its state.
    pub fn apply(&self, disk: RecordId, event: Event) -> Result<()> {
        let Some(before) = self.catalog.persistence(disk)? else {
            return Ok(());
        };
        let after = before.clone().after(event);
        if after == before {
            return Ok(());
        }
        self.touch(Subject::Record(disk));
        self.run(
            "UPDATE persistent SET standing = ? WHERE disk = ?",
            params![to_json(&after)?, disk],
        )
    }
}
