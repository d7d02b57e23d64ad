//! The snapshots that are pinned, so that their layers are never evicted.

use super::connection::Catalog;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::RecordId;

impl Catalog {
    /// Whether a snapshot is pinned in the cache.
    pub fn is_pinned(&self, id: RecordId) -> Result<bool> {
        self.exists("SELECT 1 FROM pins WHERE record = ?", [id])
    }
}

impl Edit<'_> {
    /// Pins a snapshot in the cache, or unpins it. Fails if the snapshot has been removed.
    pub fn set_pinned(&self, id: RecordId, pinned: bool) -> Result<()> {
        self.catalog.reload(id)?;
        self.touch(Subject::Record(id));
        if pinned {
            self.run("REPLACE INTO pins VALUES (?)", [id])
        } else {
            self.run("DELETE FROM pins WHERE record = ?", [id])
        }
    }
}
