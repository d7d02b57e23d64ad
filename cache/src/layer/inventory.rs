//! Which layers a root has, and what their folders show without a lock.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use super::file_names::{DATA, DURABLE_MAP, EXTENTS, PENDING_EXTENTS, UNRECORDED};
use crate::host::root::Root;
use crate::model::id::LayerId;
use crate::{Context, Result};

/// `stat` counts a file's space in units of this size, whatever the filesystem.
const STAT_BLOCK_BYTES: u64 = 512;

/// What a layer's files say that it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Complete, durable and immutable.
    Sealed,
    /// An overlay, which may still be written.
    Open,
    /// Being filled, or lost.
    Incomplete,
}

/// Every layer that has a folder.
pub fn all(root: &Root) -> Result<Vec<LayerId>> {
    let failed = || format!("cannot list {}", root.layers().display());
    let mut layers = Vec::new();
    for entry in fs::read_dir(root.layers()).context(failed)? {
        if let Some(id) = layer_id(&entry.context(failed)?) {
            layers.push(id);
        }
    }
    Ok(layers)
}

/// Whether any layer has a folder.
pub(crate) fn has_any(root: &Root) -> io::Result<bool> {
    for entry in fs::read_dir(root.layers())? {
        if layer_id(&entry?).is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns `None` for an entry that is not named as a layer is.
fn layer_id(entry: &fs::DirEntry) -> Option<LayerId> {
    entry.file_name().to_str()?.parse().ok()
}

/// Notes that a durable record has the layer.
pub(crate) fn mark_recorded(root: &Root, id: LayerId) {
    // Most layers have had a record before, and so have no mark. A mark that cannot be removed does
    // harm only if the layer's record is lost as well.
    let _ = fs::remove_file(root.layer(id).join(UNRECORDED));
}

/// Whether the layer's own folder shows that its creation never finished.
pub fn is_unfinished(root: &Root, id: LayerId) -> bool {
    let path = root.layer(id);
    let has = |name| path.join(name).exists();
    if has(UNRECORDED) {
        return true;
    }
    let has_no_data = match fs::metadata(path.join(DATA)) {
        Ok(data) => data.blocks() == 0,
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    state_of(&path) == State::Incomplete && (has(PENDING_EXTENTS) || has_no_data)
}

/// The state of the layer whose folder is at `path`.
pub(super) fn state_of(path: &Path) -> State {
    // A seal makes `extents` before it removes `map`, so asking in this order never misses both.
    let has_map = path.join(DURABLE_MAP).exists();
    let has_extents = path.join(EXTENTS).exists();
    if has_extents {
        State::Sealed
    } else if has_map {
        State::Open
    } else {
        State::Incomplete
    }
}

/// A layer's state at this moment.
pub fn state(root: &Root, id: LayerId) -> State {
    state_of(&root.layer(id))
}

/// Whether a layer is an overlay, or was one and its seal is not known to be durable.
pub fn has_overlay_map(root: &Root, id: LayerId) -> bool {
    root.layer(id).join(DURABLE_MAP).exists()
}

/// When a layer arrived or was last used, which is the time of its folder. It has none once it has been deleted.
pub fn last_used(root: &Root, id: LayerId) -> Option<SystemTime> {
    fs::metadata(root.layer(id)).ok()?.modified().ok()
}

/// Runs `act`, whose changes to the layer's folder do not count as a use of the layer.
pub(crate) fn keeping_last_used<T>(root: &Root, id: LayerId, act: impl FnOnce() -> T) -> T {
    let before = last_used(root, id);
    let value = act();
    if let Some(time) = before
        && let Ok(folder) = fs::File::open(root.layer(id))
    {
        // If this fails, the layer is only evicted later than it would have been.
        let _ = folder.set_modified(time);
    }
    value
}

/// The inode of a layer's data file, if it has one.
pub fn data_inode(root: &Root, id: LayerId) -> Option<u64> {
    let data = fs::metadata(root.layer(id).join(DATA)).ok()?;
    Some(data.ino())
}

/// The space that a layer's data takes on this host.
pub fn allocated_bytes(root: &Root, id: LayerId) -> u64 {
    allocated_bytes_of(&root.layer(id))
}

/// Like [`allocated_bytes`], for the layer whose folder is at `path`.
pub(super) fn allocated_bytes_of(path: &Path) -> u64 {
    match fs::metadata(path.join(DATA)) {
        Ok(data) => data.blocks() * STAT_BLOCK_BYTES,
        Err(_) => 0,
    }
}
