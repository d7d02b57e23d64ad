//! `gc --remote`: collects a store's garbage, and keeps this host's catalog in step with it.

use std::time::Duration;

use snapblk_cache::Result;
use snapblk_cache::model::id::HoldId;

use super::work::Work;
use super::{hold, identity, remove};
use crate::parallel;
use crate::repository::gc::{Collected, Plan, Scan};
use crate::repository::holds;

/// Removes the generations that have expired, and deletes the objects that have been unused for `grace`.
///
/// `drop_holds` are the holds of dead hosts, which are deleted first.
pub fn collect(
    work: &mut Work<'_>,
    grace: Duration,
    drop_holds: &[HoldId],
    dry_run: bool,
) -> Result<Collected> {
    let store = &*work.store()?;
    identity::confirm(&work.catalog, store)?;

    if !dry_run {
        // This covers every store that this host uses, and a failure in another must not stop the collection. A hold
        // of ours that stays in this store is respected and reported like any other.
        let _ = hold::tend(&work.catalog, &work.stores);
        parallel::map_requests(drop_holds, |&id| holds::delete(store, id))?;
    }

    work.progress.stage("listing", 0);
    let scan = Scan::new(store, drop_holds)?;
    if !dry_run {
        remove::remove_generations(work, store, &scan.expired_generations())?;
    }

    let mut plan = Plan::new(scan, grace);
    if !dry_run {
        work.progress.stage("collecting", 0);
        plan.execute(store, || identity::confirm(&work.catalog, store))?;
    }
    Ok(plan.into_report(store, dry_run))
}
