//! What a disk's one writer does with either front end: locks, recovery, the control socket, and the
//! reload protocol.
//!
//! The owner does no I/O for the guest. That is the job of its *device*, to which it only sends loads.

pub mod control;
mod disk_owner;
mod layers;
mod open_layer;
mod reload;
mod server_event;

pub(crate) use self::disk_owner::{DiskOwner, FrontEndState, FrontEndTask};
pub(crate) use self::layers::{Layers, OutgoingLoad};
pub use self::server_event::ServerEvent;
