//! Records which frames of a layer have arrived from the store.
//!
//! ```text
//!     0  preamble
//!    64  stamp: the boot and the mount in which the rest can be trusted
//!   128  the number of blocks in each frame
//!   136  the nonce: a random number, which changes whenever frames go missing
//!  4096  a byte for each frame, which is 1 once its blocks are in the data file
//!     D  the hash of the layer's extent file and frame size, where D is the same for any number of frames
//!  D+32  a byte for each frame, which is 1 once its blocks are durable
//! ```
//!
//! A byte is written whole, so any number of processes can fill and read a layer without a lock.
//! The first list outlives our processes in the page cache, and after a power cut it is not trusted.
//! It is then restored from the second list, if a checkpoint has written that.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::stamp::{STAMP_BYTES, Stamp};
use crate::host::medium;
use crate::model::extents::Extents;
use crate::model::format::{self, PREAMBLE_BYTES};
use crate::model::frames::{Frames, MAX_FRAMES};
use crate::model::id::random_bits;
use crate::{Code, Result};

/// Where the nonce lies. The first release leaves it at zero.
pub(super) const NONCE_OFFSET: usize = 136;

/// Where the byte of the first frame lies.
const MAP_OFFSET: u64 = 4096;

/// Where the durable list begins, with its hash.
const DURABLE_OFFSET: u64 = MAP_OFFSET + MAX_FRAMES as u64;
const DURABLE_MAP_OFFSET: u64 = DURABLE_OFFSET + blake3::OUT_LEN as u64;

const MISSING: u8 = 0;
const ARRIVED: u8 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    preamble: [u8; PREAMBLE_BYTES],
    stamp: [u8; STAMP_BYTES],
    padding: [u8; 16],
    frame_blocks: U32,
}

const _: () = assert!(std::mem::offset_of!(Header, frame_blocks) == 128);

impl Header {
    /// Returns `None` if the file is too short to have a header.
    fn read(file: &File) -> io::Result<Option<Self>> {
        let mut header = Self::new_zeroed();
        let bytes_read = file.read_at(header.as_mut_bytes(), 0)?;
        if bytes_read < size_of::<Self>() {
            return Ok(None);
        }
        Ok(Some(header))
    }
}

/// The map of the frames that have arrived, in a layer that is being filled.
#[derive(Debug)]
pub struct Arrivals {
    file: File,
    /// The layer's frames.
    pub frames: Frames,
}

impl Arrivals {
    /// Whether the file was stamped in this boot and this mount.
    pub(super) fn is_trusted(file: &File) -> Result<bool> {
        let Some(header) = Header::read(file)? else {
            return Ok(false);
        };
        if !Stamp::now(file)?.continues(&Stamp(header.stamp)) {
            return Ok(false);
        }
        format::ARRIVALS.after_preamble(&header.preamble)?;
        Ok(true)
    }

    /// Makes the file say that nothing has arrived.
    pub(super) fn format(file: &File, frames: &Frames) -> io::Result<()> {
        file.set_len(0)?;
        file.set_len(MAP_OFFSET + frames.count() as u64)?;
        change_nonce(file)?;
        Self::stamp(file, frames)
    }

    /// Makes an empty file say that every frame has arrived.
    pub(super) fn format_complete(file: &File, frames: &Frames) -> io::Result<()> {
        medium::write(file, &vec![ARRIVED; frames.count()], MAP_OFFSET)?;
        change_nonce(file)?;
        Self::stamp(file, frames)
    }

    /// Makes a file that is not trusted say what its last checkpoint did. Returns false, and changes
    /// nothing, unless it has a checkpoint of a layer with these extents.
    pub(super) fn restore(file: File, extents: &Extents) -> Result<bool> {
        if !Self::has_checkpoint(&file)? {
            return Ok(false);
        }
        let Some(header) = Header::read(&file)? else {
            return Ok(false);
        };
        // The header may not have reached the disk, so the hash covers what is used of it.
        let mut hash = [0; blake3::OUT_LEN];
        file.read_exact_at(&mut hash, DURABLE_OFFSET)?;
        if hash_of(extents, header.frame_blocks.get())? != hash {
            return Ok(false);
        }
        let arrivals = Self::open(file, extents)?;
        medium::write(
            &arrivals.file,
            &arrivals.read_map(DURABLE_MAP_OFFSET)?,
            MAP_OFFSET,
        )?;
        Self::stamp(&arrivals.file, &arrivals.frames)?;
        Ok(true)
    }

    /// Whether a checkpoint may have written the file's durable list.
    pub(super) fn has_checkpoint(file: &File) -> io::Result<bool> {
        Ok(file.metadata()?.len() > DURABLE_MAP_OFFSET)
    }

