//! Tells who has a layer open without the lock on its folder.
//!
//! No frame is evicted while anybody holds the folder's lock, which is all that the first release knows of. A server
//! gives that lock up, because it notices evictions in the map of frames. It leaves a lock on one byte of the data file
//! instead, and the byte says which map it watches:
//!
//! ```text
//!      0  a reader that watches no map, but that must not keep the layer from being deleted
//!  1 + N  a reader that watches the map whose inode number is N
//! ```
//!
//! A map can be deleted and made again while a server still has the old one. Its byte then shows that it would miss an
//! eviction.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::file_names::DATA;
use crate::model::error::if_present;
use crate::sys::range_lock::{self, END};

const NO_MAP: i64 = 0;
const FIRST_MAP: i64 = 1;

/// Keeps every frame for as long as this open of the data file lasts.
pub(super) fn keep_all_frames(data: &File) -> io::Result<()> {
    range_lock::lock_shared(data, NO_MAP)
}

/// Says that a reader watches `map`, for as long as this open of the data file lasts.
pub(super) fn register(data: &File, map: &File) -> io::Result<()> {
    range_lock::lock_shared(data, byte_of(map)?)
}

/// Whether every reader would notice an eviction that is recorded in `map`.
pub(super) fn all_watch(data: &File, map: &File) -> io::Result<bool> {
    let byte = byte_of(map)?;
    let has_others =
        range_lock::is_locked(data, NO_MAP..byte)? || range_lock::is_locked(data, byte + 1..END)?;
    Ok(!has_others)
}

/// Whether a server or the fill daemon has the layer in this folder open.
pub(crate) fn is_watched(folder: &Path) -> io::Result<bool> {
    match if_present(File::open(folder.join(DATA)))? {
        Some(data) => range_lock::is_locked(&data, FIRST_MAP..END),
        None => Ok(false),
    }
}

fn byte_of(map: &File) -> io::Result<i64> {
    let inode = map.metadata()?.ino().cast_signed();
    Ok(FIRST_MAP + inode.rem_euclid(END - FIRST_MAP))
}
