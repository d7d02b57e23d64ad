//! Moves layers between this host and a store: push, pull, lazy restore, and all else that needs both the catalog and a
//! store.

// The jobs.
pub(crate) mod adopt;
pub(crate) mod arrival;
pub(crate) mod collect;
pub(crate) mod diff;
pub(crate) mod eviction;
pub(crate) mod export;
pub(crate) mod export_files;
pub(crate) mod files;
pub(crate) mod import;
pub(crate) mod lease;
pub(crate) mod lost;
pub(crate) mod probe;
pub(crate) mod pull;
pub(crate) mod push;
pub(crate) mod query;
pub(crate) mod remove;
pub(crate) mod restore;
pub(crate) mod resume;
pub(crate) mod trim;
pub(crate) mod verify;
pub(crate) mod verify_remote;

// The process that fills the layers of lazy restores.
pub mod daemon;
// The process that renews leases.
pub(crate) mod heartbeat;

// What several of them use.
pub(crate) mod annotations;
mod collision;
pub(crate) mod copied;
mod damage;
mod derived;
mod device;
pub(crate) mod download;
pub(crate) mod fetch;
pub(crate) mod hints;
pub(crate) mod hold;
mod identity;
mod lazy;
mod listings;
mod origins;
mod output_file;
mod replace;
pub(crate) mod work;
