//! The ways that bytes move: through mappings, by system call, or in the background.

mod background;
mod buffer;
pub mod sys;
mod waker;
mod windows;
mod write_thread;

pub use self::background::{BackgroundRead, BackgroundReader, MAX_READ_BLOCKS, MAX_READS, Ring};
pub use self::buffer::Buffer;
pub use self::sys::Payload;
pub use self::waker::Waker;
pub use self::windows::{ClosedWindows, WindowBudget, Windows};
#[cfg(test)]
pub use self::write_thread::JobRunner;
pub use self::write_thread::{BlockWrite, Job, WriteThread, Written};
