//! The keeper of a mounted file: owns what is mounted, and keeps a worker serving the kernel.

mod frozen;
mod kernel;
mod mount;
mod source;
mod stale_vm;
mod write_back;

pub use self::mount::{Mount, Plan};
pub use self::source::Backing;
