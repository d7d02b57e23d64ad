//! The layers that were removed on purpose. This is the evidence on which they are deleted.

use super::connection::Catalog;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::LayerId;

impl Catalog {
    /// Whether the layer's last record let go of it on purpose, by a removal or a change.
    pub fn is_removed(&self, layer: LayerId) -> Result<bool> {
        self.exists("SELECT 1 FROM removed_layers WHERE layer = ?", [layer])
    }

    /// Every layer for which [`Self::is_removed`] is true.
    pub(crate) fn removed_layers(&self) -> Result<Vec<LayerId>> {
        self.values("SELECT layer FROM removed_layers", [])
    }
}

impl Edit<'_> {
    /// Called when a record lets go of layers. Notes the removal of each that no other record has.
    pub(super) fn release_layers(&self, layers: &[LayerId]) -> Result<()> {
        for &layer in layers {
            if !self.catalog.is_referenced(layer)? {
                self.note_removed(layer)?;
                self.forget_origins(layer, None)?;
                self.forget_import_steps(layer)?;
            }
        }
        Ok(())
    }

    pub(super) fn note_removed(&self, layer: LayerId) -> Result<()> {
        self.touch(Subject::Layer(layer));
        self.run("INSERT OR IGNORE INTO removed_layers VALUES (?)", [layer])
    }

    /// Forgets the removal of a layer that has been deleted, or that a record has again.
    pub(crate) fn forget_removed(&self, layer: LayerId) -> Result<()> {
        self.touch(Subject::Layer(layer));
        self.run("DELETE FROM removed_layers WHERE layer = ?", [layer])
    }
}
