//! When the oldest write in a layer was made, which says how long a write has waited for its push.
//!
//! The time is that of an empty file. It is only for monitoring, so it is never synced, and nothing fails for want of it.

use std::fs::{self, File};
use std::time::SystemTime;

use super::file_names::FIRST_WRITE;
use crate::host::root::Root;
use crate::model::id::LayerId;

/// When a guest first wrote to the layer. A layer that came from a store or an import has no such time.
pub fn first_write(root: &Root, id: LayerId) -> Option<SystemTime> {
    let file = fs::metadata(root.layer(id).join(FIRST_WRITE)).ok()?;
    file.modified().ok()
}

/// Sets the time of a layer's first write, unless it has one.
pub fn note_first_write(root: &Root, id: LayerId, time: SystemTime) {
    if let Ok(file) = File::create_new(root.layer(id).join(FIRST_WRITE)) {
        let _ = file.set_modified(time);
    }
}
