//! The keeper: owns a disk and its socket, and keeps a worker serving its VMM.
//!
//! Stock Firecracker never reconnects, so the VMM's connection ends here, in a process that does
//! little enough not to die. Set-up messages are relayed to the worker and remembered. When the worker
//! dies or is upgraded, they are replayed to a new one, and the guest sees only a pause.

mod attachment;
mod factory;
mod firecracker;
pub(crate) mod message;
mod process;
mod server;
pub(crate) mod session;
mod setup;
mod supervisor;
mod upgrade;

pub use self::firecracker::Drive;
pub use self::server::{Keeper, Plan};
