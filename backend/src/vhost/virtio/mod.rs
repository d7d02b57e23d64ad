//! The virtio-blk device: its rings, its requests, and the record of which are in flight.
//!
//! A [`Queue`] takes descriptor chains from its [`ring`]. [`chain`] walks each one, [`request`]
//! decodes it, and [`execute`] runs it on the disk.

mod chain;
pub mod config;
mod execute;
pub mod inflight;
mod limits;
mod queue;
mod request;
mod ring;

pub use self::execute::Context;
pub use self::limits::{MAX_QUEUE_SIZE, MAX_QUEUES};
pub use self::queue::Queue;
pub use self::ring::Layout;
