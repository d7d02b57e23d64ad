//! The limits that an operator has put on a disk.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::connection::Catalog;
use super::json::to_json;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::RecordId;

/// A disk's limits. Each is `None` if there is no such limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Requests of every kind, counted together.
    pub requests_per_second: Option<u64>,
    /// Bytes that are read and written, counted together.
    pub bytes_per_second: Option<u64>,
    /// The space that the overlay's data may take.
    pub max_overlay_bytes: Option<u64>,
}

impl Catalog {
    /// A disk's limits.
    pub fn limits(&self, disk: RecordId) -> Result<Limits> {
        let query = "SELECT limits FROM limits WHERE disk = ?";
        let limits = self.json_values(query, [disk])?.pop();
        Ok(limits.unwrap_or_default())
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
