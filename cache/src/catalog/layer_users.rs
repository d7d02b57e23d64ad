//! Finds the records that have a layer in one of their stacks.
//!
//! In SQLite, `CROSS JOIN` fixes the order of a join. It makes these queries start from the index
//! of layers, and not from a scan of another table.

use rusqlite::params;

use super::connection::Catalog;
use crate::Result;
use crate::model::id::{LayerId, RecordId};
use crate::model::name::Name;
use crate::model::part::Part;

impl Catalog {
    /// Whether any record has the layer.
    pub fn is_referenced(&self, layer: LayerId) -> Result<bool> {
        self.exists("SELECT 1 FROM stacks WHERE layer = ?", [layer])
    }

    /// The snapshots that have the layer.
    pub fn snapshots_with(&self, layer: LayerId) -> Result<Vec<RecordId>> {
        let query = "
            SELECT DISTINCT record FROM stacks CROSS JOIN records ON id = record
            WHERE layer = ? AND kind = 'snapshot'";
        self.values(query, [layer])
    }

    /// The names of the disks that have the layer.
    pub(crate) fn disks_with(&self, layer: LayerId) -> Result<Vec<Name>> {
        let query = "
            SELECT DISTINCT name FROM stacks CROSS JOIN records ON id = stacks.record
            CROSS JOIN names ON names.record = id
            WHERE layer = ? AND kind = 'disk'";
        let names: Vec<String> = self.values(query, [layer])?;
        names.into_iter().map(Name::try_from).collect()
    }

    /// The layers that this record has, and no other.
    pub fn exclusive_layers(&self, id: RecordId) -> Result<Vec<LayerId>> {
        let query = "
            SELECT DISTINCT layer FROM stacks
            WHERE record = ?1 AND NOT EXISTS (
                SELECT 1 FROM stacks AS other
                WHERE other.layer = stacks.layer AND other.record != ?1)";
        self.values(query, [id])
    }

    /// The layers that the names with this prefix have, and no other name.
    pub fn layers_only_under(&self, prefix: &str) -> Result<Vec<LayerId>> {
        // Every character of a name sorts before char(127).
        let query = "
            SELECT layer FROM (
                SELECT DISTINCT layer FROM names CROSS JOIN stacks USING (record)
                WHERE name >= ?1 AND name < ?1 || char(127)) AS inside
            WHERE NOT EXISTS (
                SELECT 1 FROM stacks CROSS JOIN names USING (record)
                WHERE stacks.layer = inside.layer AND NOT (name >= ?1 AND name < ?1 || char(127)))";
        self.values(query, [prefix])
    }

    /// This layer and those above it, in the memory of each VM that has it.
    pub(crate) fn memory_layers_from(&self, layer: LayerId) -> Result<Vec<LayerId>> {
        let query = "
            SELECT DISTINCT above.layer FROM stacks AS own JOIN stacks AS above USING (record, part)
            WHERE own.layer = ? AND part = 'memory' AND above.position >= own.position";
        self.values(query, [layer])
    }

    /// Whether the layer must keep all its frames: it is pinned, or a VMM may map it as memory or read it as state.
    pub(crate) fn must_stay_whole(&self, layer: LayerId) -> Result<bool> {
        let query = "
            SELECT 1 FROM stacks
            WHERE layer = ?1 AND (
                part IN (?2, ?3) OR EXISTS (SELECT 1 FROM pins WHERE pins.record = stacks.record))";
        let values = params![layer, Part::Memory.to_string(), Part::VmState.to_string()];
        self.exists(query, values)
    }

    /// Whether a generation in this store is known to have the layer.
    pub(crate) fn has_generation_with(&self, layer: LayerId, store: &str) -> Result<bool> {
        let query = "
            SELECT 1 FROM stacks CROSS JOIN names USING (record)
            WHERE layer = ? AND store = ?";
        self.exists(query, params![layer, store])
    }

    /// Whether any record needs the layer to stay on this host.
    ///
    /// A pinned record always does. Any other record does too, unless it is a pushed snapshot, or a
    /// clean persistent disk whose base is a pushed snapshot with this layer.
    pub(crate) fn is_required_by_a_record(&self, layer: LayerId) -> Result<bool> {
        let query = "
            SELECT 1 FROM stacks AS own
            WHERE own.layer = ?1 AND (
                EXISTS (SELECT 1 FROM pins WHERE pins.record = own.record)
                OR (
                    NOT EXISTS (
                        SELECT 1 FROM names WHERE names.record = own.record AND generation > 0)
                    AND NOT EXISTS (
                        SELECT 1 FROM persistent
                        CROSS JOIN names ON names.record = unhex(standing ->> 'snapshot')
                        CROSS JOIN stacks AS base ON base.record = names.record
                        WHERE disk = own.record AND standing ->> 'state' = 'clean'
                            AND generation > 0 AND base.layer = ?1)))";
        self.exists(query, [layer])
    }
}
