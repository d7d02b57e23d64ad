//! Takes the lease of a disk that is about to be served, if it has one.

use snapblk_backend::LeaseDeadline;
use snapblk_backend::metrics::Meters;
use snapblk_cache::Result;
use snapblk_cache::catalog::Entry;
use snapblk_cache::host::identity::uptime;

use crate::engine::lease::{Joined, Renewer};
use crate::engine::persist::{self, LeasedDisk};

/// A lease that a server has just taken.
pub struct Taken {
    pub renewer: Renewer,
    /// Whether this very disk held it last, so that no other can have pushed since.
    pub is_inherited: bool,
}

/// The worker finds the lease's deadline beside `meters`. `on_loss` is called if another host takes the lease.
pub fn take(
    leased: LeasedDisk,
    disk: &Entry,
    take_over: bool,
    meters: &Meters,
    on_loss: impl FnOnce() + Send + 'static,
) -> Result<Taken> {
    let claim = leased.claim(disk, uptime)?;
    let length = claim.length();

    let mut joined = None;
    let prepare = || {
        persist::check_may_take(&leased.host, disk)?;
        let joined = joined.insert(Joined::new(&leased.host, length)?);
        Ok(Some(joined.member))
    };
    let lease = claim.acquire(&leased.host, take_over, prepare)?;
    let joined = joined.expect("no lease is taken without it");

    let is_inherited = lease.is_inherited();
    let deadline = LeaseDeadline::beside(meters);
    let renewer = Renewer::start(leased.host, lease, joined, leased.lock, deadline, on_loss)?;
    Ok(Taken {
        renewer,
        is_inherited,
    })
}
