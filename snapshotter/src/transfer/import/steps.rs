//! Divides an image's layers into steps, and finds the steps that an earlier import has done.

use std::ops::Range;

use snapblk_cache::Result;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::id::{ImportKey, LayerId};

use super::layers;
use super::listing::Listing;
use crate::transfer::listings;
use crate::transfer::work::Work;

/// The last step takes all the image layers that are left.
pub const MAX_STEPS: usize = 20;

/// Stands for all that the ext4 writer does with a tree. With a new text, no earlier step is ever repeated.
const LAYOUT: &str = "snapblk import layout 1";

/// One or more image layers that become one layer of ours.
pub struct Step {
    /// It covers the image layers of this step, and all below them.
    pub key: ImportKey,
    pub image_layers: Range<usize>,
}

/// The steps of an image whose layers have these digests. An image without layers has one step too.
pub fn divide(digests: &[&str]) -> Vec<Step> {
    let count = digests.len().clamp(1, MAX_STEPS);
    let step_at = |first| {
        let end = if first + 1 == count {
            digests.len()
        } else {
            first + 1
        };
        let mut hasher = blake3::Hasher::new_derive_key(LAYOUT);
        for digest in &digests[..end] {
            hasher.update(digest.as_bytes());
        }
        Step {
            key: ImportKey::from_hash(hasher.finalize()),
            image_layers: first..end,
        }
    };
    (0..count).map(step_at).collect()
}

/// The listing of a step that has been done before. Its layer and its donors are then on this host, and locked.
pub fn find_done(work: &mut Work<'_>, step: &Step) -> Result<Option<Listing>> {
    match done_on_host(work, step)? {
        Some(listing) => Ok(Some(listing)),
        None => done_in_store(work, step),
    }
}

/// This host has made or checked such a layer itself, so its ID need not be a derived one.
fn done_on_host(work: &mut Work<'_>, step: &Step) -> Result<Option<Listing>> {
    for id in work.catalog.layers_of_step(step.key)? {
        if let Some(layer) = Layer::open_sealed(work.catalog.root(), id)?
            && !layer.is_known_damaged()
            && let Some(bytes) = layer.read_listing(step.key)
            && let Some(listing) = decode_for(step, id, &bytes)
            && obtain_all(work, &listing.donors)?
        {
            layers::keep_locked(work, layer);
            return Ok(Some(listing));
        }
    }
    Ok(None)
}

/// An import does not need the store, so one that fails counts as having nothing.
fn done_in_store(work: &mut Work<'_>, step: &Step) -> Result<Option<Listing>> {
    work.progress.stage("asking the store", 0);
    let Ok(store) = work.store() else {
        return Ok(None);
    };
    for id in listings::layers_of(&*store, step.key).unwrap_or_default() {
        if let Ok(Some(bytes)) = listings::get(&*store, step.key, id)
            && let Some(listing) = decode_for(step, id, &bytes)
            && obtain_all(work, &listing.donors)?
            && layers::obtain(work, id)?
        {
            return Ok(Some(listing));
        }
    }
    Ok(None)
}

/// Returns the listing if it is sound, and says how this step has made this layer.
fn decode_for(step: &Step, layer: LayerId, bytes: &[u8]) -> Option<Listing> {
    let listing = Listing::decode(bytes).ok()?;
    let tar_count = listing.tars.len();
    let fits =
        listing.key == step.key && listing.layer == layer && tar_count == step.image_layers.len();
    fits.then_some(listing)
}

fn obtain_all(work: &mut Work<'_>, donors: &[LayerId]) -> Result<bool> {
    for &id in donors {
        if !layers::obtain(work, id)? {
            return Ok(false);
        }
    }
    Ok(true)
}
