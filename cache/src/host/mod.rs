//! The root folder, its locks and its settings.

pub mod config;
pub mod counters;
pub mod events;
pub mod identity;
pub mod lock;
pub mod medium;
pub mod process;
pub mod root;
pub mod store_url;
