//! The holds that this host has written to stores, so that it can drop them again.
//!
//! A hold is an object in a store that keeps the store's `gc` from deleting the layers it names.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::connection::Catalog;
use super::json::{json_column, to_json};
use super::origins::StoreAddress;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::{HoldId, LayerId};

/// A hold of ours, which may or may not have reached its store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// Its ID.
    pub id: HoldId,
    /// The store.
    pub store: StoreAddress,
    /// The layers whose objects it keeps.
    pub layers: Vec<LayerId>,
    /// Whether it is known to protect those objects, so that any disk on this host may rely on it.
    pub confirmed: bool,
}

impl Hold {
    /// Whether a disk may rely on it for a layer.
    pub fn protects(&self, layer: LayerId) -> bool {
        self.confirmed && self.layers.contains(&layer)
    }
}

impl Catalog {
    /// Every hold.
    pub fn holds(&self) -> Result<Vec<Hold>> {
        let query = "SELECT id, store, layers, confirmed FROM holds";
        self.rows(query, [], |row| {
            Ok(Hold {
                id: row.get(0)?,
                store: json_column(row, 1)?,
                layers: json_column(row, 2)?,
                confirmed: row.get(3)?,
            })
        })
    }

    /// Whether a hold exists, and is confirmed.
    pub fn is_hold_confirmed(&self, id: HoldId) -> Result<bool> {
        self.exists("SELECT 1 FROM holds WHERE id = ? AND confirmed", [id])
    }
}

impl Edit<'_> {
    /// Adds a hold, or replaces the one with the same ID.
    pub fn set_hold(&self, hold: &Hold) -> Result<()> {
        self.touch(Subject::Hold(hold.id));
        let values = params![
            hold.id,
            to_json(&hold.store)?,
            to_json(&hold.layers)?,
            hold.confirmed
        ];
        self.run("REPLACE INTO holds VALUES (?, ?, ?, ?)", values)
    }

    /// Forgets a hold that its store no longer has.
    pub fn remove_hold(&self, id: HoldId) -> Result<()> {
        self.touch(Subject::Hold(id));
        self.run("DELETE FROM holds WHERE id = ?", [id])
    }
}
