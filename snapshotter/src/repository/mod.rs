//! Snapshots in a store: manifests, names, holds, leases and garbage collection.
//!
//! Everything here works on a store alone. It never reads or edits this host's catalog, and shares with it only the
//! plain types that describe a snapshot, such as `Record`.

pub mod gc;
pub mod heartbeats;
pub mod holds;
pub mod inventory;
pub mod leases;
pub mod listing;
pub mod manifest;
pub mod marks;
pub mod names;
pub mod objects;
pub mod pruned;
pub mod resumes;
pub mod store_id;
pub mod table;
pub mod usage;
pub mod walk;
