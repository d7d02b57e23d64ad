//! What lies on this host: layers, their block maps and extent lists, the catalog, and the locks.
//!
//! Nothing here is async, touches the network or starts a process. The crate is private to snapblk:
//! the command line is the API.

pub mod catalog;
pub mod host;
pub mod ipc;
pub mod layer;
pub mod model;
pub mod space;
pub mod sys;

pub use model::error::{Code, Context, Error, Result};
