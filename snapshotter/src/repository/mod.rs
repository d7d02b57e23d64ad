//! Snapshots in a store: manifests, names, holds and garbage collection.
//!
//! Everything here works on a store alone. It never reads or edits this host's catalog.

pub mod gc;
pub mod holds;
pub mod inventory;
pub mod listing;
pub mod manifest;
pub mod marks;
pub mod names;
pub mod objects;
pub mod store_id;

// The fill daemon imports these two by this path.
pub(crate) use crate::transfer::{hold, identity};
