//! `gc --remote`: collects a store's garbage, and keeps this host's catalog in step with it.

use std::time::Duration;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::HoldId;

use super::work::Work;
use super::{hold, identity, remove};
use crate::parallel;
use crate::repository::gc::{Collected, Plan, Requests, Scan, tombstones};
use crate::repository::holds;

/// Collects the store's garbage. Its items are the generations that have expired.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Collect {
    /// How long an object must have been unused.
    pub grace: Duration,
    /// Holds of dead hosts, to delete first.
    pub drop_holds: Vec<HoldId>,
    /// Whether to delete the tombstones that have a higher one, once both are older than `grace`.
    pub prune_tombstones: bool,
    /// Whether to report what would happen, and change nothing.
    pub dry_run: bool,
}

/// Removes the generations that have expired, and deletes the objects that have been unused for the grace period.
pub fn collect(
    work: &mut Work<'_>,
    request: &Collect,
    visit_expired: impl FnMut(Entry) -> Result<()>,
) -> Result<Collected> {
    let store = &*work.store()?;
    let progress = work.progress;
    identity::confirm(&work.catalog, store)?;
    if request.prune_tombstones {
        tombstones::check_can_prune(store)?;
    }

    if !request.dry_run {
        // This covers every store that this host uses, and a failure in another must not stop the collection. A hold
        // of ours that stays in this store is respected and reported like any other.
        let _ = hold::tend(&work.catalog, &work.stores);
        parallel::map_requests(&request.drop_holds, |&id| holds::delete(store, id))?;
    }

    let prune_after = request.prune_tombstones.then_some(request.grace);
    // A dropped hold that is back belongs to a host that still pushes.
    let ignored_holds: &[HoldId] = if request.dry_run {
        &request.drop_holds
    } else {
        &[]
    };
    let (mut scan, old_tombstones) = Scan::new(store, ignored_holds, prune_after, progress)?;
    let requests = Requests::new(store, progress);
    let has_removed_all = remove_expired(work, &requests, &scan, request.dry_run, visit_expired)?;
    if !has_removed_all {
        scan.keep_unremoved(store, progress)?;
    }

    progress.stage("planning", 0);
    let plan = Plan::new(store, scan, request.grace)?;
    let confirm_store = || identity::confirm(&work.catalog, store);
    let mut collected = if request.dry_run {
        plan.into_dry_run()
    } else {
        plan.execute(&requests, confirm_store)?
    };
    collected.pruned_tombstones =
        tombstones::prune(&requests, &old_tombstones, request.dry_run, confirm_store)?;
    requests.finish()?;
    Ok(collected)
}

/// Returns whether all of them are gone. A name's generations must go oldest first, so after a failure it leaves the
/// names of that batch alone.
fn remove_expired(
    work: &mut Work<'_>,
    requests: &Requests<'_>,
    scan: &Scan,
    dry_run: bool,
    mut visit: impl FnMut(Entry) -> Result<()>,
) -> Result<bool> {
    work.progress
        .count("removing expired generations", scan.expired.count()?);
    let mut failed_names = HashSet::new();
    for batch in scan.expired.batches() {
        let mut batch = batch?;
        batch.retain(|(generation, _)| !failed_names.contains(&generation.name));
        let (generations, entries): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        if !dry_run {
            let removed = remove::remove_generations(work, requests.store, &generations);
            if !requests.note(removed)? {
                failed_names.extend(generations.into_iter().map(|generation| generation.name));
                continue;
            }
        }
        entries.into_iter().try_for_each(&mut visit)?;
        work.progress.advance(generations.len() as u64)?;
    }
    Ok(failed_names.is_empty())
}
