//! The control socket, through which commands reach a disk while it is served.

mod client;
mod protocol;
mod server;

pub use self::client::{
    Access, OwnerConnection, Vacancy, WritePause, lock_stopped, reach, server_exited, status,
    write_back,
};
pub(crate) use self::protocol::{MAX_PAUSE, Request};
pub use self::protocol::{SizeNotice, Status};
pub(crate) use self::server::{Client, ControlSocket, Incoming};
