//! The merged map of a stack: which layer owns each block, in one lookup at any depth.

use std::collections::HashMap;

use crate::model::block::{Block, Extent, index};
use crate::model::extents::{Content, Extents};
use crate::model::id::LayerId;
use crate::{Code, Result};

/// Blocks that one layer owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The blocks of the disk.
    pub extent: Extent,
    /// The layer's position in its stack, from the bottom.
    pub layer: u8,
    /// What the layer holds there.
    pub content: Content,
    /// What to add to a block's number, with wrapping, to find it in the layer. It is zero unless the
    /// run comes from a reference.
    shift: u32,
}

impl Run {
    /// Where one of its blocks lies.
    #[inline]
    pub fn place_of(&self, block: Block) -> Place {
        Place {
            position: self.layer,
            start: Block(block.0.wrapping_add(self.shift)),
        }
    }
}

/// Where some blocks of a disk lie in a layer's data file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The layer's position in its stack.
    pub position: u8,
    /// The first of the blocks, in that layer.
    pub start: Block,
}

impl Place {
    /// The blocks of the layer that stand for `on_disk`.
    #[inline]
    pub fn extent(self, on_disk: Extent) -> Extent {
        Extent::new(self.start, on_disk.blocks())
    }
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
    ///
    /// A layer of references is the floor of its stack. The layers below it are only donors, and show
    /// nowhere but through its references. Fails if any of those leads to no data.
    pub fn new(layers: &[(LayerId, &Extents)]) -> Result<Self> {
        let has_references = |(_, extents): &(LayerId, &Extents)| !extents.references().is_empty();
        let runs = match layers.iter().rposition(has_references) {
            None => merge(layers, 0),
            Some(floor) => {
                let referred = resolve_references(layers, floor)?;
                let above = floor + 1;
                cover(&referred, &merge(&layers[above..], position(above)))
            }
        };
        Ok(Self::of_runs(runs))
    }

    /// The map of the blocks that one layer holds itself.
    pub fn of_layer(extents: &Extents) -> Self {
        Self::of_runs(runs_of(extents, 0))
    }

    /// This map with more layers on top, none of which has references. The first has the position `bottom`.
    #[must_use]
    pub fn covered_by(&self, layers: &[(LayerId, &Extents)], bottom: usize) -> Self {
        Self::of_runs(cover(&self.runs, &merge(layers, position(bottom))))
    }

