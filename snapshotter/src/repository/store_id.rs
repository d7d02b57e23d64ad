//! The object that gives a store its random ID, by which a host tells it from another store at the same URL.

use serde::{Deserialize, Serialize};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::StoreId;
use snapblk_cache::{Context, Result};

use crate::store::{Created, Store, keys};

const MAX_OBJECT_BYTES: u64 = 4096;

/// The contents of the object.
#[derive(Serialize, Deserialize)]
struct StoreIdJson {
    #[serde(flatten)]
    format: JsonHeader,
    id: StoreId,
}

/// The store's ID, if it has one.
pub fn read(store: &dyn Store) -> Result<Option<StoreId>> {
    let doing = || format!("cannot read {}", store.url_of(keys::IDENTITY));
    let Some(bytes) = store.get(keys::IDENTITY, MAX_OBJECT_BYTES).context(doing)? else {
        return Ok(None);
    };
    let json: StoreIdJson = format::STORE
        .parse_json(&bytes, "the store's ID")
        .context(doing)?;
    Ok(Some(json.id))
}

/// Gives the store an ID unless it has one, and returns the ID that it has then.
///
/// Returns `None` if we may not write to the store.
pub fn create(store: &dyn Store) -> Result<Option<StoreId>> {
    let bytes = encode(StoreId::random())?;
    let created = store
        .create(keys::IDENTITY, &bytes)
        .context(|| format!("cannot write {}", store.url_of(keys::IDENTITY)))?;
    match created {
        Created::Yes | Created::Taken => read(store),
        Created::Denied(_) => Ok(None),
    }
}

/// Writes an ID over one that is damaged.
pub fn overwrite(store: &dyn Store, id: StoreId) -> Result<()> {
    store
        .put(keys::IDENTITY, &encode(id)?)
        .context(|| format!("cannot write {}", store.url_of(keys::IDENTITY)))
}

fn encode(id: StoreId) -> std::io::Result<Vec<u8>> {
    let json = StoreIdJson {
        format: format::STORE.json_header(),
        id,
    };
    Ok(serde_json::to_vec_pretty(&json)?)
}
