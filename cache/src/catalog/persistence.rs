//! Where a persistent disk stands with its store.

use std::time::Duration;

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::facts::Subject;
use super::{Catalog, Edit, Record, from_json, to_json};
use crate::Result;
use crate::id::RecordId;

/// A disk that follows the generations of its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Persistence {
    /// The store's URL.
    pub store: String,
    /// The last number that the name is known to have used there, or 0. The disk's next push takes the next.
    pub generation: u64,
    /// The snapshot that the disk was last resumed from or pushed as.
    pub snapshot: Option<RecordId>,
    /// That snapshot's [`Record::fingerprint`], which outlasts its record.
    pub fingerprint: Option<String>,
    /// Whether the store has all of the disk.
    pub state: Standing,
    /// What its pushes do.
    #[serde(flatten)]
    pub policy: Policy,
}

impl Persistence {
    /// Notes that the disk was resumed from a generation, or pushed as one.
    pub fn based_on(self, generation: u64, snapshot: &Record) -> Self {
        Self { generation, snapshot: Some(snapshot.id), fingerprint: Some(snapshot.fingerprint()), ..self }
    }
}

/// Whether a store has all of a persistent disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It has, and nobody serves the disk.
    Clean,
    /// The disk is served, or may have writes that were not pushed.
    Owed,
    /// It has, under another name, since another host wrote the disk's own.
    Diverged,
}

/// When a persistent disk is pushed, and what is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// How many generations to keep, if not all.
    pub keep: Option<u64>,
    /// How often to push while a VM runs, in milliseconds.
    pub every_ms: Option<u64>,
    /// How long each generation lives, in milliseconds.
    pub ttl_ms: Option<u64>,
}

impl Policy {
    /// This policy, with `other` for what it leaves open.
    pub fn or(self, other: Self) -> Self {
        Self {
            keep: self.keep.or(other.keep),
            every_ms: self.every_ms.or(other.every_ms),
            ttl_ms: self.ttl_ms.or(other.ttl_ms),
        }
    }

    /// How often to push while a VM runs.
    pub fn period(self) -> Option<Duration> {
        self.every_ms.map(Duration::from_millis)
    }
}

impl Catalog {
    /// Where a disk stands, if it is persistent.
    pub fn persistence(&self, disk: RecordId) -> Result<Option<Persistence>> {
        let rows: Vec<String> =
            self.rows("SELECT standing FROM persistent WHERE disk = ?", [disk], |row| row.get(0))?;
        rows.first().map(|text| from_json(text)).transpose()
    }
}

impl Edit<'_> {
    /// Makes a disk persistent, or notes where it stands.
    pub fn set_persistence(&self, disk: RecordId, persistence: &Persistence) -> Result<()> {
        self.touch(Subject::Record(disk));
        self.run("REPLACE INTO persistent VALUES (?, ?)", params![disk, to_json(persistence)?])
    }

    /// Notes that a disk, if it is persistent, may now differ from its store's newest generation.
    pub fn owe(&self, disk: RecordId) -> Result<()> {
        let owed =
            self.catalog.persistence(disk)?.map(|known| Persistence { state: Standing::Owed, ..known });
        owed.map_or(Ok(()), |owed| self.set_persistence(disk, &owed))
    }
}
