//! Holds: objects that keep `gc` from deleting the layers which a host is uploading or has yet to download.
//!
//! A hold protects an object only from a `gc` that has yet to list the holds for the last time. So after writing one,
//! a push checks that its objects are unmarked and exist, and a restore reads its manifest again.

use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::timestamp;
use snapblk_cache::host::identity::host_name;
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::{HoldId, LayerId};
use snapblk_cache::{Code, Context, Result};

use super::listing;
use crate::parallel;
use crate::store::{Created, Store, keys};

pub const MAX_HOLD_BYTES: u64 = 64 << 10;
/// This many IDs fit in [`MAX_HOLD_BYTES`], beside the longest path of a root.
pub const MAX_LAYERS_PER_HOLD: usize = 1024;

/// The contents of a hold's object.
#[derive(Serialize, Deserialize)]
struct HoldJson {
    #[serde(flatten)]
    format: JsonHeader,
    host: String,
    root: String,
    created: String,
    layers: Vec<LayerId>,
}

/// A hold that was found in a store.
#[derive(Debug, Serialize, Deserialize)]
pub struct HoldReport {
    /// Its ID.
    pub id: HoldId,
    /// The host that wrote it.
    pub host: String,
    /// The root on that host.
    pub root: String,
    /// When it was written, in RFC 3339.
    pub created: String,
    /// The layers that it protects.
    pub layers: Vec<LayerId>,
}

/// A hold of this host, encoded for a store.
pub struct HoldObject {
    id: HoldId,
    bytes: Vec<u8>,
}

impl HoldObject {
    /// A hold on every copy of these layers, on behalf of the root at this path.
    pub fn new(id: HoldId, root: &Path, layers: &[LayerId]) -> std::io::Result<Self> {
        let json = HoldJson {
            format: format::HOLD.json_header(),
            host: host_name(),
            root: root.display().to_string(),
            created: timestamp(SystemTime::now()),
            layers: layers.to_vec(),
        };
        let bytes = serde_json::to_vec_pretty(&json)?;
        Ok(Self { id, bytes })
    }

    /// Writes the hold in the place of the one that has its ID.
    pub fn replace(&self, store: &dyn Store) -> Result<()> {
        store
            .put(&keys::hold(self.id), &self.bytes)
            .context(|| format!("cannot write {}", url(store, self.id)))
    }

    /// Writes the hold, unless the store has it.
    pub fn create(&self, store: &dyn Store) -> Result<Created> {
        let doing = || format!("cannot write {}", url(store, self.id));
        let created = store
            .create(&keys::hold(self.id), &self.bytes)
            .context(doing)?;
        match created {
            Created::Denied(error) => Ok(Created::Denied(error.within(doing()))),
            Created::Yes | Created::Taken => Ok(created),
        }
    }
}

/// A hold, as a message names it.
pub fn url(store: &dyn Store, id: HoldId) -> String {
    store.url_of(&keys::hold(id))
}

/// Whether the store has this hold.
pub fn exists(store: &dyn Store, id: HoldId) -> Result<bool> {
    Ok(store.length(&keys::hold(id))?.is_some())
}

/// Deletes a hold, if it exists.
pub fn delete(store: &dyn Store, id: HoldId) -> Result<()> {
    store
        .delete(&keys::hold(id))
        .context(|| format!("cannot drop {}", url(store, id)))
}

/// Every hold in a store. One that cannot be read is an error, since it may name any layer.
pub fn list(store: &dyn Store) -> Result<Vec<HoldReport>> {
    let objects = listing::all(store, keys::HOLDS)?;
    let holds = parallel::map_requests(&objects, |object| {
        read(store, &object.key).context(|| format!("cannot read {}", store.url_of(&object.key)))
    })?;
    Ok(holds.into_iter().flatten().collect())
}

/// Returns `None` for a hold that has been deleted since it was listed.
fn read(store: &dyn Store, key: &str) -> Result<Option<HoldReport>> {
    let Some(id) = keys::parse_hold(key) else {
        return Err(Code::Corrupt
            .error("snapblk did not write this key among its holds; delete it from the store"));
    };
    let Some(bytes) = store.get(key, MAX_HOLD_BYTES)? else {
        return Ok(None);
    };
    let json: HoldJson = format::HOLD.parse_json(&bytes, "the hold")?;
    Ok(Some(HoldReport {
        id,
        host: json.host,
        root: json.root,
        created: json.created,
        layers: json.layers,
    }))
}
