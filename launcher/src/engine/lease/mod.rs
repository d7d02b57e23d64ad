//! Takes, renews and releases the leases that give a name one writer.
//!
//! [`snapblk_cache::model::lease`] has the rules. These modules read the clock, and ask the snapshotter for each step.

mod claim;
mod held;
mod idle;
mod membership;
mod renewer;

pub use self::claim::{Claim, Clock, lock};
#[cfg(test)]
pub use self::held::{Lease, Standing};
pub use self::idle::{outwait, reclaim, release_if_idle};
pub use self::renewer::{Joined, Renewer};
