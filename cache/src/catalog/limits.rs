//! The limits that an operator has put on a disk.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::connection::Catalog;
use super::json::{from_json, to_json};
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::RecordId;

/// Each is `None` where there is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Of every kind.
    pub requests_per_second: Option<u64>,
    /// Read and written together.
    pub bytes_per_second: Option<u64>,
    /// The space that the overlay's data may take.
    pub max_overlay_bytes: Option<u64>,
}

impl Catalog {
    /// A disk's limits.
    pub fn limits(&self, disk: RecordId) -> Result<Limits> {
        let rows: Vec<String> =
            self.rows("SELECT limits FROM limits WHERE disk = ?", [disk], |row| {
                row.get(0)
            })?;
        rows.first()
            .map_or(Ok(Limits::default()), |text| from_json(text))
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
}
