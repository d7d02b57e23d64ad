//! The snapshotter's entry point: what a command may ask of it, and the process that does it.

pub(crate) mod process;
mod protocol;

pub use self::protocol::*;
pub use crate::image::Format;
