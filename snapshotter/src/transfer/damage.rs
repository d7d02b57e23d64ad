//! Reads an object's frames to find damage in a store, and records the damage so that a push repairs it.

use snapblk_cache::catalog::{Catalog, Origin, StoredLayer};
use snapblk_cache::{Code, Error, Result};

use super::download::{self, Object, WantedFrames};
use crate::progress::Progress;
use crate::repository::marks::Mark;
use crate::repository::objects;
use crate::store::Store;
use crate::vhs::Index;

/// Who knows that an object is damaged.
pub enum KnownTo {
    AllHosts,
    /// The store did not take the mark, for this reason.
    ThisHostOnly(Error),
}

/// Returns what is wrong with an object, or `None` if it is sound. An error means that the check itself failed.
///
/// `read_frames` is the thorough part of the check. It runs only if one short request has shown no damage.
pub fn find(
    store: &dyn Store,
    object: &StoredLayer,
    read_frames: impl FnOnce() -> Result<()>,
) -> Result<Option<Error>> {
    if let Some(damage) = objects::quick_check(store, object)? {
        return Ok(Some(damage));
    }
    match read_frames() {
        Ok(()) => Ok(None),
        Err(error) if error.code == Code::Corrupt => Ok(Some(error)),
        Err(error) => Err(error),
    }
}

/// Like [`find`], reading all of the object.
pub fn find_in_any_frame(
    store: &dyn Store,
    object: &StoredLayer,
    progress: &Progress,
) -> Result<Option<Error>> {
    find(store, object, || {
        let index = download::index_of(store, object, None)?;
        let frames = (0..index.frames.count()).collect();
        check_frames(store, object, &index, frames, progress)
    })
}

/// Records that an object needs a repair: in the catalog for this host, and in a mark for every other.
pub fn record(catalog: &Catalog, store: &dyn Store, origin: &Origin) -> Result<KnownTo> {
    catalog.edit(|edit| {
        edit.note_damaged(origin)?;
        edit.note_lost_in(&origin.store.url, origin.object.id)
    })?;
    match Mark::Damaged.write(store, &origin.object.key) {
        Ok(()) => Ok(KnownTo::AllHosts),
        Err(error) => Ok(KnownTo::ThisHostOnly(error)),
    }
}

/// Downloads some frames of an object, checks them against their hashes, and keeps none.
pub fn check_frames(
    store: &dyn Store,
    object: &StoredLayer,
    index: &Index,
    frames: Vec<usize>,
    progress: &Progress,
) -> Result<()> {
    let object = Object::Stored(store, &object.key);
    let count_frame = |frame, _blocks: &[u8]| progress.advance(index.stored_bytes(frame));
    let wanted = [WantedFrames { index, frames }];
    download::in_ranges(&wanted, "verifying", progress, |buffers, range| {
        object.stream(index, range.frames.clone(), buffers, count_frame)
    })?;
    Ok(())
}
