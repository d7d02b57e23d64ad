//! What may be deleted from this host, and the deleting itself.

pub mod evict;
pub mod memory_image;
pub mod renewal;
pub mod residency;
pub mod safety;
pub mod sweep;
mod trash;
pub mod usage;
