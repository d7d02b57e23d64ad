//! The writable top of a disk: a sparse data file, and a map of the blocks that it holds.
//!
//! The map exists twice. The *live* copy is set after a block's data is written and before the
//! request completes, and it outlives the process. The *durable* copy is written by flushes, and it
//! outlives a power cut.
//!
//! A block that is written again and again is overwritten through a mapping, and a kill can stop
//! such a write in the middle of a sector. So it is first copied to the *redo slot* in the live
//! file, from which the next writer can finish it.
//!
//! Mapped writes are grouped into numbered *epochs*. A flush that follows a mapped write ends that
//! write's epoch, and records this in the durable map before it completes. After a reboot, that
//! tells a slot that is newer than every flushed write from one that would undo a flushed write.

mod durable;
mod files;
mod holes;
mod live;
mod live_map;
#[cfg(test)]
mod tests;
mod writer;

pub use self::files::OverlayFiles;
pub use self::holes::Punch;
pub use self::writer::{Capture, Overlay};
