//! The live copy of a block map: a file that is never synced, and outlives its writer in the page cache.
//!
//! ```text
//!      0  preamble
//!     64  stamp: the boot and the mount in which the rest can be trusted
//!    128  errno of the first failed sync, or 0
//!    132  1 while a sync runs
//!    192  the redo slot's block number plus one, or 0
//!    200  the epoch of the last mapped write
//!    208  a checksum for each sector of the redo slot, which also covers its block number and epoch
//!   4096  the redo slot: one block
//!   8192  the directory: one bit for each map page that was ever stored to
//!  65536  the map's pages
//! ```
//!
//! The directory spares us from asking the filesystem where the holes are: it may not know about
//! pages that were only ever written through a mapping.
//!
//! After a reboot only the redo slot is of any use, since a kill may have left its block torn. But nothing
//! tells a clean reboot from a power cut, after which each sector of this file may be of any age. So a sector
//! of the slot counts only if it matches its checksum, and its epoch has not ended. A flush that follows a
//! mapped write ends that write's epoch, and records this in the durable map before it completes. What passes
//! both checks is therefore newer than every flushed write, if each writer ends epochs. The first release does not.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;

use vm_memory::{AtomicAccess, ByteValued, Bytes, VolatileMemory, VolatileSlice};

use crate::host::medium;
use crate::layer::stamp::{STAMP_BYTES, Stamp};
use crate::model::block::{BLOCK_BYTES, Block, Extent, SECTOR_BYTES, index};
use crate::model::extents::Content;
use crate::model::extents::block_map::{BlockMap, PAGE_BLOCKS, PAGE_BYTES, Update};
use crate::model::format::{self, PREAMBLE_BYTES};
use crate::model::limits::MAX_BLOCKS;
use crate::sys::copy::{self, BlockStream};
use crate::sys::mapping::Mapping;
use crate::sys::sigbus::{Fault, guarded};
use crate::{Code, Result};

const FAILURE_AT: u64 = 128;
const SYNCING_AT: u64 = 132;
const REDO_BLOCK_AT: usize = 192;
const REDO_EPOCH_AT: usize = 200;
const REDO_CHECKSUMS_AT: usize = 208;
const REDO_SLOT_AT: usize = 4096;
const DIRECTORY_AT: usize = 8192;
const DIRECTORY_BYTES: usize = (MAX_BLOCKS / PAGE_BLOCKS / 8) as usize;
const PAGES_AT: usize = 65536;

/// A mapped write that was under way, as far as a file that is not trusted still tells of it.
#[derive(Debug)]
pub struct InterruptedWrite {
    /// The block that it went to.
    pub block: Block,
    /// Its epoch.
    pub epoch: u64,
    /// The sectors that match their checksums, each with its offset on the disk.
    pub intact_sectors: Vec<(u64, Vec<u8>)>,
}

/// A live file, reached by system calls, which any thread or process may make.
#[derive(Debug)]
pub struct LiveFile(pub File);