    fn of_runs(runs: Vec<Run>) -> Self {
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

    /// Where the data of the first block of `within` lies, or `None` if it reads as zeroes.
    /// Also returns the end of the blocks for which the same holds.
    #[inline]
    pub fn source(&self, within: Extent) -> (Option<Place>, Block) {
        let Some(run) = self.first_run_ending_after(within.start) else {
            return (None, within.end);
        };
        if run.extent.start > within.start {
            return (None, run.extent.start.min(within.end));
        }
        let end = run.extent.end.min(within.end);
        match run.content {
            Content::Data => (Some(run.place_of(within.start)), end),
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

/// The runs that the references of the layer at `floor` stand for.
fn resolve_references(layers: &[(LayerId, &Extents)], floor: usize) -> Result<Vec<Run>> {
    let positions: HashMap<LayerId, usize> = layers
        .iter()
        .enumerate()
        .map(|(at, &(id, _))| (id, at))
        .collect();
    let (id, extents) = layers[floor];

    let mut runs = Vec::with_capacity(extents.references().len());
    for reference in extents.references() {
        let donor = reference.donor;
        let Some(&at) = positions.get(&donor) else {
            return Err(Code::Corrupt.error(format!(
                "layer {id} refers to layer {donor}, which is not in its stack"
            )));
        };
        let (_, donor_extents) = layers[at];
        if !donor_extents.has_data(reference.in_donor()) {
            return Err(Code::Corrupt.error(format!(
                "layer {id} refers to blocks of layer {donor} that hold no data"
            )));
        }
        runs.push(Run {
            extent: reference.extent,
            layer: position(at),
            content: Content::Data,
            shift: reference
                .donor_start
                .0
                .wrapping_sub(reference.extent.start.0),
        });
    }
    Ok(runs)
}

fn position(index: usize) -> u8 {
    u8::try_from(index).expect("a stack has at most 128 layers")
}

/// Merges `layers`, of which the first has the position `bottom` in its stack.
///
/// It merges the two halves first, so each extent takes part in a logarithmic number of merges.
fn merge(layers: &[(LayerId, &Extents)], bottom: u8) -> Vec<Run> {
    match layers {
        [] => Vec::new(),
        [(_, only)] => runs_of(only, bottom),
        _ => {
            let (lower, upper) = layers.split_at(layers.len() / 2);
            cover(
                &merge(lower, bottom),
                &merge(upper, bottom + position(lower.len())),
            )
        }
    }
}

fn runs_of(extents: &Extents, layer: u8) -> Vec<Run> {
    let to_run = |&(extent, content)| Run {
        extent,
        layer,
        content,
        shift: 0,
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
    use crate::model::extents::BlockReference;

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

    fn id(position: usize) -> LayerId {
        format!("{position:032x}").parse().unwrap()
    }

    fn map_of(layers: &[Extents]) -> Result<StackMap> {
        let named: Vec<_> = layers
            .iter()
            .enumerate()
            .map(|(at, layer)| (id(at), layer))
            .collect();
        StackMap::new(&named)
    }

    fn data(start: u32, blocks: u32) -> Extents {
        let mut extents = Extents::default();
        extents.push(Extent::new(Block(start), blocks), Content::Data);
        extents
    }

    fn reference(start: u32, blocks: u32, donor: usize, donor_start: u32) -> Extents {
        Extents::of_references([BlockReference {
            extent: Extent::new(Block(start), blocks),
            donor: id(donor),
            donor_start: Block(donor_start),
        }])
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
            let map = map_of(&layers).unwrap();
            for start in (0..BLOCKS).map(Block) {
                let (source, end) = map.source(Extent { start, end: Block(BLOCKS) });
                prop_assert!(start < end && end <= Block(BLOCKS));
                for block in (start.0..end.0).map(Block) {
                    prop_assert_eq!(source.map(|place| place.position), topmost(&layers, block));
                }
            }
        }
    }

    #[test]
    fn the_largest_disk_needs_no_more_memory_than_a_small_one() {
        let mut extents = Extents::default();
        let last = Extent::new(Block(crate::model::limits::MAX_BLOCKS - 1), 1);
        extents.push(last, Content::Data);
        let map = map_of(&[extents]).unwrap();
        assert!(map.first_runs.len() < 8);
        let place = Place {
            position: 0,
            start: last.start,
        };
        assert_eq!(map.source(last), (Some(place), last.end));
    }

    #[test]
    fn a_donor_shows_only_through_references_and_those_can_be_covered() {
        let map = map_of(&[data(0, 50), reference(60, 10, 0, 20), data(63, 2)]).unwrap();
        let source = |block| {
            let (place, _) = map.source(Extent::new(Block(block), 1));
            place.map(|place| (place.position, place.start.0))
        };
        assert_eq!(source(20), None);
        assert_eq!(source(62), Some((0, 22)));
        assert_eq!(source(63), Some((2, 63)));
        assert_eq!(source(69), Some((0, 29)));
        assert_eq!(source(70), None);
    }

    #[test]
    fn a_reference_that_leads_to_no_data_is_corrupt() {
        let missing_layer = [data(0, 8), reference(0, 4, 7, 0)];
        let out_of_range = [data(0, 8), reference(0, 4, 0, 5)];
        let to_itself = [data(0, 8), reference(0, 4, 1, 0)];
        let to_each_other = [reference(0, 4, 1, 0), reference(0, 4, 0, 0)];
        for stack in [missing_layer, out_of_range, to_itself, to_each_other] {
            assert_eq!(map_of(&stack).unwrap_err().code, Code::Corrupt);
        }
    }
}
