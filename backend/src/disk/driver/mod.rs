//! What paces the loop that drives a disk.

pub mod limiter;
pub mod poller;
