//! The objects in stores that hold each layer, as far as this host knows.
//!
//! For each layer and store, the table `origins` has the object that was noted last, and
//! `spare_origins` has any others. `damaged_origins` lists those that could not be read.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::connection::Catalog;
use super::json::to_json;
use super::subject::Subject;
use super::transaction::Edit;
use crate::Result;
use crate::model::id::LayerId;

/// A store, and what is needed to reach it again from another process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreAddress {
    /// `s3://bucket/prefix`, or the absolute path of a directory.
    pub url: String,
    /// The S3 endpoint, if the environment named one.
    pub endpoint: Option<String>,
    /// The AWS region, if the environment named one.
    pub region: Option<String>,
    /// The AWS profile, if the environment named one.
    pub profile: Option<String>,
    /// The HTTP range cache that layers are read through.
    pub mirror: Option<String>,
}

impl StoreAddress {
    /// Whether the store is a directory, and not a bucket.
    pub fn is_directory(&self) -> bool {
        self.url.starts_with('/')
    }
}

/// A layer's object in a store, as a manifest names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredLayer {
    /// The layer.
    pub id: LayerId,
    /// The object's key, below the store's prefix.
    pub key: String,
    /// The length of the layer's data blocks, before compression.
    pub data_bytes: u64,
    /// Where the index starts in the object. The index is the last part of the object.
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
    /// Whether the two name the same object, even if they reach its store in different ways.
    pub fn is_same_object(&self, other: &Self) -> bool {
        self.store.url == other.store.url && self.object.key == other.object.key
    }
}

impl Catalog {
    /// The objects that may hold a layer. Those in `store` come first. Within each store, the one
    /// that was noted last comes first.
    pub fn origins(&self, layer: LayerId, store: &str) -> Result<Vec<Origin>> {
        // The empty key sorts a store's row of `origins` before its spares.
        let query = "
            SELECT origin FROM (
                SELECT origin, store, '' AS key FROM origins WHERE layer = ?1
                UNION ALL
                SELECT origin, store, key FROM spare_origins WHERE layer = ?1)
            ORDER BY store = ?2 DESC, store, key";
        self.json_values(query, params![layer, store])
    }

    /// The objects of a layer that this host has found damaged.
    pub fn damaged_origins(&self, layer: LayerId) -> Result<Vec<Origin>> {
        let query = "SELECT origin FROM damaged_origins WHERE layer = ? ORDER BY store, key";
        self.json_values(query, [layer])
    }

    /// The layers that may have an object in any store, whether or not this host has a folder for them.
    pub(crate) fn layers_with_origins(&self) -> Result<Vec<LayerId>> {
        self.values("SELECT DISTINCT layer FROM origins", [])
    }

    /// The layers that may have an object in a store.
    pub fn layers_in(&self, store: &str) -> Result<Vec<LayerId>> {
        self.values("SELECT layer FROM origins WHERE store = ?", [store])
    }
}

impl Edit<'_> {
    /// Notes where a layer can be fetched from. If another object was known in that store, it stays
    /// as a spare.
    pub fn add_origin(&self, origin: &Origin) -> Result<()> {
        let StoredLayer { id, key, .. } = &origin.object;
        let url = &origin.store.url;
        self.touch(Subject::Layer(*id));

        let keep_old_as_spare = "
            REPLACE INTO spare_origins
            SELECT layer, store, origin ->> '$.object.key', origin FROM origins
            WHERE layer = ?1 AND store = ?2 AND origin ->> '$.object.key' != ?3";
        self.run(keep_old_as_spare, params![id, url, key])?;

        let drop_new_from_spares =
            "DELETE FROM spare_origins WHERE layer = ? AND store = ? AND key = ?";
        self.run(drop_new_from_spares, params![id, url, key])?;

        let set_new = "REPLACE INTO origins VALUES (?, ?, ?)";
        self.run(set_new, params![id, url, to_json(origin)?])
    }

    /// Notes that an object cannot be read. Does nothing if no record has its layer.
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

    /// Forgets a layer's objects in one store. With `None`, forgets those in every store.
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
