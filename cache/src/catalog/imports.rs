//! Finds the imported layers that a new import may share.
//!
//! An answer is only a lead: the layer may have been evicted since, or removed by the first release.

use rusqlite::params;

use super::connection::Catalog;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::{ImportKey, LayerId};

impl Catalog {
    /// The layers that the step with this key has made.
    pub fn layers_of_step(&self, key: ImportKey) -> Result<Vec<LayerId>> {
        self.values("SELECT layer FROM import_steps WHERE key = ?", [key])
    }

    /// A few layers that have a large file with this fingerprint. The limit keeps a file that is in every
    /// image from slowing each import down.
    pub fn layers_with_file(&self, fingerprint: u64) -> Result<Vec<LayerId>> {
        let query = "SELECT layer FROM imported_files WHERE fingerprint = ? LIMIT 8";
        self.values(query, [fingerprint.cast_signed()])
    }
}

impl Edit<'_> {
    /// Notes that a step has made a layer, which has files with these fingerprints.
    pub fn add_import_step(
        &self,
        key: ImportKey,
        layer: LayerId,
        fingerprints: &[u64],
    ) -> Result<()> {
        self.run(
            "INSERT OR IGNORE INTO import_steps VALUES (?, ?)",
            params![layer, key],
        )?;
        for fingerprint in fingerprints {
            let values = params![layer, fingerprint.cast_signed()];
            self.run("INSERT OR IGNORE INTO imported_files VALUES (?, ?)", values)?;
        }
        Ok(())
    }

    pub(super) fn forget_import_steps(&self, layer: LayerId) -> Result<()> {
        self.run("DELETE FROM import_steps WHERE layer = ?", [layer])?;
        self.run("DELETE FROM imported_files WHERE layer = ?", [layer])
    }
}
