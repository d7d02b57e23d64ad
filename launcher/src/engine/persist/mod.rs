//! Pushes disks, and keeps persistent ones in step with their store.
//!
//! A persistent disk has a *base*: the contents that it was made with, caught up to, or last pushed
//! as. [`snapblk_cache::model::persistence`] is the state machine that says whether the disk owes a
//! push. These modules do the I/O, and tell that machine what has happened.

mod base;
mod capture;
mod catch_up;
mod outcome;
mod policy;
mod publish;
mod push;
pub mod report;
mod resume;
mod streaks;

pub use self::base::owes_push;
pub use self::catch_up::catch_up;
pub use self::policy::milliseconds;
pub use self::publish::{name_and_succession, run_push};
pub use self::push::{
    PushOptions, PushResult, push, push_as_reader, push_changes, push_continuously, push_owed,
};
pub use self::resume::{
    LeasedDisk, announce, catch_up_as_holder, check_may_take, declare_lease, release_lease,
    take_lease_for_server,
};
pub use self::streaks::Streaks;
