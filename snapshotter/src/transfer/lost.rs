//! Finds the layers of a disk whose hidden frames are neither on this host nor in a store any more.
//!
//! Such a layer can be read through its stack, but not pushed until it has been merged with those that hide it.

use snapblk_cache::catalog::Record;
use snapblk_cache::layer::{self, State};
use snapblk_cache::space::residency;
use snapblk_cache::{Code, Result};

use super::work::Work;
use super::{fetch, verify};
use crate::parallel;

/// The position from which the disk's fixed layers must be merged, if any has lost frames.
///
/// Fails if one of the layers to merge is damaged. The merged layer gets a new hash, so a push would not notice that.
pub fn start_of_merge(work: &mut Work<'_>, disk: &Record) -> Result<Option<usize>> {
    if !residency::is_all_here(work.catalog.root(), disk) {
        return Ok(None);
    }
    let Some(lowest) = lowest_lost(work, disk)? else {
        return Ok(None);
    };
    // An image's layers refer to each other, so they are merged all or none.
    let start = if lowest < disk.shared_layers.image {
        0
    } else {
        lowest
    };

    let root = work.catalog.root();
    for &id in &disk.fixed_layers()[start..] {
        if layer::state(root, id) == State::Sealed {
            verify::hash(root, id, parallel::cpus(), work.progress)?;
        }
    }
    Ok(Some(start))
}

/// The layers below it are completed on the way.
fn lowest_lost(work: &mut Work<'_>, disk: &Record) -> Result<Option<usize>> {
    for (position, &id) in disk.fixed_layers().iter().enumerate() {
        if layer::state(work.catalog.root(), id) != State::Incomplete {
            continue;
        }
        match fetch::fetch_missing(work, &[id]) {
            Err(error) if error.code == Code::Corrupt => return Ok(Some(position)),
            result => result?,
        }
    }
    Ok(None)
}
