//! Whether a layer's object can be read, and noting that it cannot.

use snapblk_cache::catalog::{Catalog, Origin, StoredLayer};
use snapblk_cache::{Code, Context, Error, Result};

use crate::progress::Progress;
use crate::repository::marks::Mark;
use crate::store::{Peeked, Store};
use crate::transfer::download::{self, Object};
use crate::vhs::Index;

/// Why an object cannot be read, if one short request shows that.
///
/// An archived object has a length like any other, so this reads the hash that ends the object.
pub fn fault(store: &dyn Store, object: &StoredLayer) -> Result<Option<Error>> {
    let end = object.stored_bytes();
    let peeked = store.peek(&object.key, end.saturating_sub(blake3::OUT_LEN as u64)..end);
    let fault = match peeked.context(|| format!("cannot check {}", store.url_of(&object.key)))? {
        Peeked::Bytes(bytes) if is_hash(&bytes, &object.index_hash) => return Ok(None),
        Peeked::Bytes(_) => Code::Corrupt.error("its index is not the one that the manifest names"),
        Peeked::Unreadable(fault) => fault,
    };
    Ok(Some(
        fault.within(Object::Stored(store, &object.key).doing()),
    ))
}

fn is_hash(bytes: &[u8], hex: &str) -> bool {
    blake3::Hash::from_slice(bytes).is_ok_and(|hash| hash.to_hex().as_str() == hex)
}

/// Whether [`fault`] finds none.
pub fn is_readable(store: &dyn Store, object: &StoredLayer) -> Result<bool> {
    Ok(fault(store, object)?.is_none())
}

/// Whether [`fault`] finds none in any of them.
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

/// Tells this host's catalog, and through a mark every other host, that an object needs a repair. The inner error
/// says why it could not be marked.
pub fn note_damaged(catalog: &Catalog, store: &dyn Store, origin: &Origin) -> Result<Result<()>> {
    catalog.edit(|edit| {
        edit.note_damaged(origin)?;
        edit.note_lost_in(&origin.store.url, origin.object.id)
    })?;
    Ok(Mark::Damaged.write(store, &origin.object.key))
}

/// Checks some frames of an object against their hashes, and keeps none.
pub fn check_frames(
    store: &dyn Store,
    object: &StoredLayer,
    index: &Index,
    frames: Vec<usize>,
    progress: &Progress,
) -> Result<()> {
    let object = Object::Stored(store, &object.key);
    let read = download::in_ranges(
        &[(index, frames)],
        "verifying",
        progress,
        |buffers, _, frames| {
            object.stream(index, frames, buffers, |frame, _| {
                progress.advance(index.stored_bytes(frame))
            })
        },
    );
    read.map(drop)
}
