//! The live file: a copy of the block map that is never synced, and outlives its writer in the page
//! cache. This module reaches it by system calls, which any thread or process may make.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use rustix::fs::Advice;
use zerocopy::little_endian::{I32, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::host::medium;
use crate::layer::stamp::{STAMP_BYTES, Stamp};
use crate::model::block::{BLOCK_BYTES, Block, SECTOR_BYTES, index};
use crate::model::extents::block_map::{BlockMap, PAGE_BLOCKS, PAGE_BYTES};
use crate::model::format::{self, PREAMBLE_BYTES};
use crate::model::limits::MAX_BLOCKS;
use crate::sys::copy::{BLOCK_SECTORS, sector_checksum};
use crate::{Code, Result};

/// The start of the file.
///
/// ```text
///   byte
///      0  preamble
///     64  stamp: the boot and the mount in which the rest can be trusted
///    128  errno of the first failed sync, or 0
///    132  1 while a sync runs
///    192  the redo slot's block number plus one, or 0 if the slot is not in use
///    200  the epoch of the last mapped write
///    208  a checksum for each sector of the redo slot, which also covers its block and epoch
///   4096  the redo slot: one block
///   8192  the directory: one bit for each map page that was ever stored to
///  65536  the map's pages
/// ```
///
/// The directory spares us from asking the filesystem where the holes are. It may not know about
/// pages that were only ever written through a mapping.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    identity: Identity,
    _padding_to_128: [u8; 16],
    sync_errno: I32,
    is_syncing: U32,
    _padding_to_192: [u8; 56],
    redo_block_plus_one: U32,
    _padding_to_200: [u8; 4],
    redo_epoch: U64,
    redo_checksums: [U64; BLOCK_SECTORS],
    _padding_to_4096: [u8; 3824],
    redo_slot: [u8; BLOCK_BYTES],
}

/// The part of the header that says whether the rest can be trusted.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Identity {
    preamble: [u8; PREAMBLE_BYTES],
    stamp: [u8; STAMP_BYTES],
}

const SYNC_ERRNO_AT: usize = offset_of!(Header, sync_errno);
const IS_SYNCING_AT: usize = offset_of!(Header, is_syncing);
pub const REDO_BLOCK_AT: usize = offset_of!(Header, redo_block_plus_one);
pub const REDO_EPOCH_AT: usize = offset_of!(Header, redo_epoch);
pub const REDO_CHECKSUMS_AT: usize = offset_of!(Header, redo_checksums);
pub const REDO_SLOT_AT: usize = offset_of!(Header, redo_slot);
const DIRECTORY_AT: usize = size_of::<Header>();
const MAX_DIRECTORY_BYTES: usize = (MAX_BLOCKS / PAGE_BLOCKS / 8) as usize;
pub const PAGES_AT: usize = 65536;

const _: () = {
    assert!(SYNC_ERRNO_AT == 128 && IS_SYNCING_AT == 132);
    assert!(REDO_BLOCK_AT == 192 && REDO_EPOCH_AT == 200 && REDO_CHECKSUMS_AT == 208);
    assert!(REDO_SLOT_AT == 4096 && DIRECTORY_AT == 8192);
};

/// A mapped write that was under way, as far as a file that is not trusted still tells of it.
#[derive(Debug)]
pub struct InterruptedWrite {
    pub block: Block,
    pub epoch: u64,
    /// The sectors that match their checksums.
    pub intact_sectors: Vec<Sector>,
}

#[derive(Debug)]
pub struct Sector {
    /// Where it belongs on the disk.
    pub offset: u64,
    pub bytes: Vec<u8>,
}

/// An overlay's live file.
#[derive(Debug)]
pub struct LiveFile {
    pub file: File,
}

impl LiveFile {
    /// Whether the file was stamped in this boot and this mount.
    pub fn is_trusted(&self) -> Result<bool> {
        let Some(identity) = self.read_start::<Identity>()? else {
            return Ok(false);
        };
        if !Stamp::now(&self.file)?.continues(&Stamp(identity.stamp)) {
            return Ok(false);
        }
        format::LIVE_MAP.after_preamble(&identity.preamble)?;
        Ok(true)
    }

