//! Which layers a root has, and what their folders show without a lock.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::file_names::{DATA, DURABLE_MAP, EXTENTS, PENDING_EXTENTS, UNRECORDED};
use crate::host::root::Root;
use crate::model::id::LayerId;
use crate::{Context, Result};

/// How far a layer has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Complete, durable and immutable.
    Sealed,
    /// An overlay.
    Open,
    /// Being filled, or lost.
    Incomplete,
}

/// Every layer that has a folder.
pub fn all(root: &Root) -> Result<Vec<LayerId>> {
    let list = || listed(root)?.collect::<io::Result<_>>();
    list().context(|| format!("cannot list {}", root.layers().display()))
}

/// Whether any layer has a folder.
pub fn has_any(root: &Root) -> io::Result<bool> {
    Ok(listed(root)?.next().transpose()?.is_some())
}

fn listed(root: &Root) -> io::Result<impl Iterator<Item = io::Result<LayerId>>> {
    let id_of = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    Ok(fs::read_dir(root.layers())?.filter_map(move |entry| entry.map(id_of).transpose()))
}

/// Notes that a durable record has the layer.
pub(crate) fn mark_recorded(root: &Root, id: LayerId) {
    // Most have had a record before. A mark that stays does harm only if the layer's record is lost as well.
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

pub(super) fn state_of(path: &Path) -> State {
    // A seal makes `extents` before it removes `map`, so asking in this order never misses both.
    let open = path.join(DURABLE_MAP).exists();
    match (path.join(EXTENTS).exists(), open) {
        (true, _) => State::Sealed,
        (false, true) => State::Open,
        (false, false) => State::Incomplete,
    }
}

/// How far a layer has come, at this moment.
pub fn state(root: &Root, id: LayerId) -> State {
    state_of(&root.layer(id))
}

/// Whether a layer is an overlay, or was one and its seal is not known to be durable.
pub fn has_overlay_map(root: &Root, id: LayerId) -> bool {
    root.layer(id).join(DURABLE_MAP).exists()
}

/// The inode of a layer's data file, if it has one.
pub fn data_inode(root: &Root, id: LayerId) -> Option<u64> {
    fs::metadata(root.layer(id).join(DATA))
        .ok()
        .map(|data| data.ino())
}

/// The space that a layer's data takes on this host.
pub fn allocated_bytes(root: &Root, id: LayerId) -> u64 {
    fs::metadata(root.layer(id).join(DATA)).map_or(0, |data| data.blocks() * 512)
}
