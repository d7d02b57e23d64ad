//! The promises, as the contents that each sector may have: now, and after a power cut.

use std::ops::Range;

use snapblk_cache::model::block::{Block, Extent};
use snapblk_cache::model::extents::block_map::PAGE_BLOCKS;

/// The blocks that the guest uses: few, so that requests collide, and on two pages of a block map.
pub const SPAN: Extent = Extent {
    start: Block(PAGE_BLOCKS - 3),
    end: Block(PAGE_BLOCKS + 3),
};
/// Sectors are counted from the start of the span.
pub const SECTORS: usize = (SPAN.end.0 - SPAN.start.0) as usize * 8;

/// Which write filled a sector. Below 128, and 0 for zeroes.
pub type Stamp = u8;

pub fn offset_of(sector: usize) -> u64 {
    SPAN.start.offset() + sector as u64 * 512
}

/// What a write puts into these sectors. Each has its own number in it, so a misplaced one shows.
pub fn stamped(sectors: Range<usize>, stamp: Stamp) -> Vec<u8> {
    let mut bytes = vec![stamp; sectors.len() * 512];
    if stamp != 0 {
        sectors
            .zip(bytes.chunks_mut(512))
            .for_each(|(sector, bytes)| bytes[1] = sector.to_le_bytes()[0]);
    }
    bytes
}

/// For each sector, one bit for each stamp that it may hold.
#[derive(Clone)]
pub struct Allowed([u128; SECTORS]);

impl Allowed {
    /// Checks sectors that were read, which must hold the same from now on.
    pub fn check(&mut self, first: usize, bytes: &[u8], what: &str) {
        for (sector, bytes) in (first..).zip(bytes.chunks(512)) {
            let (stamp, allowed) = (bytes[0], &mut self.0[sector]);
            assert!(
                bytes == stamped(sector..sector + 1, stamp),
                "sector {sector} of {what} is torn or misplaced"
            );
            assert!(
                *allowed >> stamp & 1 == 1,
                "sector {sector} of {what} holds write {stamp}, and not one of {:?}",
                Vec::from_iter((0..128).filter(|stamp| *allowed >> stamp & 1 == 1))
            );
            *allowed = 1 << stamp;
        }
    }
}

pub struct Promises {
    pub now: Allowed,
    after_cut: Allowed,
    /// For each flush that is under way, by its tag, what `after_cut` becomes if it succeeds.
    flushes: Vec<(u32, Allowed)>,
}

impl Promises {
    /// For a disk whose base has stamp 1 in these sectors.
    pub fn new(base: Range<usize>) -> Self {
        let now = Allowed(std::array::from_fn(|sector| {
            if base.contains(&sector) { 1 << 1 } else { 1 }
        }));
        Self {
            after_cut: now.clone(),
            now,
            flushes: Vec::new(),
        }
    }

    /// Until a write completes, any of its sectors may have it or not.
    pub fn write_began(&mut self, sectors: Range<usize>, stamp: Stamp) {
        let flushes = self.flushes.iter_mut().map(|flush| &mut flush.1);
        for allowed in flushes.chain([&mut self.now, &mut self.after_cut]) {
            allowed.0[sectors.clone()]
                .iter_mut()
                .for_each(|stamps| *stamps |= 1 << stamp);
        }
    }

    pub fn write_completed(&mut self, sectors: Range<usize>, stamp: Stamp) {
        self.now.0[sectors].fill(1 << stamp);
    }

    pub fn flush_began(&mut self, tag: u32) {
        self.flushes.push((tag, self.now.clone()));
    }

    pub fn flush_completed(&mut self, tag: u32) {
        for (_, flushed) in self.flushes.extract_if(.., |flush| flush.0 == tag) {
            self.after_cut
                .0
                .iter_mut()
                .zip(flushed.0)
                .for_each(|(stamps, flushed)| *stamps &= flushed);
        }
    }

    pub fn power_was_cut(&mut self) {
        self.now = self.after_cut.clone();
        self.flushes.clear();
    }
}
