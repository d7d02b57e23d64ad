//! The snapshotter's entry point: what a command may ask of it, and the process that does it.

pub(crate) mod process;
mod requests;

pub use self::requests::*;
pub use crate::image::Format;
