//! The control socket, through which commands reach a disk while it is served.

mod client;
mod protocol;
mod server;

pub use self::client::{Access, OwnerConnection, Vacancy, lock_stopped, reach};
pub(crate) use self::protocol::Request;
pub use self::protocol::Status;
pub(crate) use self::server::{Client, ControlSocket};
