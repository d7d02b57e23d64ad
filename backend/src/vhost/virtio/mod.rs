//! The virtio-blk device: its rings, its requests, and the record of which are in flight.

pub mod config;
pub mod inflight;
mod queue;
mod request;
mod ring;

pub use self::queue::{Context, Queue};
pub use self::ring::Layout;

/// The most queues. QEMU asks for one for each of the guest's CPUs.
pub const MAX_QUEUES: u16 = 64;
/// The most descriptors in a queue.
pub const MAX_QUEUE_SIZE: u16 = 1024;
