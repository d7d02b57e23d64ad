//! Trim: makes a layer that takes the place of a disk's newest ones, without the blocks that ext4 has freed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::catalog::Record;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::layer::{self, Layer, State, merge};
use snapblk_cache::model::block::{self, BLOCK_BYTES, Extent};
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::{Safety, Stored};

use super::device::FetchingDevice;
use super::fetch;
use super::work::Work;
use crate::image::ext4::free;

/// What a trim has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trimmed {
    /// The length of the blocks that held data, and now read as zeroes.
    pub trimmed_bytes: u64,
    /// Why some or all of the disk was left as it was.
    pub skipped: Option<String>,
}

/// The result of the job. The command is yet to put the layer in the disk's stack.
#[derive(Debug, Serialize, Deserialize)]
pub struct TrimLayer {
    /// What the layer will have done.
    pub trimmed: Trimmed,
    /// The new layer, if anything was free.
    pub layer: Option<LayerId>,
    /// How many of the topmost fixed layers it replaces, which may be none.
    pub replaced_layers: usize,
}

/// Trims a disk's fixed layers, which are sealed or in a store. The new layer's lock goes to the command.
pub fn trim(work: &mut Work<'_>, disk: &Record) -> Result<TrimLayer> {
    let layers = disk.fixed_layers();
    let stack = fetch::open_stack(work, layers, Some(&[]))?;
    let free = free::find(
        &mut FetchingDevice {
            work: &RefCell::new(work),
            layers,
            stack: &stack,
        },
        disk.size_bytes,
    )?;

    let (freed, freed_by_layer) = data_among(&stack, &free.extents);
    let mut result = TrimLayer {
        trimmed: Trimmed {
            trimmed_bytes: block::count(&freed) * BLOCK_BYTES as u64,
            skipped: (!free.skipped.is_empty()).then(|| free.skipped.join("; ")),
        },
        layer: None,
        replaced_layers: 0,
    };
    if freed.is_empty() {
        return Ok(result);
    }

    result.replaced_layers =
        count_to_replace(&rewritable_layers(work, disk, &stack, &freed_by_layer)?);
    let replaced = Stack::open(
        work.catalog.root(),
        &layers[layers.len() - result.replaced_layers..],
    )?;
    let layer = Layer::create(work.catalog.root())?;
    work.layers_to_sweep.push(layer.id());
    work.progress.stage("trimming", 0);
    merge::merge_zeroing(&replaced, &freed, &layer, |bytes| {
        work.progress.advance(bytes)
    })?;

    work.pass_to_command(layer.as_fd())?;
    result.layer = Some(layer.id());
    Ok(result)
}

/// Those of some blocks that hold data, and how many bytes of them each layer has.
fn data_among(stack: &Stack, extents: &[Extent]) -> (Vec<Extent>, HashMap<LayerId, u64>) {
    let mut data = Vec::new();
    let mut by_layer = HashMap::new();
    for mut rest in extents.iter().copied() {
        while !rest.is_empty() {
            let (source, end) = stack.source(rest);
            if let Some((id, _)) = source {
                block::append(&mut data, rest.until(end));
                *by_layer.entry(id).or_default() += rest.until(end).bytes() as u64;
            }
            rest.start = end;
        }
    }
    (data, by_layer)
}

/// What rewriting one layer would do with its data.
#[derive(Clone, Copy)]
struct Rewrite {
    copied_bytes: u64,
    dropped_bytes: u64,
}

/// The topmost layers that the disk has not inherited, and that no store has yet. The newest comes first.
fn rewritable_layers(
    work: &Work<'_>,
    disk: &Record,
    stack: &Stack,
    freed: &HashMap<LayerId, u64>,
) -> Result<Vec<Rewrite>> {
    let root = work.catalog.root();
    let mut rewrites = Vec::new();
    for &id in disk.own_layers().iter().rev() {
        if layer::state(root, id) != State::Sealed
            || Safety::of(&work.catalog, id)?.stored != Stored::Nowhere
        {
            break;
        }
        let held_bytes = Layer::open(root, id)?.extents()?.bytes(Content::Data);
        let copied_bytes =
            stack.data_bytes_from(|other| other == id) - freed.get(&id).unwrap_or(&0);
        rewrites.push(Rewrite {
            copied_bytes,
            dropped_bytes: held_bytes.saturating_sub(copied_bytes),
        });
    }
    Ok(rewrites)
}

/// The newest layer is rewritten if anything of it is dropped, since that costs no more than writing it did. Older ones
/// may belong to earlier snapshots, and so join it only as far as that drops more than it copies.
fn count_to_replace(newest_first: &[Rewrite]) -> usize {
    let first_drops = newest_first
        .first()
        .is_some_and(|newest| newest.dropped_bytes > 0);
    let mut best_count = usize::from(first_drops);
    let mut best_gain = 0;
    let mut gain = 0;
    for (index, rewrite) in newest_first.iter().enumerate().skip(best_count) {
        gain += i128::from(rewrite.dropped_bytes) - i128::from(rewrite.copied_bytes);
        if gain > best_gain {
            best_gain = gain;
            best_count = index + 1;
        }
    }
    best_count
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(newest_first: &[(u64, u64)]) -> usize {
        let rewrite = |&(copied_bytes, dropped_bytes)| Rewrite {
            copied_bytes,
            dropped_bytes,
        };
        count_to_replace(&Vec::from_iter(newest_first.iter().map(rewrite)))
    }

    #[test]
    fn older_layers_are_rewritten_only_if_that_drops_more_than_it_copies() {
        assert_eq!(count(&[]), 0);
        assert_eq!(count(&[(900, 0), (5, 300)]), 0);
        assert_eq!(count(&[(900, 1), (300, 5)]), 1);
        assert_eq!(count(&[(900, 1), (5, 300), (300, 5)]), 2);
        assert_eq!(count(&[(5, 0), (20, 0), (5, 300)]), 3);
    }
}
