//! What lies on this host: layers, their block maps and extent lists, the catalog, and the locks.
//!
//! Each module imports only those above it in this table.
//!
//! | module | job |
//! | --- | --- |
//! | [`model`] | Values without I/O: blocks, extents, IDs, names, limits and format versions. |
//! | [`sys`] | All of the crate's unsafe code. |
//! | [`host`] | The root folder, its locks and its settings. |
//! | [`ipc`] | The sockets and messages between snapblk's processes. |
//! | [`layer`] | The files that hold the blocks of disks and snapshots. |
//! | [`catalog`] | The records that say which layers make up each disk and snapshot. |
//! | [`space`] | What may be deleted, and the deleting itself. |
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
