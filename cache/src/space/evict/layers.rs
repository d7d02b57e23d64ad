//! Evicts whole layers that no process has open, and that no record requires.

use std::fs::File;

use super::occupancy::Cached;
use super::round::{Evidence, Round};
use crate::catalog::Catalog;
use crate::host::counters::Counter;
use crate::model::id::LayerId;
use crate::space::safety::{Need, Safety};
use crate::space::trash::{self, LockedLayer};
use crate::{Error, Result};

/// Evicts `layers` in order, until the cache takes at most `max_bytes`.
pub(super) fn evict(round: &mut Round<'_, '_>, layers: &[Cached], max_bytes: u64) -> Result<()> {
    for layer in layers {
        if round.excess_over(max_bytes) == 0 {
            break;
        }
        match evict_one(round.catalog, layer, &mut round.evidence)? {
            Outcome::Evicted => {
                round.report.evicted_layers += 1;
                round.count_freed(layer.id, layer.bytes);
                round.done_with.insert(layer.id);
            }
            Outcome::Unconfirmed(error) => round.keep_unconfirmed(layer.id, error),
            Outcome::Kept => {}
        }
    }

    if !round.is_dry_run() {
        trash::empty(round.catalog.root())?;
    }
    Ok(())
}

/// What became of one layer.
enum Outcome {
    /// It has been moved to the trash. In a dry run, it would have been.
    Evicted,
    /// It stays, because no store showed a sound copy.
    Unconfirmed(Error),
    /// It stays, because it is needed or open.
    Kept,
}

fn evict_one(catalog: &Catalog, layer: &Cached, evidence: &mut Evidence<'_>) -> Result<Outcome> {
    let id = layer.id;
    let need = Safety::of(catalog, id)?.need;
    if !matches!(need, Need::Copy | Need::Garbage) {
        return Ok(Outcome::Kept);
    }
    // The lock is released at once. Asking the store is slow, and a new disk would wait for the
    // lock.
    let is_unused = trash::lock_if(catalog, id, need)?.is_some();
    if !is_unused {
        return Ok(Outcome::Kept);
    }

    let Evidence::Store(check) = evidence else {
        return Ok(Outcome::Evicted);
    };
    if need == Need::Copy
        && let Err(error) = check.confirm_layer(id)
    {
        return Ok(Outcome::Unconfirmed(error));
    }

    let Some(lock) = lock_again(catalog, id, need)? else {
        return Ok(Outcome::Kept);
    };
    trash::throw_away(catalog, vec![LockedLayer { id, lock }])?;
    Counter::EvictedBytes.add(catalog.root(), layer.bytes);
    Ok(Outcome::Evicted)
}

/// Locks a layer that still has this [`Need`], or that has become garbage since.
fn lock_again(catalog: &Catalog, id: LayerId, need: Need) -> Result<Option<File>> {
    if let Some(lock) = trash::lock_if(catalog, id, need)? {
        return Ok(Some(lock));
    }
    trash::lock_if(catalog, id, Need::Garbage)
}
