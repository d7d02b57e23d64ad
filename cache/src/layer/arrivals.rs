//! Which frames of a layer have arrived from the store.
//!
//! ```text
//!     0  preamble
//!    64  stamp: the boot and the mount in which the rest can be trusted
//!   128  the blocks in each frame
//!  4096  a byte for each frame, which is 1 once its blocks are in the data file
//! ```
//!
//! A byte is written whole, so any number of processes can fill and read a layer with no lock. The file is
//! never synced: it outlives our processes in the page cache, and after a power cut it is not trusted.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::host::medium;
use crate::layer::stamp::{STAMP_BYTES, Stamp};
use crate::model::extents::Extents;
use crate::model::format::{self, PREAMBLE_BYTES, u32_at};
use crate::model::frames::{Frames, MAX_FRAMES};
use crate::{Code, Result};

const FRAME_BLOCKS_AT: usize = 128;
const HEAD_BYTES: usize = FRAME_BLOCKS_AT + 4;
const FRAMES_AT: u64 = 4096;
const ARRIVED: u8 = 1;

/// The map of a layer that is being filled.
#[derive(Debug)]
pub struct Arrivals {
    file: File,
    /// The layer's frames.
    pub frames: Frames,
}

impl Arrivals {
    /// Whether the file was stamped in this boot and this mount.
    pub(super) fn is_trusted(file: &File) -> Result<bool> {
        let Some(head) = head(file)? else {
            return Ok(false);
        };
        let stamp = Stamp(std::array::from_fn(|at| head[PREAMBLE_BYTES + at]));
        if !Stamp::now(file)?.continues(&stamp) {
            return Ok(false);
        }
        format::ARRIVALS.after_preamble(&head).map(|_| true)
    }

    /// Makes the file say that nothing has arrived. The stamp goes last.
    pub(super) fn format(file: &File, frames: &Frames) -> io::Result<()> {
        file.set_len(0)?;
        file.set_len(FRAMES_AT + frames.count() as u64)?;
        let mut head = [0; HEAD_BYTES];
        head[..PREAMBLE_BYTES].copy_from_slice(&format::ARRIVALS.preamble());
        head[PREAMBLE_BYTES..][..STAMP_BYTES].copy_from_slice(&Stamp::now(file)?.0);
        head[FRAME_BLOCKS_AT..].copy_from_slice(&frames.frame_blocks().to_le_bytes());
        medium::write(file, &head, 0)
    }

    /// Opens a trusted file, for a layer with these extents.
    pub(super) fn open(file: File, extents: &Extents) -> Result<Self> {
        let frames =
            head(&file)?.map(|head| Frames::new(extents, Some(u32_at(&head, FRAME_BLOCKS_AT))));
        let frames = frames.filter(|frames| frames.count() <= MAX_FRAMES as usize);
        Ok(Self {
            file,
            frames: frames.ok_or_else(|| Code::Corrupt.error("its map of frames is damaged"))?,
        })
    }

    /// Those of the frames that have not arrived.
    pub fn missing(&self, frames: Range<usize>) -> io::Result<impl Iterator<Item = usize> + use<>> {
        let mut bytes = vec![0; frames.len()];
        // What a short read leaves is zero, and so counts as missing.
        self.file
            .read_at(&mut bytes, FRAMES_AT + frames.start as u64)?;
        Ok(frames
            .zip(bytes)
            .filter(|frame| frame.1 != ARRIVED)
            .map(|frame| frame.0))
    }

    /// The length of the frames that have not arrived, with the last counted as full.
    pub fn missing_bytes(&self) -> io::Result<u64> {
        Ok((self.missing(0..self.frames.count())?.count() * self.frames.frame_bytes()) as u64)
    }

    pub(super) fn set(&self, frame: usize) -> io::Result<()> {
        medium::write(&self.file, &[ARRIVED], FRAMES_AT + frame as u64)
    }

    /// Takes back every arrival, without needing any space.
    pub(super) fn clear(&self) -> io::Result<()> {
        self.file.set_len(FRAMES_AT)
    }
}

fn head(file: &File) -> io::Result<Option<[u8; HEAD_BYTES]>> {
    let mut head = [0; HEAD_BYTES];
    Ok((file.read_at(&mut head, 0)? == HEAD_BYTES).then_some(head))
}
