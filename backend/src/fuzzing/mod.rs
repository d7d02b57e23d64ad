//! Feeds arbitrary input to the code that listens to a guest, a VMM and our other processes, for the
//! fuzz targets in `tests/fuzz`.
//!
//! Bad input may earn any error. A panic is a bug.

mod guest;
mod queue;
mod sockets;

pub use self::queue::queue;
pub use self::sockets::{receive, session};
