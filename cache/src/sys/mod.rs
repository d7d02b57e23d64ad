//! All of this crate's unsafe code.

pub mod copy;
pub mod mapping;
pub mod prefetch;
pub(crate) mod range_lock;
pub mod sigbus;
