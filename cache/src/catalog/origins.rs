//! The objects in stores that hold each layer, as far as this host knows.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::connection::Catalog;
use super::json::{from_json, to_json};
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::LayerId;

/// A store, and what is needed to reach it again from another process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreAddress {
    /// `s3://bucket/prefix`, or the absolute path of a directory.
    pub url: String,
    /// The S3 endpoint, where the environment named one.
    pub endpoint: Option<String>,
    /// The AWS region, where the environment named one.
    pub region: Option<String>,
    /// The AWS profile, where the environment named one.
    pub profile: Option<String>,
    /// The HTTP range cache that layers are read through.
    pub mirror: Option<String>,
}

/// A layer's object in a store, as a manifest names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredLayer {
    /// The layer.
    pub id: LayerId,
    /// The object's key, below the store's prefix.
    pub key: String,
    /// The length of its data blocks.
    pub data_bytes: u64,
    /// Where the index starts. It ends where the object does.
    pub index_offset: u64,
    /// The index's length.
    pub index_bytes: u64,
    /// The index's BLAKE3, in hexadecimal.
    pub index_hash: String,
}

impl StoredLayer {
    /// The object's length.
    pub fn stored_bytes(&self) -> u64 {
        self.index_offset.saturating_add(self.index_bytes)
    }
}

/// Where a layer can be fetched from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The store.
    pub store: StoreAddress,
    /// The object.
    pub object: StoredLayer,
}

impl Origin {
    /// Whether both are one object, however its store is reached.
    pub fn is_same_object(&self, other: &Self) -> bool {
        self.store.url == other.store.url && self.object.key == other.object.key
    }
}

impl Catalog {
    /// The objects that may hold a layer. Those in `store` come first, and in each store the one last noted.
    pub fn origins(&self, layer: LayerId, store: &str) -> Result<Vec<Origin>> {
        let query = "SELECT origin FROM (
                SELECT origin, store, '' AS key FROM origins WHERE layer = ?1
                UNION ALL SELECT origin, store, key FROM spare_origins WHERE layer = ?1)
            ORDER BY store = ?2 DESC, store, key";
        let texts: Vec<String> = self.rows(query, params![layer, store], |row| row.get(0))?;
        texts.iter().map(|text| from_json(text)).collect()
    }

    /// The objects of a layer that this host has found damaged.
    pub fn damaged_origins(&self, layer: LayerId) -> Result<Vec<Origin>> {
        let query = "SELECT origin FROM damaged_origins WHERE layer = ? ORDER BY store, key";
        let texts: Vec<String> = self.rows(query, [layer], |row| row.get(0))?;
        texts.iter().map(|text| from_json(text)).collect()
    }

    /// The layers that may have an object in a store.
    pub fn layers_in(&self, store: &str) -> Result<Vec<LayerId>> {
        self.rows(
            "SELECT layer FROM origins WHERE store = ?",
            [store],
            |row| row.get(0),
        )
    }
}

impl Edit<'_> {
    /// Notes where a layer can be fetched from. Another object that was known in that store stays as a spare.
    pub fn add_origin(&self, origin: &Origin) -> Result<()> {
        let StoredLayer { id, key, .. } = &origin.object;
        let url = &origin.store.url;
        self.touch(Subject::Layer(*id));
        let demote =
            "REPLACE INTO spare_origins SELECT layer, store, origin ->> '$.object.key', origin
            FROM origins WHERE layer = ?1 AND store = ?2 AND origin ->> '$.object.key' != ?3";
        self.run(demote, params![id, url, key])?;
        self.run(
            "DELETE FROM spare_origins WHERE layer = ? AND store = ? AND key = ?",
            params![id, url, key],
        )?;
        self.run(
            "REPLACE INTO origins VALUES (?, ?, ?)",
            params![id, url, to_json(origin)?],
        )
    }

    /// Notes that an object of a layer that some record has cannot be read.
    pub fn note_damaged(&self, origin: &Origin) -> Result<()> {
        let StoredLayer { id, key, .. } = &origin.object;
        if !self.catalog.is_referenced(*id)? {
            return Ok(());
        }
        self.touch(Subject::Layer(*id));
        let values = params![id, origin.store.url, key, to_json(origin)?];
        self.run("REPLACE INTO damaged_origins VALUES (?, ?, ?, ?)", values)
    }

    /// Notes that an object is sound, whatever was found before.
    pub fn note_sound(&self, origin: &Origin) -> Result<()> {
        let StoredLayer { id, key, .. } = &origin.object;
        self.touch(Subject::Layer(*id));
        let delete = "DELETE FROM damaged_origins WHERE layer = ? AND store = ? AND key = ?";
        self.run(delete, params![id, origin.store.url, key])
    }

    /// Forgets a layer's objects in one store, or in all.
    pub fn forget_origins(&self, layer: LayerId, store: Option<&str>) -> Result<()> {
        self.touch(Subject::Layer(layer));
        for table in ["origins", "spare_origins", "damaged_origins"] {
            let delete =
                format!("DELETE FROM {table} WHERE layer = ?1 AND (?2 IS NULL OR store = ?2)");
            self.run(&delete, params![layer, store])?;
        }
        Ok(())
    }
}
