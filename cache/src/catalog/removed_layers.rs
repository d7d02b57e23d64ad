//! The layers that were removed on purpose. This is the evidence on which they are deleted.

use super::connection::Catalog;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::LayerId;

impl Catalog {
    /// Whether the layer's last record was removed or changed on purpose.
    pub fn is_removed(&self, layer: LayerId) -> Result<bool> {
        Ok(self
            .db()?
            .prepare_cached("SELECT 1 FROM removed_layers WHERE layer = ?")?
            .exists([layer])?)
    }

    /// Every such layer.
    pub fn removed_layers(&self) -> Result<Vec<LayerId>> {
        self.rows("SELECT layer FROM removed_layers", [], |row| row.get(0))
    }
}

impl Edit<'_> {
    /// Records the removal of those of the layers that no record has any more.
    pub(super) fn release_layers(&self, layers: impl IntoIterator<Item = LayerId>) -> Result<()> {
        for layer in layers {
            if !self.catalog.is_referenced(layer)? {
                self.note_removed(layer)?;
                self.forget_origins(layer, None)?;
            }
        }
        Ok(())
    }

    pub(super) fn note_removed(&self, layer: LayerId) -> Result<()> {
        self.touch(Subject::Layer(layer));
        self.run("INSERT OR IGNORE INTO removed_layers VALUES (?)", [layer])
    }

    /// Forgets the removal of a layer that has since been deleted.
    pub fn forget_removed(&self, layer: LayerId) -> Result<()> {
        self.touch(Subject::Layer(layer));
        self.run("DELETE FROM removed_layers WHERE layer = ?", [layer])
    }
}