    /// Makes the file hold `map` and nothing else, for a layer that ends at `end`.
    pub fn rebuild(&self, end: Block, map: &BlockMap) -> Result<()> {
        self.file.set_len(0)?;
        self.file
            .set_len(page_offset(end.0.div_ceil(PAGE_BLOCKS)))?;
        // Readahead would put the header into a large folio, which one store then dirties whole.
        rustix::fs::fadvise(&self.file, 0, None, Advice::Random)?;

        for page in map.page_numbers() {
            let mut bytes = Vec::new();
            map.encode_page(page, &mut bytes);
            self.add_page(page, &bytes)?;
        }

        // The stamp goes last, so that a rebuild which is cut short is not trusted.
        let identity = Identity {
            preamble: format::LIVE_MAP.preamble(),
            stamp: Stamp::now(&self.file)?.0,
        };
        self.write(&identity, 0)?;
        Ok(())
    }

    /// Writes one page of the map, and then lists it in the directory.
    pub fn add_page(&self, page: u32, bytes: &[u8]) -> io::Result<()> {
        medium::write(&self.file, bytes, page_offset(page))?;

        let entry_at = DIRECTORY_AT + page as usize / 8;
        let listed: u8 = self.read(entry_at)?;
        self.write(&(listed | (1 << (page % 8))), entry_at)
    }

    /// Reads the map.
    pub fn load(&self) -> Result<BlockMap> {
        let mut map = BlockMap::default();
        for page in self.listed_pages()? {
            let mut bytes = [0; PAGE_BYTES];
            self.file.read_exact_at(&mut bytes, page_offset(page))?;
            map.load_page(page, &bytes)?;
        }
        Ok(map)
    }

    fn listed_pages(&self) -> io::Result<Vec<u32>> {
        let map_bytes = index(self.file.metadata()?.len()).saturating_sub(PAGES_AT);
        let directory_bytes = (map_bytes / PAGE_BYTES).div_ceil(8);
        let mut directory = vec![0; directory_bytes.min(MAX_DIRECTORY_BYTES)];
        self.file
            .read_exact_at(&mut directory, DIRECTORY_AT as u64)?;

        let mut pages = Vec::new();
        for (position, mut bits) in (0u32..).zip(directory) {
            while bits != 0 {
                let bit = bits.trailing_zeros();
                pages.push(position * 8 + bit);
                bits &= !(1 << bit);
            }
        }
        Ok(pages)
    }

    /// Syncs another file of the overlay, and records a failure here.
    ///
    /// The kernel reports a failed sync once. The next sync succeeds although the data is gone, so
    /// the failure is kept in this file, where every later process finds it.
    pub fn sync_recording_failure(&self, file: &File) -> io::Result<()> {
        self.check_no_sync_failed()?;
        self.write(&U32::new(1), IS_SYNCING_AT)?;
        if let Err(error) = medium::sync(file) {
            let errno = error.raw_os_error().unwrap_or(libc::EIO);
            // If this fails too, the caller still remembers the failure, and the flag that stays
            // set tells the keeper to repeat the sync.
            let _ = self.write(&I32::new(errno), SYNC_ERRNO_AT);
            return Err(sync_failure(&error));
        }
        self.write(&U32::ZERO, IS_SYNCING_AT)
    }

    /// Fails if a sync of this overlay has ever failed.
    pub fn check_no_sync_failed(&self) -> io::Result<()> {
        match self.sync_errno()? {
            0 => Ok(()),
            errno => Err(sync_failure(&io::Error::from_raw_os_error(errno))),
        }
    }

    /// Whether a sync has ever failed. An error means only that this file could not be read.
    pub fn has_sync_failed(&self) -> io::Result<bool> {
        Ok(self.sync_errno()? != 0)
    }

    fn sync_errno(&self) -> io::Result<i32> {
        Ok(self.read::<I32>(SYNC_ERRNO_AT)?.get())
    }

    /// Whether the last writer ended in the middle of a sync, and may have taken its error with it.
    pub fn was_syncing(&self) -> io::Result<bool> {
        Ok(self.read::<U32>(IS_SYNCING_AT)?.get() != 0)
    }

