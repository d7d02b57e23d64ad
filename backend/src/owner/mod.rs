//! What a disk's one writer does, with either front end: locks, recovery, and the control socket.

pub mod control;
pub(crate) mod layers;
pub(crate) mod seizure;
