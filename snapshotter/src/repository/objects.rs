//! Checks with one short request whether a layer's object can be read.

use snapblk_cache::catalog::StoredLayer;
use snapblk_cache::{Code, Context, Error, Result};

use crate::store::{Peeked, Store};

/// Returns why an object cannot be read, or `None` if it seems sound. An error means that the check itself failed.
///
/// An archived object has a length like any other, so this reads the hash of the index, with which the object ends.
pub fn quick_check(store: &dyn Store, object: &StoredLayer) -> Result<Option<Error>> {
    let end = object.stored_bytes();
    let hash_start = end.saturating_sub(blake3::OUT_LEN as u64);
    let peeked = store
        .peek(&object.key, hash_start..end)
        .context(|| format!("cannot check {}", store.url_of(&object.key)))?;

    let damage = match peeked {
        Peeked::Bytes(bytes) if is_index_hash(object, &bytes) => return Ok(None),
        Peeked::Bytes(_) => wrong_index(),
        Peeked::Unreadable(error) => error,
    };
    let url = store.url_of(&object.key);
    Ok(Some(damage.within(format!("cannot read {url}"))))
}

/// Whether `bytes` is the hash that the manifest gives for the object's index.
pub fn is_index_hash(object: &StoredLayer, bytes: &[u8]) -> bool {
    blake3::Hash::from_slice(bytes).is_ok_and(|hash| hash.to_hex().as_str() == object.index_hash)
}

/// The error for an object whose index has another hash than the manifest gives.
pub fn wrong_index() -> Error {
    Code::Corrupt.error("its index is not the one that the manifest names")
}

/// Whether an object passes [`quick_check`].
pub fn is_readable(store: &dyn Store, object: &StoredLayer) -> Result<bool> {
    Ok(quick_check(store, object)?.is_none())
}

/// Whether all of the objects pass [`quick_check`].
pub fn are_readable<'a>(
    store: &dyn Store,
    objects: impl Iterator<Item = &'a StoredLayer>,
) -> Result<bool> {
    for object in objects {
        if !is_readable(store, object)? {
            return Ok(false);
        }
    }
    Ok(true)
}
