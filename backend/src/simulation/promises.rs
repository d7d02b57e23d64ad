//! The promises, as the contents that each sector may have: now, and after a power cut.

use std::ops::Range;

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use snapblk_cache::model::extents::block_map::PAGE_BLOCKS;

/// The blocks that the guest uses: few, so that requests collide, and on two pages of a block map.
pub const SPAN: Extent = Extent {
    start: Block(PAGE_BLOCKS - 3),
    end: Block(PAGE_BLOCKS + 3),
};
pub const SECTOR_BYTES: usize = 512;
pub const SECTORS_PER_BLOCK: usize = BLOCK_BYTES / SECTOR_BYTES;
/// Sectors are counted from the start of the span.
pub const SECTORS: usize = (SPAN.end.0 - SPAN.start.0) as usize * SECTORS_PER_BLOCK;

/// Which write filled a sector. It is below 128, and 0 stands for zeroes.
pub type Stamp = u8;

/// The stamp of the base's sectors.
pub const BASE_STAMP: Stamp = 1;

pub fn offset_of(sector: usize) -> u64 {
    SPAN.start.offset() + (sector * SECTOR_BYTES) as u64
}

/// What a write puts into these sectors. Each has its own number in it, so a misplaced one shows.
pub fn stamped(sectors: Range<usize>, stamp: Stamp) -> Vec<u8> {
    let mut bytes = vec![stamp; sectors.len() * SECTOR_BYTES];
    if stamp != 0 {
        for (number, sector) in sectors.zip(bytes.chunks_mut(SECTOR_BYTES)) {
            sector[1] = number.to_le_bytes()[0];
        }
    }
    bytes
}

/// The stamps that each sector may hold.
#[derive(Clone)]
pub struct Allowed {
    /// For each sector, one bit for each stamp.
    stamps: [u128; SECTORS],
}

impl Allowed {
    /// Checks sectors that were read, which must hold the same from now on.
    pub fn check(&mut self, first: usize, bytes: &[u8], what: &str) {
        for (sector, bytes) in (first..).zip(bytes.chunks(SECTOR_BYTES)) {
            let stamp = bytes[0];
            assert!(
                bytes == stamped(sector..sector + 1, stamp),
                "sector {sector} of {what} is torn or misplaced"
            );
            assert!(
                self.allows(sector, stamp),
                "sector {sector} of {what} holds write {stamp}, and not one of {:?}",
                Vec::from_iter((0..128).filter(|&stamp| self.allows(sector, stamp)))
            );
            self.allow_only(sector..sector + 1, stamp);
        }
    }

    fn allows(&self, sector: usize, stamp: Stamp) -> bool {
        self.stamps[sector] & (1 << stamp) != 0
    }

    fn allow_only(&mut self, sectors: Range<usize>, stamp: Stamp) {
        self.stamps[sectors].fill(1 << stamp);
    }

    fn allow_too(&mut self, sectors: Range<usize>, stamp: Stamp) {
        for stamps in &mut self.stamps[sectors] {
            *stamps |= 1 << stamp;
        }
    }

    fn intersect(&mut self, other: &Self) {
        for (ours, theirs) in self.stamps.iter_mut().zip(other.stamps) {
            *ours &= theirs;
        }
    }
}

/// A flush that is under way.
struct PendingFlush {
    tag: u32,
    /// What a power cut may leave once it has succeeded.
    durable: Allowed,
}

pub struct Promises {
    pub now: Allowed,
    after_cut: Allowed,
    flushes: Vec<PendingFlush>,
    /// For each sector, the tag of the last write that was attempted on it.
    last_writers: [u32; SECTORS],
}

impl Promises {
    /// For a disk whose base has data in these sectors, and zeroes in the others.
    pub fn new(base: Range<usize>) -> Self {
        let mut now = Allowed {
            stamps: [0; SECTORS],
        };
        now.allow_only(0..SECTORS, 0);
        now.allow_only(base, BASE_STAMP);
        Self {
            after_cut: now.clone(),
            now,
            flushes: Vec::new(),
            last_writers: [0; SECTORS],
        }
    }

    /// Until a write completes, any of its sectors may have it or not.
    pub fn write_began(&mut self, sectors: Range<usize>, stamp: Stamp, tag: u32) {
        self.last_writers[sectors.clone()].fill(tag);
        self.now.allow_too(sectors.clone(), stamp);
        self.after_cut.allow_too(sectors.clone(), stamp);
        for flush in &mut self.flushes {
            flush.durable.allow_too(sectors.clone(), stamp);
        }
    }

    /// A write that takes several attempts may have been overwritten by another meanwhile.
    pub fn write_completed(&mut self, sectors: Range<usize>, stamp: Stamp, tag: u32) {
        for sector in sectors.filter(|&sector| self.last_writers[sector] == tag) {
            self.now.allow_only(sector..sector + 1, stamp);
        }
    }

    pub fn flush_began(&mut self, tag: u32) {
        let durable = self.now.clone();
        self.flushes.push(PendingFlush { tag, durable });
    }

    pub fn flush_completed(&mut self, tag: u32) {
        for flush in self.flushes.extract_if(.., |flush| flush.tag == tag) {
            self.after_cut.intersect(&flush.durable);
        }
    }

    pub fn power_was_cut(&mut self) {
        self.now = self.after_cut.clone();
        self.flushes.clear();
    }
}
