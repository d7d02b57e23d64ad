//! A stack of fixed layers, open for reading its blocks and for finding the frames that they lie in.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::arrivals::Arrivals;
use super::contents::Contents;
use super::copy::copy_extent;
use super::folder::Layer;
use super::stack_map::{Place, Run, StackMap};
use crate::Result;
use crate::host::root::Root;
use crate::model::block::{self, Block, Extent};
use crate::model::extents::{Content, Extents};
use crate::model::id::LayerId;
use crate::model::limits::MAX_EXTENTS;

/// The most blocks that one step of a copy moves. It sets how often progress is reported, and how
/// large a buffer a copy between filesystems needs.
const COPY_BLOCKS: u32 = 2048;

/// A layer is fetched whole if its stack hides fewer than one in this many of its frames. It can then be
/// sealed, and needs no hold.
const HIDDEN_DIVISOR: usize = 16;

/// Frame numbers, for each layer that has any.
pub type FrameSets = BTreeMap<LayerId, BTreeSet<usize>>;

/// Layers that are locked and open, with their merged map.
#[derive(Debug)]
pub struct Stack {
    /// Bottom first, so that a position in the map is an index here.
    layers: Vec<OpenLayer>,
    map: StackMap,
}

#[derive(Debug)]
struct OpenLayer {
    layer: Layer,
    contents: Contents,
}

impl Stack {
    /// Opens the layers, which are given bottom first. Every block that shows must be on this host.
    pub fn open(root: &Root, ids: &[LayerId]) -> Result<Self> {
        let mut layers = Vec::new();
        for &id in ids {
            let layer = Layer::open(root, id)?;
            let contents = layer
                .contents_if_begun()?
                .ok_or_else(|| layer.missing_error())?;
            layers.push(OpenLayer { layer, contents });
        }
        let stack = Self::of_open_layers(layers)?;
        match stack
            .missing_frames(&[Extent::WHOLE_DISK])?
            .first_key_value()
        {
            Some((&id, _)) => Err(Layer::open(root, id)?.missing_error()),
            None => Ok(stack),
        }
    }

    /// Like [`Self::open`], but frames may be missing, and a read of those fails. Returns `None` unless each
    /// layer is sealed or is being filled.
    pub fn open_begun(root: &Root, ids: &[LayerId]) -> Result<Option<Self>> {
        let mut layers = Vec::new();
        for &id in ids {
            // Opening the layer would make a folder for it.
            if !root.layer(id).exists() {
                return Ok(None);
            }
            let layer = Layer::open(root, id)?;
            let Some(contents) = layer.contents_if_begun()? else {
                return Ok(None);
            };
            layers.push(OpenLayer { layer, contents });
        }
        Self::of_open_layers(layers).map(Some)
    }

    fn of_open_layers(layers: Vec<OpenLayer>) -> Result<Self> {
        let lists: Vec<_> = layers
            .iter()
            .map(|open| (open.layer.id(), &open.contents.extents))
            .collect();
        let map = StackMap::new(&lists)?;
        Ok(Self { layers, map })
    }

    /// Opens the blocks that one complete layer holds itself. Also returns its list, which may have
    /// references instead.
    pub fn of_layer(root: &Root, id: LayerId) -> Result<(Self, Extents)> {
        let layer = Layer::open(root, id)?;
        let contents = layer.contents()?;
        let extents = contents.extents.clone();
        let stack = Self {
            map: StackMap::of_layer(&extents),
            layers: vec![OpenLayer { layer, contents }],
        };
        Ok((stack, extents))
    }

    /// Lets the layers be swept, or evicted as a whole. They stay readable.
    pub fn unlock(&self) -> io::Result<()> {
        for open in &self.layers {
            open.layer.allow_deletion(&open.contents.data)?;
        }
        Ok(())
    }

    /// The layer and the block in it that have the data of the first block of `within`, or `None` if
    /// that block reads as zeroes. Also returns the block at which that run ends.
    pub fn source(&self, within: Extent) -> (Option<(LayerId, Block)>, Block) {
        let (place, end) = self.map.source(within);
        let source = place.map(|place| (self.at(place).layer.id(), place.start));
        (source, end)
    }

    /// What the stack holds, as if it were one layer. Only a stack that has nothing below it can
    /// drop its zeroes.
    pub fn extents(&self, keep_zeroes: bool) -> Extents {
        let mut extents = Extents::default();
        for run in self.map.runs() {
            if keep_zeroes || run.content == Content::Data {
                extents.push(run.extent, run.content);
            }
        }
        if !keep_zeroes {
            // With this, a flattened or exported stack always fits in a VHS.
            extents.bridge_gaps(MAX_EXTENTS);
        }
        extents
    }

    /// Reads `extent` into `buffer`, which has the same length.
    pub fn read(&self, mut extent: Extent, mut buffer: &mut [u8]) -> io::Result<()> {
        while !extent.is_empty() {
            let (place, end) = self.map.source(extent);
            let run = extent.until(end);
            let Some((part, rest)) = buffer.split_at_mut_checked(run.bytes()) else {
                return Err(io::ErrorKind::InvalidInput.into());
            };

            match place {
                Some(place) => self
                    .arrived_data(place, run)?
                    .read_exact_at(part, place.start.offset())?,
                None => part.fill(0),
            }
            extent.start = end;
            buffer = rest;
        }
        Ok(())
    }

    /// The total length of the runs that hold data.
    pub fn data_bytes(&self) -> u64 {
        self.data_runs().map(|run| run.extent.bytes() as u64).sum()
    }

