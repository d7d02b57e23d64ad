//! The rows of persistent disks. [`crate::model::persistence`] decides what they say.

use rusqlite::params;

use super::connection::Catalog;
use super::json::to_json;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::layer::{self, State};
use crate::model::id::{LayerId, RecordId};
use crate::model::persistence::{Event, Persistence};

impl Catalog {
    /// The state of a disk, if it is persistent.
    pub fn persistence(&self, disk: RecordId) -> Result<Option<Persistence>> {
        let query = "SELECT standing FROM persistent WHERE disk = ?";
        Ok(self.json_values(query, [disk])?.pop())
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

    /// Notes that a store has lost its copy of a layer. If this host has the layer, each persistent
    /// disk of that store that uses it then owes a push, which uploads it again.
    pub fn note_lost_in(&self, store: &str, id: LayerId) -> Result<()> {
        if layer::state(self.catalog.root(), id) != State::Sealed {
            return Ok(());
        }
        let query = "
            SELECT disk FROM stacks CROSS JOIN persistent ON disk = record
            WHERE layer = ? AND standing ->> 'store' = ?";
        for disk in self.catalog.values(query, params![id, store])? {
            self.apply(disk, Event::CopyLost)?;
        }
        Ok(())
    }

    /// Tells a disk's state machine what has happened, if the disk is persistent. Nothing else
    /// changes that state.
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