impl LiveFile {
    /// Whether the file was stamped in this boot and this mount.
    pub fn is_trusted(&self) -> Result<bool> {
        let mut head = [0; PREAMBLE_BYTES + STAMP_BYTES];
        match self.0.read_exact_at(&mut head, 0) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
            other => other?,
        }
        let stamp = Stamp(std::array::from_fn(|at| head[PREAMBLE_BYTES + at]));
        if !Stamp::now(&self.0)?.continues(&stamp) {
            return Ok(false);
        }
        format::LIVE_MAP.after_preamble(&head).map(|_| true)
    }

    /// Makes the file hold `pages` of `map` and nothing else, for a layer that ends at `end`.
    ///
    /// The stamp goes last, so that a rebuild which is cut short is not trusted.
    pub fn rebuild(&self, end: Block, map: &BlockMap, pages: &[u32]) -> Result<()> {
        self.0.set_len(0)?;
        self.0.set_len(page_offset(end.0.div_ceil(PAGE_BLOCKS)))?;
        // Reading ahead would put the header into a large folio, which one store then dirties whole.
        rustix::fs::fadvise(&self.0, 0, None, rustix::fs::Advice::Random)?;
        for &page in pages {
            let mut bytes = Vec::new();
            map.encode_page(page, &mut bytes);
            medium::write(&self.0, &bytes, page_offset(page))?;
            self.list_page(page)?;
        }
        let head = [&format::LIVE_MAP.preamble()[..], &Stamp::now(&self.0)?.0].concat();
        Ok(medium::write(&self.0, &head, 0)?)
    }

    /// Reads the map, and lists the pages that it has.
    pub fn load(&self) -> Result<(BlockMap, Vec<u32>)> {
        let pages_in_file =
            self.0.metadata()?.len().saturating_sub(PAGES_AT as u64) / PAGE_BYTES as u64;
        let mut directory = vec![0; index(pages_in_file.div_ceil(8)).min(DIRECTORY_BYTES)];
        self.0.read_exact_at(&mut directory, DIRECTORY_AT as u64)?;
        let listed = (0u32..).zip(directory).filter(|entry| entry.1 != 0);
        let pages: Vec<u32> = listed
            .flat_map(|(byte, bits)| {
                (0..8)
                    .filter(move |bit| bits >> bit & 1 == 1)
                    .map(move |bit| byte * 8 + bit)
            })
            .collect();
        let mut map = BlockMap::default();
        pages
            .iter()
            .try_for_each(|&page| self.load_page(page, &mut map))?;
        Ok((map, pages))
    }

    /// Reads one page into `map`.
    pub fn load_page(&self, page: u32, map: &mut BlockMap) -> Result<()> {
        let mut bytes = [0; PAGE_BYTES];
        self.0.read_exact_at(&mut bytes, page_offset(page))?;
        map.load_page(page, &bytes)
    }

    /// Fails if a sync of this layer has ever failed.
    ///
    /// The kernel reports such a failure once. The next sync succeeds although the data is gone, so
    /// the failure is kept here, where every later process finds it.
    pub fn check_no_sync_failed(&self) -> io::Result<()> {
        match self.word(FAILURE_AT)? {
            0 => Ok(()),
            errno => Err(sync_failure(&io::Error::from_raw_os_error(
                errno.cast_signed(),
            ))),
        }
    }

    /// Whether a sync has ever failed. An error here is one of reading, and says nothing of the layer.
    pub fn has_sync_failed(&self) -> io::Result<bool> {
        Ok(self.word(FAILURE_AT)? != 0)
    }

    /// Syncs another file of the layer, and latches a failure.
    pub fn sync_latching(&self, file: &File) -> io::Result<()> {
        self.check_no_sync_failed()?;
        medium::write(&self.0, &1u32.to_le_bytes(), SYNCING_AT)?;
        if let Err(error) = medium::sync(file) {
            let errno = error.raw_os_error().unwrap_or(libc::EIO);
            // If this fails too, the caller still remembers the failure, and the mark tells the keeper.
            let _ = medium::write(&self.0, &errno.to_le_bytes(), FAILURE_AT);
            return Err(sync_failure(&error));
        }
        medium::write(&self.0, &0u32.to_le_bytes(), SYNCING_AT)
    }

    /// Whether the last writer ended in the middle of a sync, and may have taken its error with it.
    pub fn was_syncing(&self) -> io::Result<bool> {
        Ok(self.word(SYNCING_AT)? != 0)
    }

    /// Finishes the mapped write that the last writer was killed in, if any.
    pub fn finish_redo(&self, data: &File) -> Result<()> {
        let Some(block) = self.word(REDO_BLOCK_AT as u64)?.checked_sub(1).map(Block) else {
            return Ok(());
        };
        if block.offset() >= data.metadata()?.len() {
            return Err(Code::Corrupt.error("its redo slot names a block past the end of the disk"));
        }
        let mut bytes = [0; BLOCK_BYTES];
        self.0.read_exact_at(&mut bytes, REDO_SLOT_AT as u64)?;
        medium::write(data, &bytes, block.offset())?;
        Ok(medium::write(
            &self.0,
            &0u32.to_le_bytes(),
            REDO_BLOCK_AT as u64,
        )?)
    }

    /// What the redo slot holds, if it is marked as in use. This trusts nothing in the file.
    pub fn interrupted_write(&self) -> io::Result<Option<InterruptedWrite>> {
        let mut bytes = [0; REDO_SLOT_AT + BLOCK_BYTES];
        match self.0.read_exact_at(&mut bytes, 0) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            other => other?,
        }
        let (head, slot) = bytes.split_at_mut(REDO_SLOT_AT);
        let mark = format::u32_at(head, REDO_BLOCK_AT);
        if !head.starts_with(format::LIVE_MAP.magic) || !(1..=MAX_BLOCKS).contains(&mark) {
            return Ok(None);
        }
        let block = Block(mark - 1);
        let epoch = format::u64_at(head, REDO_EPOCH_AT);
        let mut intact_sectors = Vec::new();
        for (number, sector) in slot.chunks_mut(index(SECTOR_BYTES)).enumerate() {
            let expected = format::u64_at(head, REDO_CHECKSUMS_AT + number * 8);
            if copy::sector_checksum(sector.into(), checksum_seed(block, epoch)) == expected {
                intact_sectors.push((
                    block.offset() + number as u64 * SECTOR_BYTES,
                    sector.to_vec(),
                ));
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
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, REDO_EPOCH_AT as u64)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn list_page(&self, page: u32) -> io::Result<()> {
        let (mut byte, offset) = ([0], DIRECTORY_AT as u64 + u64::from(page / 8));
        self.0.read_exact_at(&mut byte, offset)?;
        medium::write(&self.0, &[byte[0] | 1 << (page % 8)], offset)
    }

    fn word(&self, offset: u64) -> io::Result<u32> {
        let mut bytes = [0; 4];
        self.0
            .read_exact_at(&mut bytes, offset)
            .map(|()| u32::from_le_bytes(bytes))
    }
}