    /// Finishes the mapped write that the last writer was killed in, if any. The file must have
    /// been stamped in this boot and this mount.
    pub fn finish_redo(&self, data: &File) -> Result<()> {
        let block_plus_one = self.read::<U32>(REDO_BLOCK_AT)?.get();
        if block_plus_one == 0 {
            return Ok(());
        }
        let block = Block(block_plus_one - 1);
        if block.offset() >= data.metadata()?.len() {
            return Err(Code::Corrupt.error("its redo slot names a block past the end of the disk"));
        }

        let slot: [u8; BLOCK_BYTES] = self.read(REDO_SLOT_AT)?;
        medium::write(data, &slot, block.offset())?;
        self.write(&U32::ZERO, REDO_BLOCK_AT)?;
        Ok(())
    }

    /// What the redo slot holds, if it is marked as in use. This trusts nothing in the file.
    ///
    /// After a reboot only the redo slot is of any use, since a kill may have left its block torn.
    /// But nothing tells a clean reboot from a power cut, after which each sector of this file may
    /// be of any age. So a sector of the slot counts only if it matches its checksum, and the
    /// caller must check that its epoch has not ended.
    ///
    /// What passes both checks is newer than every flushed write, provided that each writer ends
    /// epochs. The first release does not: see `Overlay::limit_redo_to_this_boot`.
    pub fn interrupted_write(&self) -> io::Result<Option<InterruptedWrite>> {
        let Some(mut header) = self.read_start::<Header>()? else {
            return Ok(None);
        };
        let has_magic = header.identity.preamble.starts_with(format::LIVE_MAP.magic);
        let block_plus_one = header.redo_block_plus_one.get();
        if !has_magic || !(1..=MAX_BLOCKS).contains(&block_plus_one) {
            return Ok(None);
        }

        let block = Block(block_plus_one - 1);
        let epoch = header.redo_epoch.get();
        let seed = checksum_seed(block, epoch);
        let mut intact_sectors = Vec::new();
        for (number, sector) in header.redo_slot.chunks_mut(index(SECTOR_BYTES)).enumerate() {
            if sector_checksum(sector.into(), seed) == header.redo_checksums[number].get() {
                intact_sectors.push(Sector {
                    offset: block.offset() + number as u64 * SECTOR_BYTES,
                    bytes: sector.to_vec(),
                });
            }
        }
        Ok(Some(InterruptedWrite {
            block,
            epoch,
            intact_sectors,
        }))
    }

    /// The epoch of the last mapped write since the file was rebuilt.
    pub fn last_epoch(&self) -> io::Result<u64> {
        Ok(self.read::<U64>(REDO_EPOCH_AT)?.get())
    }

    /// Reads the start of the file. Returns `None` if the file is too short.
    fn read_start<T: FromBytes + IntoBytes>(&self) -> io::Result<Option<T>> {
        match self.read(0) {
            Ok(start) => Ok(Some(start)),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> io::Result<T> {
        let mut value = T::new_zeroed();
        self.file
            .read_exact_at(value.as_mut_bytes(), offset as u64)?;
        Ok(value)
    }

    fn write<T: IntoBytes + Immutable>(&self, value: &T, offset: usize) -> io::Result<()> {
        medium::write(&self.file, value.as_bytes(), offset as u64)
    }
}

fn page_offset(page: u32) -> u64 {
    PAGES_AT as u64 + u64::from(page) * PAGE_BYTES as u64
}

/// Ties the checksums of the redo slot to its block and its epoch. This is part of the format.
#[inline]
pub fn checksum_seed(block: Block, epoch: u64) -> u64 {
    /// An odd number, so that different inputs give different seeds.
    const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
    (epoch.rotate_left(32) ^ u64::from(block.0)).wrapping_mul(MIXER)
}

fn sync_failure(cause: &io::Error) -> io::Error {
    io::Error::other(format!(
        "a sync failed ({cause}), so writes since the last good flush may be lost; \
         repair the host's disk, then remount its filesystem or reboot"
    ))
}
