//! The keeper of a vhost-user socket: owns the disk, and keeps a worker serving its VMM.
//!
//! The VMM's set-up messages are relayed to the worker and remembered. When the worker dies or is
//! upgraded, they are replayed to a new one.

mod acceptor;
mod cache_mode;
mod firecracker;
pub(crate) mod message;
mod relay;
mod server;
pub(crate) mod session;
mod setup;

pub use self::firecracker::Drive;
pub use self::server::{Keeper, Plan};
