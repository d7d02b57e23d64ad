//! The backends that a VM needs, as child processes.

mod command;
mod process;

pub use self::command::{BackendCommand, BackendTask};
pub use self::process::{Backend, Standby};
