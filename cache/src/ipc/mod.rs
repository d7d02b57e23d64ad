//! The sockets and messages between snapblk's processes.

pub mod channel;
pub mod fill_protocol;
pub mod heartbeat_protocol;
pub mod socket;
