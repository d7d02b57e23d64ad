//! The vhost-user front end: a keeper that holds the connection, and a worker that serves it.

pub mod keeper;
pub(crate) mod virtio;
pub mod worker;
