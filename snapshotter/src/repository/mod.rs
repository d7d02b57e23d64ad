//! Snapshots in a store: manifests, names, holds and garbage collection.

pub mod collect;
pub mod hold;
pub mod identity;
pub mod manifest;
pub mod marks;
pub mod names;
pub mod objects;
pub mod probe;
pub mod remove;
