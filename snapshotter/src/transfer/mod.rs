//! Moving layers between this host and a store: push, pull, and lazy restore with its daemon.

pub(crate) mod adopt;
pub(crate) mod collect;
pub(crate) mod collision;
pub mod daemon;
pub(crate) mod download;
pub(crate) mod eviction;
pub(crate) mod export;
pub(crate) mod hints;
pub(crate) mod hold;
pub(crate) mod identity;
pub(crate) mod import;
pub(crate) mod origins;
pub(crate) mod probe;
pub(crate) mod pull;
pub(crate) mod push;
pub(crate) mod remove;
pub(crate) mod replace;
pub(crate) mod restore;
pub(crate) mod verify;
pub(crate) mod work;
