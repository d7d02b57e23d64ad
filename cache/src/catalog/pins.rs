//! The snapshots that are pinned, so that their layers are never evicted.

use super::connection::Catalog;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::RecordId;

impl Catalog {
    /// Whether a snapshot is pinned in the cache.
    pub fn is_pinned(&self, id: RecordId) -> Result<bool> {
        Ok(self
            .db()?
            .prepare_cached("SELECT 1 FROM pins WHERE record = ?")?
            .exists([id])?)
    }
}

impl Edit<'_> {
    /// Pins a snapshot in the cache, or unpins it.
    pub fn set_pinned(&self, id: RecordId, pinned: bool) -> Result<()> {
        self.catalog.reload(id)?;
        self.touch(Subject::Record(id));
        self.run(
            if pinned {
                "REPLACE INTO pins VALUES (?)"
            } else {
                "DELETE FROM pins WHERE record = ?"
            },
            [id],
        )
    }
}
