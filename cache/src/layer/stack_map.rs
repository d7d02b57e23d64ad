//! The merged map of a stack: which layer owns each block, in one lookup at any depth.

use crate::model::block::{Block, Extent};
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
    /// For each bucket of `1 << shift` blocks, the first run that ends after the bucket starts.
    /// There are about as many buckets as runs, so a lookup searches only a few.
    buckets: Vec<u32>,
    shift: u32,
}

impl StackMap {
    /// Merges the extent lists of a stack, bottom first.
    pub fn new(layers: &[Extents]) -> Self {
        let runs = merge(layers, 0);
        let end = runs.last().map_or(0, |last| u64::from(last.extent.end.0));
        let shift = (end / (runs.len() as u64 + 1) + 1)
            .next_power_of_two()
            .ilog2();
        let mut first = 0;
        let buckets = (0..=(end >> shift) + 1).map(|bucket| {
            while runs
                .get(first as usize)
                .is_some_and(|run| u64::from(run.extent.end.0) <= bucket << shift)
            {
                first += 1;
            }
            first
        });
        Self {
            buckets: buckets.collect(),
            runs,
            shift,
        }
    }

    /// Every run, in disk order.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The layer whose data the first blocks of `within` read as, or `None` for zeroes, and where
    /// that stops being so.
    #[inline]
    pub fn source(&self, within: Extent) -> (Option<u8>, Block) {
        let bucket = crate::model::block::index(u64::from(within.start.0) >> self.shift);
        let Some(&[low, high]) = self.buckets.get(bucket..bucket + 2) else {
            return (None, within.end);
        };
        let candidates = &self.runs[low as usize..high as usize];
        match self
            .runs
            .get(low as usize + candidates.partition_point(|run| run.extent.end <= within.start))
        {
            None => (None, within.end),
            Some(run) if run.extent.start > within.start => {
                (None, run.extent.start.min(within.end))
            }
            Some(run) => (
                (run.content == Content::Data).then_some(run.layer),
                run.extent.end.min(within.end),
            ),
        }
    }
}

/// Halves the stack, so that each extent takes part in a logarithmic number of merges.
fn merge(layers: &[Extents], bottom: u8) -> Vec<Run> {
    match layers {
        [] => Vec::new(),
        [only] => only
            .all()
            .iter()
            .map(|&(extent, content)| Run {
                extent,
                layer: bottom,
                content,
            })
            .collect(),
        _ => {
            let half = u8::try_from(layers.len() / 2).expect("a stack has at most 128 layers");
            let (lower, upper) = layers.split_at(half.into());
            cover(&merge(lower, bottom), &merge(upper, bottom + half))
        }
    }
}

/// `upper`, with what shows of `lower` through its gaps.
fn cover(mut lower: &[Run], upper: &[Run]) -> Vec<Run> {
    let mut runs = Vec::with_capacity(lower.len() + upper.len());
    let mut gap_start = Block(0);
    for above in upper.iter().map(Some).chain([None]) {
        let gap_end = above.map_or(Block(u32::MAX), |run| run.extent.start);
        while let [below, rest @ ..] = lower {
            let extent = below.extent.from(gap_start).until(gap_end);
            if !extent.is_empty() {
                runs.push(Run { extent, ..*below });
            }
            if below.extent.end > gap_end {
                break;
            }
            lower = rest;
        }
        if let Some(above) = above {
            runs.push(*above);
            gap_start = above.extent.end;
        }
    }
    runs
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
        assert!(map.buckets.len() < 8);
        assert_eq!(map.source(last), (Some(0), last.end));
    }
}