    /// Writes the header. This goes last, since the stamp makes the file trusted.
    fn stamp(file: &File, frames: &Frames) -> io::Result<()> {
        let header = Header {
            preamble: format::ARRIVALS.preamble(),
            stamp: Stamp::now(file)?.0,
            padding: [0; _],
            frame_blocks: U32::new(frames.frame_blocks()),
        };
        medium::write(file, header.as_bytes(), 0)
    }

    /// Opens a trusted file, for a layer with these extents.
    pub(super) fn open(file: File, extents: &Extents) -> Result<Self> {
        let damaged = || Code::Corrupt.error("its map of frames is damaged");
        let header = Header::read(&file)?.ok_or_else(damaged)?;
        let frames = Frames::new(extents, Some(header.frame_blocks.get()));
        if frames.count() > MAX_FRAMES as usize {
            return Err(damaged());
        }
        Ok(Self { file, frames })
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// Whether both read the same file.
    pub fn is_in(&self, file: &File) -> io::Result<bool> {
        Ok(self.file.metadata()?.ino() == file.metadata()?.ino())
    }

    /// Those of `frames` that have not arrived.
    pub fn missing(&self, frames: Range<usize>) -> io::Result<impl Iterator<Item = usize> + use<>> {
        let first = frames.start;
        // A short read leaves zeroes, which count as missing.
        let mut map = vec![0; frames.len()];
        self.file.read_at(&mut map, MAP_OFFSET + first as u64)?;
        Ok(frames.filter(move |frame| map[frame - first] != ARRIVED))
    }

    /// The frames that have arrived.
    pub fn arrived(&self) -> io::Result<Vec<usize>> {
        let map = self.read_map(MAP_OFFSET)?;
        Ok(Vec::from_iter(
            (0..map.len()).filter(|&frame| map[frame] == ARRIVED),
        ))
    }

    /// The length of the frames that have not arrived. The last frame is counted as full.
    pub fn missing_bytes(&self) -> io::Result<u64> {
        let missing_frames = self.missing(0..self.frames.count())?.count();
        Ok((missing_frames * self.frames.frame_bytes()) as u64)
    }

    /// Notes that a frame's blocks are in the data file.
    pub(super) fn mark_arrived(&self, frame: usize) -> io::Result<()> {
        medium::write(&self.file, &[ARRIVED], MAP_OFFSET + frame as u64)
    }

    /// Makes the frames that have arrived survive a power cut. `sync_data` must make their blocks durable.
    ///
    /// This only turns bytes of the durable list from 0 to 1, so the list is true even if it is torn.
    pub(super) fn checkpoint(
        &self,
        extents: &Extents,
        sync_data: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // The list is captured first, since more frames may arrive during the sync.
        let arrived = self.read_map(MAP_OFFSET)?;
        if Self::has_checkpoint(&self.file)? && arrived == self.read_map(DURABLE_MAP_OFFSET)? {
            return Ok(());
        }
        sync_data()?;
        let hash = hash_of(extents, self.frames.frame_blocks())?;
        medium::write(
            &self.file,
            &[hash.as_bytes(), &arrived[..]].concat(),
            DURABLE_OFFSET,
        )?;
        Ok(medium::sync(&self.file)?)
    }

    /// Marks frames as missing, so that every missing frame can then be punched. This needs no free space.
    pub(super) fn mark_evicted(&self, frames: &[usize]) -> io::Result<()> {
        // The durable list goes first, so that it never has a frame which the other list lacks.
        if Self::has_checkpoint(&self.file)? {
            self.mark_missing(DURABLE_MAP_OFFSET, frames)?;
        }
        medium::sync(&self.file)?;
        self.mark_missing(MAP_OFFSET, frames)?;
        change_nonce(&self.file)
    }

    /// This writes the whole list. After a failed sync, the disk may have another list than the page cache shows.
    fn mark_missing(&self, list_offset: u64, frames: &[usize]) -> io::Result<()> {
        let mut list = self.read_map(list_offset)?;
        for &frame in frames {
            *list.get_mut(frame).ok_or(io::ErrorKind::InvalidInput)? = MISSING;
        }
        medium::write(&self.file, &list, list_offset)
    }

    /// A short read leaves zeroes, which count as missing.
    fn read_map(&self, offset: u64) -> io::Result<Vec<u8>> {
        let mut map = vec![0; self.frames.count()];
        self.file.read_at(&mut map, offset)?;
        Ok(map)
    }

    /// Marks every frame as missing. This needs no free space.
    pub(super) fn clear(&self) -> io::Result<()> {
        self.file.set_len(MAP_OFFSET)?;
        change_nonce(&self.file)
    }
}

/// It is random, so that no two maps of one layer share a nonce either.
fn change_nonce(file: &File) -> io::Result<()> {
    let bits = random_bits().to_le_bytes();
    medium::write(file, &bits[..size_of::<u64>()], NONCE_OFFSET as u64)
}

fn hash_of(extents: &Extents, frame_blocks: u32) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&extents.to_file()?);
    hasher.update(&frame_blocks.to_le_bytes());
    Ok(hasher.finalize())
}
