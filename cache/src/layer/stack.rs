//! A whole stack of complete layers, open for copying its blocks elsewhere.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use crate::Result;
use crate::host::medium;
use crate::host::root::Root;
use crate::layer::Layer;
use crate::layer::stack_map::{Run, StackMap};
use crate::model::block::{Block, Extent, index};
use crate::model::extents::{Content, Extents};
use crate::model::id::LayerId;
use crate::model::limits::MAX_EXTENTS;

/// The most that one copy moves: the step of progress reports, and the buffer across filesystems.
const COPY_BLOCKS: u32 = 2048;

/// Layers that are locked and open, with their merged map.
#[derive(Debug)]
pub struct Stack {
    layers: Vec<(Layer, File)>,
    map: StackMap,
}

impl Stack {
    /// Opens the layers, bottom first.
    pub fn open(root: &Root, ids: &[LayerId]) -> Result<Self> {
        let (mut layers, mut lists) = (Vec::new(), Vec::new());
        for &id in ids {
            let layer = Layer::open(root, id)?;
            let contents = layer.contents()?;
            layers.push((layer, contents.data));
            lists.push(contents.extents);
        }
        Ok(Self {
            layers,
            map: StackMap::new(&lists),
        })
    }

    /// Lets the layers be swept. They stay readable.
    pub fn unlock(&self) -> io::Result<()> {
        self.layers.iter().try_for_each(|(layer, _)| layer.unlock())
    }

    /// The layer whose data the first blocks of `within` read as, or `None` for zeroes, and where
    /// that stops being so.
    pub fn source(&self, within: Extent) -> (Option<LayerId>, Block) {
        let (position, end) = self.map.source(within);
        (
            position.map(|position| self.layers[usize::from(position)].0.id()),
            end,
        )
    }

    /// What the stack holds, as one layer. Only a stack that has nothing below it can drop its zeroes.
    pub fn extents(&self, keep_zeroes: bool) -> Extents {
        let mut extents = Extents::default();
        let kept = self
            .map
            .runs()
            .iter()
            .filter(|run| keep_zeroes || run.content == Content::Data);
        kept.for_each(|run| extents.push(run.extent, run.content));
        if !keep_zeroes {
            // So a flattened or exported stack always fits a VHS.
            extents.bridge_gaps(MAX_EXTENTS);
        }
        extents
    }

    /// Reads `extent` into `bytes`, which is as long.
    pub fn read(&self, mut extent: Extent, mut bytes: &mut [u8]) -> io::Result<()> {
        while !extent.is_empty() {
            let (layer, end) = self.map.source(extent);
            let part = bytes
                .split_off_mut(..extent.until(end).bytes())
                .ok_or(io::ErrorKind::InvalidInput)?;
            match layer {
                Some(layer) => self
                    .data(layer)
                    .read_exact_at(part, extent.start.offset())?,
                None => part.fill(0),
            }
            extent.start = end;
        }
        Ok(())
    }

    fn data(&self, position: u8) -> &File {
        &self.layers[usize::from(position)].1
    }

    fn data_runs(&self) -> impl Iterator<Item = &Run> {
        self.map
            .runs()
            .iter()
            .filter(|run| run.content == Content::Data)
    }

    /// The total length of the runs that hold data.
    pub fn data_bytes(&self) -> u64 {
        self.data_runs().map(|run| run.extent.bytes() as u64).sum()
    }

    /// Copies every data block to its own offset in `target`, and reports each step's bytes.
    ///
    /// The extent lists say what to copy. Asking the filesystem for holes would not do: the kernel's
    /// copy fills them, and data that is still only in memory can pass for one.
    pub fn copy_to(&self, target: &File, mut copied: impl FnMut(u64) -> Result<()>) -> Result<()> {
        for run in self.data_runs() {
            for piece in run.extent.pieces(COPY_BLOCKS) {
                copy(self.data(run.layer), target, piece)?;
                copied(piece.bytes() as u64)?;
            }
        }
        Ok(())
    }
}

/// Copies in the kernel, which shares the blocks where the filesystem has reflinks.
fn copy(source: &File, target: &File, extent: Extent) -> io::Result<()> {
    let (mut offset, end) = (extent.start.offset(), extent.end.offset());
    while offset < end {
        let (mut from, mut to, left) = (offset, offset, index(end - offset));
        offset +=
            match rustix::fs::copy_file_range(source, Some(&mut from), target, Some(&mut to), left)
            {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(copied) => copied as u64,
                Err(Errno::XDEV | Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => {
                    let mut bytes = vec![0; left];
                    source.read_exact_at(&mut bytes, offset)?;
                    return medium::write(target, &bytes, offset);
                }
                Err(errno) => return Err(errno.into()),
            };
    }
    Ok(())
}
