//! A lease that this process has taken.

use snapblk_cache::Result;
use snapblk_cache::model::lease::{Holder, Renewal, Tenure, Uptime};
use snapblk_cache::model::name::Name;
use snapblk_snapshotter::jobs::{LookAtLease, ReleaseLease, TakeLease};

use crate::engine::host::Host;
use crate::engine::snapshotter;

/// What a holder knows of its lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Its deadline says whether it may write.
    NotLost,
    /// Another host has taken the lease, which is final.
    Lost,
}

/// Dropping this does not release the lease, which then runs out.
pub struct Lease {
    name: Name,
    holder: Holder,
    tenure: Tenure,
    is_inherited: bool,
    clock: fn() -> Uptime,
}

impl Lease {
    /// Returns `None` if another host has come first.
    pub(super) fn take(
        host: &Host,
        request: TakeLease,
        clock: fn() -> Uptime,
    ) -> Result<Option<Self>> {
        let last_holder = request.seen.holder.as_ref();
        let lease = Self {
            is_inherited: last_holder.is_some_and(|last| last.has_same_disk(&request.holder)),
            name: request.name.clone(),
            holder: request.holder.clone(),
            tenure: Tenure::new(&request.holder, clock()),
            clock,
        };
        let is_taken = snapshotter::run(host, request)?;
        Ok(is_taken.then_some(lease))
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Whether the very same disk held it last.
    pub fn is_inherited(&self) -> bool {
        self.is_inherited
    }

    /// The time from which on no write may begin.
    pub fn deadline(&self) -> Uptime {
        self.tenure.deadline()
    }

    /// Moves the deadline after a beat, if it can.
    pub fn renew(&mut self, host: &Host, renewal: Renewal) -> Result<Standing> {
        if self.tenure.renew(renewal) {
            return Ok(Standing::NotLost);
        }
        // The beats that piled up while the store was away would each cost a wait for it.
        let age = (self.clock)().saturating_sub(renewal.ended);
        if age > self.holder.length.whole() {
            return Ok(Standing::NotLost);
        }

        // An earlier try may have written its epoch without our hearing of it, so the store must say which is ours.
        let name = self.name.clone();
        let seen = snapshotter::run(host, LookAtLease { name })?.sighting;
        if seen.holder.as_ref().map(|holder| holder.id) != Some(self.holder.id) {
            return Ok(Standing::Lost);
        }
        let request = TakeLease {
            name: self.name.clone(),
            seen,
            holder: Holder {
                member: Some(renewal.member),
                ..self.holder.clone()
            },
            is_forced: false,
        };
        // If we are too late, it may again be for an earlier try of our own. The next beat's look will tell.
        if let Some(regained) = Self::take(host, request, self.clock)? {
            *self = regained;
        }
        Ok(Standing::NotLost)
    }

    pub fn release(self, host: &Host) -> Result<()> {
        let Self { name, holder, .. } = self;
        snapshotter::run(host, ReleaseLease { name, holder })
    }
}
