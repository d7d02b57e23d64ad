//! Finds the records that have a layer in one of their stacks.

use rusqlite::params;

use super::connection::Catalog;
use crate::Result;
use crate::model::id::{LayerId, RecordId};

impl Catalog {
    /// Whether any record has the layer in its stack.
    pub fn is_referenced(&self, layer: LayerId) -> Result<bool> {
        Ok(self
            .db()?
            .prepare_cached("SELECT 1 FROM stacks WHERE layer = ?")?
            .exists([layer])?)
    }

    /// The snapshots that have the layer.
    pub fn snapshots_with(&self, layer: LayerId) -> Result<Vec<RecordId>> {
        let query = "SELECT record FROM stacks CROSS JOIN records ON id = record WHERE layer = ? AND kind = 'snapshot'";
        self.rows(query, [layer], |row| row.get(0))
    }

    /// The layers that only this record has in its stack.
    pub fn exclusive_layers(&self, id: RecordId) -> Result<Vec<LayerId>> {
        let query = "SELECT layer FROM stacks WHERE record = ?1 AND NOT EXISTS (
                         SELECT 1 FROM stacks AS other WHERE other.layer = stacks.layer AND other.record != ?1)";
        self.rows(query, [id], |row| row.get(0))
    }

    /// The layers that only the names with this prefix have in their stacks.
    pub fn layers_only_under(&self, prefix: &str) -> Result<Vec<LayerId>> {
        let query = "SELECT layer FROM stacks JOIN names USING (record) WHERE name >= ?1 AND name < ?1 || char(127)
            EXCEPT SELECT layer FROM stacks JOIN names USING (record) WHERE name < ?1 OR name >= ?1 || char(127)";
        self.rows(query, [prefix], |row| row.get(0))
    }

    /// This layer and those above it, in each VM's memory that has it.
    pub fn memory_from(&self, layer: LayerId) -> Result<Vec<LayerId>> {
        let query = "SELECT DISTINCT above.layer FROM stacks AS own JOIN stacks AS above USING (record, part)
            WHERE own.layer = ? AND part = 'memory' AND above.position >= own.position";
        self.rows(query, [layer], |row| row.get(0))
    }

    /// Whether a generation in this store is known to have the layer.
    pub(crate) fn has_generation_with(&self, layer: LayerId, store: &str) -> Result<bool> {
        let query =
            "SELECT 1 FROM stacks CROSS JOIN names USING (record) WHERE layer = ? AND store = ?";
        Ok(self
            .db()?
            .prepare_cached(query)?
            .exists(params![layer, store])?)
    }

    /// Whether any record that has the layer is more than a copy of a store's: anything but a pushed snapshot
    /// without a pin, or a clean persistent disk on such a snapshot.
    pub(crate) fn has_own_record_with(&self, layer: LayerId) -> Result<bool> {
        let query = "SELECT 1 FROM stacks AS own WHERE own.layer = ?1 AND (
            EXISTS (SELECT 1 FROM pins WHERE pins.record = own.record)
            OR NOT EXISTS (SELECT 1 FROM names WHERE names.record = own.record AND generation > 0)
                AND NOT EXISTS (SELECT 1 FROM persistent
                    CROSS JOIN names ON names.record = unhex(standing ->> 'snapshot')
                    CROSS JOIN stacks AS base ON base.record = names.record
                    WHERE disk = own.record AND standing ->> 'state' = 'clean' AND generation > 0 AND base.layer = ?1))";
        Ok(self.db()?.prepare_cached(query)?.exists([layer])?)
    }
}
