//! Manifests: the JSON object, written last and only once, that makes a generation exist.

use std::collections::HashSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Details, Entry, Kind, Record, StoredLayer};
use snapblk_cache::id::RecordId;
use snapblk_cache::limits::{MAX_DISK_BYTES, MAX_LAYERS, check_disk_size};
use snapblk_cache::name::Name;
use snapblk_cache::{Code, Result, format};

use crate::job::Publication;
use crate::store::keys;
use crate::vhs::MAX_INDEX_BYTES;

pub const MAX_MANIFEST_BYTES: u64 = 1 << 20;

/// The fields that every version of a JSON object in the store has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versioned {
    version: u32,
    requires: Vec<String>,
}

impl Versioned {
    pub fn current() -> Self {
        Self { version: format::VERSION, requires: Vec::new() }
    }
}

/// Reads such an object, once its version has been found to be ours.
pub fn parse_versioned<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    let damaged = |error| Code::Corrupt.error(format!("{what} is damaged: {error}"));
    let Versioned { version, requires } = serde_json::from_slice(bytes).map_err(damaged)?;
    format::check(version, requires)?;
    serde_json::from_slice(bytes).map_err(damaged)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    format: Versioned,
    pub name: Name,
    pub generation: u64,
    pub id: RecordId,
    created: String,
    parent: Option<RecordId>,
    /// The disk that pushed it, if it was pushed as a disk.
    pub writer: Option<RecordId>,
    #[serde(flatten)]
    details: Details,
    parts: Parts,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Parts {
    disk: Part,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Part {
    size_bytes: u64,
    layers: Vec<StoredLayer>,
}

impl Manifest {
    pub fn new(publication: &Publication, generation: u64, layers: Vec<StoredLayer>) -> Self {
        let snapshot = &publication.snapshot.record;
        Self {
            format: Versioned::current(),
            name: publication.name.clone(),
            generation,
            id: snapshot.id,
            created: snapshot.created.clone(),
            parent: snapshot.parent,
            writer: publication.writer,
            details: snapshot.details.clone(),
            parts: Parts { disk: Part { size_bytes: snapshot.size_bytes, layers } },
        }
    }

    /// The disk's layers, bottom first.
    pub fn layers(&self) -> &[StoredLayer] {
        &self.parts.disk.layers
    }

    pub fn entry(&self) -> Entry {
        let record = Record {
            id: self.id,
            kind: Kind::Snapshot,
            size_bytes: self.parts.disk.size_bytes,
            created: self.created.clone(),
            parent: self.parent,
            layers: self.layers().iter().map(|layer| layer.id).collect(),
            details: self.details.clone(),
        };
        Entry { name: self.name.clone(), generation: Some(self.generation), record }
    }

    /// Reads a manifest, trusting none of it.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let damaged =
            |why: &dyn std::fmt::Display| Code::Corrupt.error(format!("the manifest is damaged: {why}"));
        let manifest: Self = parse_versioned(bytes, "the manifest")?;
        manifest.details.check().map_err(|error| damaged(&error))?;
        check_disk_size(manifest.parts.disk.size_bytes).map_err(|error| damaged(&error))?;
        for time in manifest.details.expires.iter().chain([&manifest.created]) {
            humantime::parse_rfc3339(time).map_err(|error| damaged(&error))?;
        }
        let (layers, mut seen) = (manifest.layers(), HashSet::new());
        // A disk on top of it needs one place for its overlay.
        if layers.len() >= MAX_LAYERS || !layers.iter().all(|layer| seen.insert(layer.id)) {
            return Err(damaged(&"it has too many layers, or one twice"));
        }
        let is_sound = |layer: &&StoredLayer| {
            keys::is_layer(layer.id, &layer.key)
                && (1..=MAX_INDEX_BYTES as u64).contains(&layer.index_bytes)
                && layer.stored_bytes() <= 2 * MAX_DISK_BYTES
                && layer.data_bytes <= MAX_DISK_BYTES
        };
        match layers.iter().find(|layer| !is_sound(layer)) {
            Some(layer) => Err(damaged(&format!("layer {} has an impossible key or index", layer.id))),
            None => Ok(manifest),
        }
    }
}
