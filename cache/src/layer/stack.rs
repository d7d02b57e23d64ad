//! A whole stack of complete layers, open for copying its blocks elsewhere.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use super::folder::Layer;
use super::stack_map::{Run, StackMap};
use crate::Result;
use crate::host::medium;
use crate::host::root::Root;
use crate::model::block::{Block, Extent, index};
use crate::model::extents::{Content, Extents};
use crate::model::id::LayerId;
use crate::model::limits::MAX_EXTENTS;

/// The most blocks that one step of a copy moves. It sets how often progress is reported, and how
/// large a buffer a copy between filesystems needs.
const COPY_BLOCKS: u32 = 2048;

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
    data: File,
}

impl Stack {
    /// Opens the layers, which are given bottom first.
    pub fn open(root: &Root, ids: &[LayerId]) -> Result<Self> {
        let mut layers = Vec::new();
        let mut extent_lists = Vec::new();
        for &id in ids {
            let layer = Layer::open(root, id)?;
            let contents = layer.contents()?;
            layers.push(OpenLayer {
                layer,
                data: contents.data,
            });
            extent_lists.push(contents.extents);
        }
        let map = StackMap::new(&extent_lists);
        Ok(Self { layers, map })
    }

    /// Lets the layers be swept or evicted. They stay readable.
    pub fn unlock(&self) -> io::Result<()> {
        for open in &self.layers {
            open.layer.unlock()?;
        }
        Ok(())
    }

    /// The layer that has the data of the first block of `within`, or `None` if that block reads as
    /// zeroes. Also returns the block at which that answer stops being true.
    pub fn source(&self, within: Extent) -> (Option<LayerId>, Block) {
        let (position, end) = self.map.source(within);
        let id = position.map(|position| self.at(position).layer.id());
        (id, end)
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
            let (position, end) = self.map.source(extent);
            let run = extent.until(end);
            let Some((part, rest)) = buffer.split_at_mut_checked(run.bytes()) else {
                return Err(io::ErrorKind::InvalidInput.into());
            };

            match position {
                Some(position) => self
                    .at(position)
                    .data
                    .read_exact_at(part, run.start.offset())?,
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

    /// Copies every data block to its own offset in `target`. `on_copied` is told the bytes of each
    /// step.
    ///
    /// The extent lists say what to copy, and the filesystem is not asked for holes. The kernel's
    /// copy fills holes, and data that is still only in memory can be reported as one.
    pub fn copy_to(
        &self,
        target: &File,
        mut on_copied: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        for run in self.data_runs() {
            let source = &self.at(run.layer).data;
            for piece in run.extent.pieces(COPY_BLOCKS) {
                copy_extent(source, target, piece)?;
                on_copied(piece.bytes() as u64)?;
            }
        }
        Ok(())
    }

    fn at(&self, position: u8) -> &OpenLayer {
        &self.layers[usize::from(position)]
    }

    fn data_runs(&self) -> impl Iterator<Item = &Run> {
        let runs = self.map.runs().iter();
        runs.filter(|run| run.content == Content::Data)
    }
}

/// Copies in the kernel if it can. On a filesystem with reflinks, the files then share the blocks.
fn copy_extent(source: &File, target: &File, extent: Extent) -> io::Result<()> {
    let mut offset = extent.start.offset();
    let end = extent.end.offset();
    while offset < end {
        let bytes_left = index(end - offset);
        match copy_in_kernel(source, target, offset, bytes_left) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(copied) => offset += copied as u64,
            // The kernel cannot copy between these two files.
            Err(Errno::XDEV | Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => {
                return copy_through_buffer(source, target, offset, bytes_left);
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// Returns how many bytes were copied, which may be fewer than `bytes`.
fn copy_in_kernel(
    source: &File,
    target: &File,
    offset: u64,
    bytes: usize,
) -> rustix::io::Result<usize> {
    let mut from = offset;
    let mut to = offset;
    rustix::fs::copy_file_range(source, Some(&mut from), target, Some(&mut to), bytes)
}

fn copy_through_buffer(source: &File, target: &File, offset: u64, bytes: usize) -> io::Result<()> {
    let mut buffer = vec![0; bytes];
    source.read_exact_at(&mut buffer, offset)?;
    medium::write(target, &buffer, offset)
}
