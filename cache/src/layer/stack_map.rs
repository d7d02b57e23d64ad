//! The merged map of a stack: which layer owns each block, in one lookup at any depth.

use crate::model::block::{Block, Extent, index};
use crate::model::extents::{Content, Extents};

/// Blocks that one layer owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The blocks.
    pub extent: Extent,
    /// The layer's position in its stack, from the bottom.
    pub layer: u8,
    /// What the layer holds there.
    pub content: Content,
}

/// The topmost owner of every block that any layer of a stack holds.
#[derive(Debug, Default)]
pub struct StackMap {
    runs: Vec<Run>,
    /// The disk is cut into buckets of equal length. For each, this has the index of the first run
    /// that ends after the bucket starts. There are about as many buckets as runs, so a lookup
    /// searches only a few runs.
    first_runs: Vec<u32>,
    /// A bucket has `1 << bucket_shift` blocks.
    bucket_shift: u32,
}

impl StackMap {
    /// Merges the extent lists of a stack, bottom first.
    pub fn new(layers: &[Extents]) -> Self {
        let runs = merge(layers, 0);
        let end = runs.last().map_or(0, |last| u64::from(last.extent.end.0));
        let blocks_per_run = end / (runs.len() as u64 + 1) + 1;
        let bucket_shift = blocks_per_run.next_power_of_two().ilog2();

        // A lookup also reads the entry after its own, so one bucket lies wholly past the end.
        let buckets = (end >> bucket_shift) + 2;
        let mut first_runs = Vec::with_capacity(index(buckets));
        let mut first_run = 0;
        for bucket in 0..buckets {
            let bucket_start = bucket << bucket_shift;
            while let Some(run) = runs.get(first_run as usize)
                && u64::from(run.extent.end.0) <= bucket_start
            {
                first_run += 1;
            }
            first_runs.push(first_run);
        }

        Self {
            runs,
            first_runs,
            bucket_shift,
        }
    }

    /// Every run, in disk order.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The layer that has the data of the first block of `within`, or `None` if it reads as zeroes.
    /// Also returns the end of the blocks for which the same holds.
    #[inline]
    pub fn source(&self, within: Extent) -> (Option<u8>, Block) {
        let Some(run) = self.first_run_ending_after(within.start) else {
            return (None, within.end);
        };
        if run.extent.start > within.start {
            return (None, run.extent.start.min(within.end));
        }
        let end = run.extent.end.min(within.end);
        match run.content {
            Content::Data => (Some(run.layer), end),
            Content::Zero => (None, end),
        }
    }

    #[inline]
    fn first_run_ending_after(&self, block: Block) -> Option<&Run> {
        let bucket = index(u64::from(block.0) >> self.bucket_shift);
        let bounds = self.first_runs.get(bucket..bucket + 2)?;
        let low = bounds[0] as usize;
        let high = bounds[1] as usize;
        let ended = self.runs[low..high].partition_point(|run| run.extent.end <= block);
        self.runs.get(low + ended)
    }
}

/// Merges `layers`, of which the first has the position `bottom` in its stack.
///
/// It merges the two halves first, so each extent takes part in a logarithmic number of merges.
fn merge(layers: &[Extents], bottom: u8) -> Vec<Run> {
    match layers {
        [] => Vec::new(),
        [only] => runs_of(only, bottom),
        _ => {
            let half = u8::try_from(layers.len() / 2).expect("a stack has at most 128 layers");
            let (lower, upper) = layers.split_at(half.into());
            cover(&merge(lower, bottom), &merge(upper, bottom + half))
        }
    }
}

fn runs_of(extents: &Extents, layer: u8) -> Vec<Run> {
    let to_run = |&(extent, content)| Run {
        extent,
        layer,
        content,
    };
    extents.all().iter().map(to_run).collect()
}

/// The runs of `upper`, and whatever shows of `lower` through the gaps between them.
fn cover(mut lower: &[Run], upper: &[Run]) -> Vec<Run> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut gap_start = Block(0);
    for above in upper {
        let gap = Extent {
            start: gap_start,
            end: above.extent.start,
        };
        lower = fill_gap(gap, lower, &mut merged);
        merged.push(*above);
        gap_start = above.extent.end;
    }

    let last_gap = Extent {
        start: gap_start,
        end: Block(u32::MAX),
    };
    fill_gap(last_gap, lower, &mut merged);
    merged
}

/// Adds the parts of `lower` that lie in `gap` to `merged`. Returns the runs that reach past it.
#[inline]
fn fill_gap<'a>(gap: Extent, mut lower: &'a [Run], merged: &mut Vec<Run>) -> &'a [Run] {
    while let [below, rest @ ..] = lower {
        let extent = below.extent.starting_at(gap.start).until(gap.end);
        if !extent.is_empty() {
            merged.push(Run { extent, ..*below });
        }
        if below.extent.end > gap.end {
            break;
        }
        lower = rest;
    }
    lower
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BLOCKS: u32 = 96;

    fn layer() -> impl Strategy<Value = Extents> {
        let content = prop_oneof![
            Just(None),
            Just(None),
            Just(Some(Content::Data)),
            Just(Some(Content::Zero))
        ];
        vec((1..9u32, content), 0..12).prop_map(|pieces| {
            let (mut extents, mut at) = (Extents::default(), Block(0));
            for (blocks, content) in pieces {
                content.inspect(|&content| extents.push(Extent::new(at, blocks), content));
                at = at + blocks;
            }
            extents
        })
    }

    fn topmost(layers: &[Extents], block: Block) -> Option<u8> {
        let holds = |layer: &Extents| {
            layer
                .all()
                .iter()
                .find(|entry| entry.0.contains(block))
                .map(|entry| entry.1)
        };
        let position = layers.iter().rposition(|layer| holds(layer).is_some())?;
        (holds(&layers[position]) == Some(Content::Data)).then(|| position.try_into().unwrap())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_block_reads_from_the_topmost_layer_that_holds_it(layers in vec(layer(), 0..9)) {
            let map = StackMap::new(&layers);
            for start in (0..BLOCKS).map(Block) {
                let (source, end) = map.source(Extent { start, end: Block(BLOCKS) });
                prop_assert!(start < end && end <= Block(BLOCKS));
                for block in (start.0..end.0).map(Block) {
                    prop_assert_eq!(source, topmost(&layers, block));
                }
            }
        }
    }

    #[test]
    fn the_largest_disk_needs_no_more_memory_than_a_small_one() {
        let mut extents = Extents::default();
        let last = Extent::new(Block(crate::model::limits::MAX_BLOCKS - 1), 1);
        extents.push(last, Content::Data);
        let map = StackMap::new(&[extents]);
        assert!(map.first_runs.len() < 8);
        assert_eq!(map.source(last), (Some(0), last.end));
    }
}
