//! Stores a VM's memory and state as layers.

mod capture;
mod files;
mod holes;
mod input;

pub use self::capture::{Capture, Captured};
pub use self::files::{VmFiles, from_files};
pub use self::input::InputFile;
