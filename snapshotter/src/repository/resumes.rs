//! The marker that says which host has last resumed a name.
//!
//! A host that comes back from the dead reads it, to learn that its unpushed writes are no longer the name's future.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::timestamp;
use snapblk_cache::host::identity::host_name;
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Context, Result};

use crate::store::{Store, keys};

const MAX_MARKER_BYTES: u64 = 4096;

#[derive(Serialize, Deserialize)]
pub struct Marker {
    #[serde(flatten)]
    format: JsonHeader,
    /// The disk on that host.
    pub disk: RecordId,
    /// The host's name and the time, both only for people.
    pub host: String,
    time: String,
}

/// Puts this host's marker in the place of any other.
pub fn write(store: &dyn Store, name: &Name, disk: RecordId) -> Result<()> {
    let marker = Marker {
        format: format::RESUME.json_header(),
        disk,
        host: host_name(),
        time: timestamp(SystemTime::now()),
    };
    store.put(&keys::resume(name), &format::to_json(&marker))
}

pub fn read(store: &dyn Store, name: &Name) -> Result<Option<Marker>> {
    let key = keys::resume(name);
    let doing = || format!("cannot read {}", store.url_of(&key));
    let Some(bytes) = store.get(&key, MAX_MARKER_BYTES).context(doing)? else {
        return Ok(None);
    };
    let marker = format::RESUME.parse_json(&bytes, "the marker");
    marker.context(doing).map(Some)
}
