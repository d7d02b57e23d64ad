//! Snapshots in a store: manifests, names, holds and garbage collection.

pub mod manifest;
pub mod marks;
pub mod names;
pub mod objects;

// The fill daemon imports these two by this path.
pub(crate) use crate::transfer::{hold, identity};
