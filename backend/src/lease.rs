//! The deadline of a disk's lease, in memory that its server writes and its worker reads.
//!
//! The worker reads the clock itself, before each write. So writes stop in time even if the server is frozen.

use std::fmt;
use std::time::Duration;

use snapblk_cache::host::identity::uptime;
use snapblk_cache::model::lease::Uptime;

use crate::metrics::Meters;

/// The word's value once another host has the lease. Any other is a deadline, in nanoseconds.
const LOST: u64 = 1;

/// A view of the deadline. It has passed until it is first set.
#[derive(Clone, Debug)]
pub struct LeaseDeadline {
    memory: Meters,
}

/// Why no write may begin.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lapse {
    Expired,
    Lost,
}

impl LeaseDeadline {
    /// The deadline that lies beside these counters.
    pub fn beside(meters: &Meters) -> Self {
        Self {
            memory: meters.clone(),
        }
    }

    /// Lets writes begin until this time.
    pub fn set(&self, deadline: Uptime) {
        let nanoseconds = u64::try_from(deadline.as_nanos()).unwrap_or(0);
        self.memory.set_lease_word(nanoseconds);
    }

    /// Lets no more writes begin.
    pub fn set_lost(&self) {
        self.memory.set_lease_word(LOST);
    }

    /// Fails unless a write or a flush may begin now.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Lapse> {
        match self.memory.lease_word() {
            LOST => Err(Lapse::Lost),
            deadline if uptime() >= Duration::from_nanos(deadline) => Err(Lapse::Expired),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Lapse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "the disk's lease has not been renewed in time; check the store",
            Self::Lost => "another host has taken the disk's lease; stop this VM",
        })
    }
}
