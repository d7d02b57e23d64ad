//! Prunes tombstones, so that a list of the names does not grow with every push ever made.
//!
//! Of a name's tombstones that are older than the grace period, all but the highest go. So the name's last number never
//! falls, and a push can take a pruned number only if it has chosen that a whole grace period ago.

use snapblk_cache::{Code, Result};

use super::requests::Requests;
use crate::repository::names::GenerationRef;
use crate::repository::pruned;
use crate::repository::table::Table;
use crate::store::{Store, keys};

/// The tombstones that are older than the grace period.
pub type Tombstones = Table<GenerationRef>;

/// Where lists are not sorted, a host knows a name's last number by the empty slot above it, and a gap would mislead it.
pub fn check_can_prune(store: &dyn Store) -> Result<()> {
    if store.sorts_lists()? {
        return Ok(());
    }
    Err(Code::Unsupported.error(format!(
        "{} does not sort its lists, so hosts need all of its tombstones; leave --prune-tombstones out",
        store.address().url
    )))
}

/// Returns how many it has pruned, or in a dry run, would.
///
/// `confirm_store` runs before each batch, since another store at this URL could have manifests under the same keys.
pub fn prune(
    requests: &Requests<'_>,
    tombstones: &Tombstones,
    dry_run: bool,
    confirm_store: impl Fn() -> Result<()>,
) -> Result<usize> {
    requests
        .progress
        .count("pruning tombstones", tombstones.count()?);
    let mut pruned = 0;
    for batch in tombstones.batches() {
        let mut lower = Vec::new();
        for (tombstone, ()) in batch? {
            if tombstones.highest_number(&tombstone.name)? > Some(tombstone.number) {
                lower.push(tombstone);
            }
            requests.progress.advance(1)?;
        }
        if !dry_run && !lower.is_empty() {
            confirm_store()?;
            record_and_delete(requests, &lower)?;
        }
        pruned += lower.len();
    }
    Ok(pruned)
}

fn record_and_delete(requests: &Requests<'_>, tombstones: &[GenerationRef]) -> Result<()> {
    let by_name: Vec<&[GenerationRef]> = tombstones.chunk_by(|a, b| a.name == b.name).collect();
    let unrecorded = requests.try_each(&by_name, |of_one_name| {
        let numbers = of_one_name.iter().map(|tombstone| tombstone.number);
        pruned::add(requests.store, &of_one_name[0].name, numbers)
    })?;

    let recorded = by_name.iter().filter(|group| !unrecorded.contains(group));
    let keys: Vec<String> = recorded
        .flat_map(|group| group.iter())
        .map(|tombstone| keys::manifest(&tombstone.name, tombstone.number))
        .collect();
    requests.delete(&keys)?;
    Ok(())
}
