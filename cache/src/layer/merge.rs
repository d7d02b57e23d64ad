//! Keeps stacks short, by choosing neighbouring layers and merging them into one.

use std::ops::Range;

use super::folder::Layer;
use super::stack::Stack;
use crate::model::block::{self, Extent};
use crate::model::extents::{Content, Extents};
use crate::model::limits::MAX_LAYERS;
use crate::model::shared_layers::SharedLayers;
use crate::{Context, Result};

/// A stack that has this many layers of its own gets some of them merged.
pub const WANTED_LAYERS: usize = 32;

/// A stack this deep leaves its forks little room.
pub const CROWDED_LAYERS: usize = 96;

/// A fork with fewer layers of its own than this does not make room for its own forks.
const SETTLED_LAYERS: usize = 8;

/// Every layer counts as at least this large, so that a run of tiny ones is merged in one go.
const MIN_WEIGHT_BYTES: u64 = 64 << 10;

/// What a merge would cost. The fields are compared in this order, and less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    is_unbalanced: bool,
    bytes_per_removed_layer: u64,
}

/// The position of the lowest layer that a disk of this depth may merge, or `None` if no merge is due.
///
/// A merge of inherited layers copies what other sandboxes have too, so it is the last resort.
pub fn lowest_to_merge(depth: usize, shared: SharedLayers) -> Option<usize> {
    let own_layers = depth.saturating_sub(shared.inherited);
    let is_crowded = depth >= CROWDED_LAYERS && own_layers >= SETTLED_LAYERS;
    if own_layers >= WANTED_LAYERS {
        Some(shared.inherited)
    } else if is_crowded || depth >= MAX_LAYERS {
        Some(shared.image)
    } else {
        None
    }
}

/// Whether to merge all of a disk's own layers, which show and hide this much data.
///
/// Each byte that this copies must free another, unless the hidden data is about to bring the disk to its cap.
pub fn is_compaction_due(shown_bytes: u64, hidden_bytes: u64, max_bytes: Option<u64>) -> bool {
    let frees_enough_of_cap = max_bytes.is_some_and(|cap| hidden_bytes > cap / 8);
    hidden_bytes > shown_bytes
        || (frees_enough_of_cap && is_near_cap(shown_bytes + hidden_bytes, max_bytes))
}

/// Whether a disk whose own layers have this much data has used most of its cap.
pub fn is_near_cap(total_bytes: u64, max_bytes: Option<u64>) -> bool {
    max_bytes.is_some_and(|cap| total_bytes >= cap / 4 * 3)
}

/// Chooses at least two neighbours among layers of these sizes.
///
/// A merge is *balanced* if no layer makes up more than half of it. Each byte that it copies then
/// ends up in a layer twice as large, which bounds how often a byte is copied, and so uploaded
/// again. Among the balanced merges, or among all if there is none, this takes the one that copies
/// the least for each layer that it removes. Of equals, it takes the newest layers.
pub fn choose(sizes: &[u64]) -> Option<Range<usize>> {
    let weight = |position: usize| sizes[position].max(MIN_WEIGHT_BYTES);
    let mut best_run = None;
    let mut best_cost = None;

    for first in 0..sizes.len() {
        let mut total = weight(first);
        let mut largest = weight(first);
        for last in first + 1..sizes.len() {
            total += weight(last);
            largest = largest.max(weight(last));
            let removed_layers = (last - first) as u64;
            let cost = Cost {
                is_unbalanced: largest * 2 > total,
                bytes_per_removed_layer: total / removed_layers,
            };
            if best_cost.is_none_or(|best| cost <= best) {
                best_run = Some(first..last + 1);
                best_cost = Some(cost);
            }
        }
    }
    best_run
}

/// Copies the blocks that show in some neighbouring layers into the new layer `target`, and seals it.
/// `on_copied` is told the bytes of each step.
///
/// Zero extents hide what lies below them, so they are kept unless the layers are a whole stack.
pub fn merge(
    layers: &Stack,
    target: &Layer,
    is_whole_stack: bool,
    on_copied: impl FnMut(u64) -> Result<()>,
) -> Result<Extents> {
    let keep_zeroes = !is_whole_stack;
    let extents = layers.extents(keep_zeroes);
    let data = target.create_data(extents.data_end())?;
    layers
        .copy_to(&data, &[], on_copied)
        .context(|| "cannot merge layers")?;
    target.seal_new(&data, &extents)?;
    Ok(extents)
}

/// Like [`merge`] for a part of a stack, but `zeroed` reads as zeroes in the result, whichever layer had it.
pub fn merge_zeroing(
    layers: &Stack,
    zeroed: &[Extent],
    target: &Layer,
    on_copied: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let held = layers.extents(true);
    let kept = block::subtract(held.of(Content::Data), zeroed);
    let zeroes = [&block::subtract(held.of(Content::Zero), zeroed), zeroed].concat();
    let extents = Extents::of_unsorted(&kept, &zeroes);

    let data = target.create_data(extents.data_end())?;
    layers
        .copy_to(&data, zeroed, on_copied)
        .context(|| "cannot copy layers")?;
    target.seal_new(&data, &extents)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every byte is uploaded once as a checkpoint, and once more for each merge that copies it.
    fn upload_factor(mut size: impl FnMut(u64) -> u64) -> f64 {
        let (mut layers, mut changed, mut copied) = (Vec::new(), 0, 0);
        for checkpoint in 0..1000 {
            layers.push(size(checkpoint));
            changed += layers[layers.len() - 1];
            // The base and the overlay take two of the places.
            while layers.len() > WANTED_LAYERS - 2 {
                let run = choose(&layers).unwrap();
                let merged: u64 = layers[run.clone()].iter().sum();
                copied += merged;
                layers.splice(run, [merged]);
            }
        }
        (changed + copied) as f64 / changed as f64
    }

    #[test]
    fn a_thousand_checkpoints_upload_at_most_four_times_what_changed() {
        let scattered = |n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let factors = [
            upload_factor(|_| 1 << 20),
            upload_factor(|_| 4096),
            upload_factor(|n| scattered(n) % (8 << 20) + 4096),
            upload_factor(|n| 4096 << (scattered(n) % 16)),
            upload_factor(|n| (n + 1) << 16),
        ];
        assert!(factors.iter().all(|&factor| factor <= 4.0), "{factors:?}");
    }

    #[test]
    fn something_is_merged_whatever_the_sizes() {
        assert_eq!(choose(&[1 << 40, 1 << 30, 1 << 20]), Some(1..3));
        assert_eq!(choose(&[1 << 20]), None);
    }
}
