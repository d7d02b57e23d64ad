//! What a keeper does with either front end: it starts a worker, and replaces one that has died or is
//! out of date.
//!
//! Neither stock Firecracker nor the kernel's FUSE ever reconnects. So the connection ends in the
//! keeper, a process that does little enough not to die, and a guest sees a new worker only as a pause.

mod attachment;
mod factory;
mod news;
mod process;
mod roles;
mod supervisor;
mod upgrade;

pub use self::attachment::Attachment;
pub use self::factory::WorkerFactory;
pub use self::news::WorkerNews;
pub use self::process::{START_TIMEOUT, WorkerProcess};
pub use self::roles::{Connection, Opening, StackOwner};
pub use self::supervisor::Supervisor;