    /// The length of the layers' data that does not show.
    pub fn hidden_bytes(&self) -> u64 {
        let held = self
            .layers
            .iter()
            .map(|open| open.contents.extents.bytes(Content::Data));
        held.sum::<u64>().saturating_sub(self.data_bytes())
    }

    /// The length of the data that shows from the layers which `is_counted` selects.
    pub fn data_bytes_from(&self, is_counted: impl Fn(LayerId) -> bool) -> u64 {
        let is_counted: Vec<bool> = self
            .layers
            .iter()
            .map(|open| is_counted(open.layer.id()))
            .collect();
        self.data_runs()
            .filter(|run| is_counted[usize::from(run.layer)])
            .map(|run| run.extent.bytes() as u64)
            .sum()
    }

    /// The frames that hold these blocks, in the order of the blocks. Sealed layers have none.
    pub fn frames_of(&self, mut extent: Extent) -> Vec<(LayerId, Range<usize>)> {
        let mut frames = Vec::new();
        while !extent.is_empty() {
            let (place, end) = self.map.source(extent);
            if let Some(place) = place
                && let open = self.at(place)
                && let Some(arrivals) = &open.contents.arrivals
            {
                frames.push((
                    open.layer.id(),
                    arrivals.frames.holding(place.extent(extent.until(end))),
                ));
            }
            extent.start = end;
        }
        frames
    }

    /// The frames that must arrive before these blocks can be read.
    pub fn missing_frames(&self, extents: &[Extent]) -> Result<FrameSets> {
        let mut frames = self.frames_holding(extents);
        self.drop_arrived(&mut frames)?;
        Ok(frames)
    }

    /// The frames that a download of the whole stack has still to fetch.
    pub fn frames_to_fetch(&self) -> Result<FrameSets> {
        let mut frames = self.frames_holding(&[Extent::WHOLE_DISK]);
        for (id, arrivals) in self.unsealed() {
            let count = arrivals.frames.count();
            if let Some(shown) = frames.get_mut(&id)
                && (count - shown.len()) * HIDDEN_DIVISOR < count
            {
                shown.extend(0..count);
            }
        }
        self.drop_arrived(&mut frames)?;
        Ok(frames)
    }

    /// For each layer that is being filled, the length of the frames that show and have not arrived.
    pub fn missing_bytes(&self) -> Result<Vec<(LayerId, u64)>> {
        let missing = self.missing_frames(&[Extent::WHOLE_DISK])?;
        let of_layer = |(id, arrivals): (LayerId, &Arrivals)| {
            let frames = missing.get(&id).map_or(0, BTreeSet::len);
            (id, (frames * arrivals.frames.frame_bytes()) as u64)
        };
        Ok(self.unsealed().map(of_layer).collect())
    }

    fn frames_holding(&self, extents: &[Extent]) -> FrameSets {
        let mut sets = FrameSets::new();
        if self.unsealed().next().is_none() {
            return sets;
        }
        // Any number of references can lead to the same frames, which are added only once.
        let mut ranges = Vec::from_iter(extents.iter().flat_map(|&extent| self.frames_of(extent)));
        ranges.sort_unstable_by_key(|(_, frames)| frames.start);
        for (id, frames) in ranges {
            let set = sets.entry(id).or_default();
            let first_new = set.last().map_or(0, |last| last + 1).max(frames.start);
            set.extend(first_new..frames.end);
        }
        sets
    }

    fn drop_arrived(&self, sets: &mut FrameSets) -> io::Result<()> {
        for (id, arrivals) in self.unsealed() {
            if let Some(frames) = sets.get_mut(&id) {
                let missing = arrivals.missing(0..arrivals.frames.count())?;
                *frames = missing.filter(|frame| frames.contains(frame)).collect();
            }
        }
        sets.retain(|_, frames| !frames.is_empty());
        Ok(())
    }

    fn unsealed(&self) -> impl Iterator<Item = (LayerId, &Arrivals)> {
        self.layers
            .iter()
            .filter_map(|open| Some((open.layer.id(), open.contents.arrivals.as_ref()?)))
    }

    /// The data file that has the blocks `on_disk` at `place`. Fails if they have not arrived, since they
    /// would read as zeroes.
    fn arrived_data(&self, place: Place, on_disk: Extent) -> io::Result<&File> {
        let OpenLayer { layer, contents } = self.at(place);
        if let Some(arrivals) = &contents.arrivals
            && arrivals
                .missing(arrivals.frames.holding(place.extent(on_disk)))?
                .next()
                .is_some()
        {
            return Err(io::Error::other(layer.missing_error().message));
        }
        Ok(&contents.data)
    }

    /// Copies every data block but those `left_out` to its own offset in `target`. `on_copied` is told the
    /// bytes of each step.
    ///
    /// The extent lists say what to copy, and the filesystem is not asked for holes. The kernel's
    /// copy fills holes, and data that is still only in memory can be reported as one.
    pub fn copy_to(
        &self,
        target: &File,
        left_out: &[Extent],
        mut on_copied: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        for run in self.data_runs() {
            let kept = block::subtract([run.extent], left_out);
            for piece in kept.iter().flat_map(|extent| extent.pieces(COPY_BLOCKS)) {
                let place = run.place_of(piece.start);
                copy_extent(self.arrived_data(place, piece)?, place.start, target, piece)?;
                on_copied(piece.bytes() as u64)?;
            }
        }
        Ok(())
    }

    fn at(&self, place: Place) -> &OpenLayer {
        &self.layers[usize::from(place.position)]
    }

    fn data_runs(&self) -> impl Iterator<Item = &Run> {
        let runs = self.map.runs().iter();
        runs.filter(|run| run.content == Content::Data)
    }
}