fn page_offset(page: u32) -> u64 {
    PAGES_AT as u64 + u64::from(page) * PAGE_BYTES as u64
}

#[inline]
fn checksum_seed(block: Block, epoch: u64) -> u64 {
    (epoch.rotate_left(32) ^ u64::from(block.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn sync_failure(cause: &io::Error) -> io::Error {
    io::Error::other(format!(
        "a sync failed ({cause}), so writes since the last good flush may be lost; \
         mend the host's disk, then remount its filesystem or reboot"
    ))
}

/// The one writer of a live file. It reads its private copy of the map, which cannot fault.
#[derive(Debug)]
pub struct LiveMap {
    mapping: Mapping,
    blocks: BlockMap,
    /// Whether the redo slot gets checksums that match.
    redo_outlives_boot: bool,
}

impl LiveMap {
    /// Takes over from the file's last writer. Also returns the pages that the map has.
    pub fn attach(file: &LiveFile) -> Result<(Self, Vec<u32>)> {
        let (blocks, pages) = file.load()?;
        let bytes = index(file.0.metadata()?.len());
        let mapping = Mapping::new(&file.0, 0, bytes, true)?;
        Ok((
            Self {
                mapping,
                blocks,
                redo_outlives_boot: true,
            },
            pages,
        ))
    }

    /// Has the redo slot count only while the file is trusted.
    pub fn limit_redo_to_this_boot(&mut self) {
        self.redo_outlives_boot = false;
    }

    /// The map.
    #[inline]
    pub fn blocks(&self) -> &BlockMap {
        &self.blocks
    }

    /// Sets the blocks of `extent`, and tells `changed` the page of each word that changes.
    #[inline]
    pub fn set(
        &mut self,
        file: &LiveFile,
        mut extent: Extent,
        content: Content,
        mut changed: impl FnMut(u32),
    ) -> io::Result<()> {
        while !extent.is_empty() {
            let (update, end) = self.blocks.update(extent, content);
            self.publish(file, update)?;
            self.blocks.apply(update);
            changed(update.page());
            extent.start = end;
        }
        Ok(())
    }

    #[inline]
    fn publish(&self, file: &LiveFile, update: Update) -> io::Result<()> {
        if !self.blocks.has_page(update.page()) {
            // Written out, the page is in memory and has its space, so stores to it do not fault.
            medium::write(&file.0, &[0; PAGE_BYTES], page_offset(update.page()))?;
            file.list_page(update.page())?;
        }
        self.store(
            file,
            update.bits.to_le(),
            PAGES_AT + update.word as usize * 8,
        )
    }

    /// A store through the mapping faults on a full disk. The system call then says why.
    #[inline]
    fn store<T: AtomicAccess + ByteValued>(
        &self,
        file: &LiveFile,
        value: T,
        offset: usize,
    ) -> io::Result<()> {
        match guarded(|| self.mapping.slice().store(value, offset, Ordering::Release)) {
            Ok(stored) => stored.map_err(io::Error::other),
            Err(Fault) => medium::write(&file.0, value.as_slice(), offset as u64),
        }
    }

    /// Overwrites `target`, the mapping of `block`, with what `fill` puts into the redo slot.
    ///
    /// `kill -9` can stop a copy in the middle of a sector. The slot holds the whole block before the
    /// copy starts, and the next writer finishes the job. After a fault, the block may be torn: write
    /// it again by system call.
    #[inline]
    pub fn store_block(
        &self,
        file: &LiveFile,
        block: Block,
        epoch: u64,
        target: &mut BlockStream<'_>,
        fill: impl FnOnce(VolatileSlice<'_>),
    ) -> io::Result<std::result::Result<(), Fault>> {
        let slot = self
            .mapping
            .slice()
            .subslice(REDO_SLOT_AT, BLOCK_BYTES)
            .map_err(io::Error::other)?;
        if let Err(fault) = guarded(|| fill(slot)) {
            return Ok(Err(fault));
        }
        let file_bytes = self.mapping.slice();
        let checksums = file_bytes.get_array_ref::<u64>(REDO_CHECKSUMS_AT, copy::BLOCK_SECTORS);
        let checksums = checksums.map_err(io::Error::other)?;
        let note = move |sector, checksum: u64| checksums.store(sector, checksum.to_le());
        let seed = checksum_seed(block, epoch);
        // A wrong seed makes every checksum fail, so no recovery after a reboot uses this slot.
        let seed = if self.redo_outlives_boot { seed } else { !seed };
        self.store(file, epoch.to_le(), REDO_EPOCH_AT)?;
        self.store(file, (block.0 + 1).to_le(), REDO_BLOCK_AT)?;
        let copied = guarded(|| target.copy_next(slot, seed, note));
        self.store(file, 0u32, REDO_BLOCK_AT).map(|()| copied)
    }
}
