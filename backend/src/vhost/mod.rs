//! The vhost-user front end: a keeper that owns the disk and the connection, and a worker that is its
//! device.

pub mod keeper;
pub(crate) mod virtio;
pub(crate) mod worker;
