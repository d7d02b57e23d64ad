//! Garbage collection: deletes the objects that no generation and no hold names, while other hosts use the store.
//!
//! An object goes in three steps.
//!
//! 1. It is marked as unused. From then on, every push uploads a copy of its own and does not rely on this one.
//! 2. Once the mark is older than the grace period, we list the holds, the manifests, and the holds again. A push that
//!    missed the mark has its hold in the first list or its manifest in the second. A restore that saw a manifest
//!    which the second list lacks has its hold in the third.
//! 3. If none of them names the object, it is deleted, and after it its mark.
//!
//! A mark is never taken back, since another `gc` may be about to act on it.
//!
//! One run takes a [`Scan`] of the store, makes a [`Plan`] from it, and executes that. What it remembers of each object
//! and generation is in [tables](super::table), so that its memory does not grow with them.

mod grace;
mod plan;
mod report;
mod requests;
mod scan;
pub mod tombstones;
mod used;

pub use self::plan::Plan;
pub use self::report::{Collected, TurnedBack};
pub use self::requests::Requests;
pub use self::scan::Scan;
