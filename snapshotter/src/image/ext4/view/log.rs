//! Reads the journal's log, and finds the newest version of each block that a mount would replay.
//!
//! The log is a ring of transactions with consecutive numbers. One counts only if its commit block is there.
//!
//! ```text
//! | descriptor: a tag for each block | the blocks … | revoked blocks' numbers | … | commit |
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use crc_fast::{CrcAlgorithm, Digest};
use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Error, Result};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, little_endian};

use super::contents::Contents;
use super::open::View;
use super::replayed::LoggedBlock;
use crate::image::device::Device;
use crate::image::ext4::damage::damaged;
use crate::image::ext4::journal::{BLOCK_TYPE_SUPERBLOCK_V2, JournalSuperblock, MAGIC};

const BLOCK_TYPE_DESCRIPTOR: u32 = 1;
const BLOCK_TYPE_COMMIT: u32 = 2;
const BLOCK_TYPE_REVOKE: u32 = 5;

const FEATURE_REVOKE: u32 = 0x1;
const FEATURE_64_BIT: u32 = 0x2;
const FEATURE_ASYNC_COMMIT: u32 = 0x4;
const FEATURE_CHECKSUM_V2: u32 = 0x8;
const FEATURE_CHECKSUM_V3: u32 = 0x10;
const FEATURE_FAST_COMMIT: u32 = 0x20;
const FEATURES_CHECKSUM: u32 = FEATURE_CHECKSUM_V2 | FEATURE_CHECKSUM_V3;
const KNOWN_FEATURES: u32 = FEATURE_REVOKE
    | FEATURE_64_BIT
    | FEATURE_ASYNC_COMMIT
    | FEATURES_CHECKSUM
    | FEATURE_FAST_COMMIT;

const TAG_ESCAPED: u16 = 0x1;
const TAG_SAME_UUID: u16 = 0x2;
const TAG_LAST: u16 = 0x8;
const UUID_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = 4;
const COMMIT_CHECKSUM_OFFSET: usize = 16;
const SUPERBLOCK_CHECKSUM_OFFSET: usize = 0xfc;
const SUPERBLOCK_BYTES: usize = 1024;

const DEFAULT_FAST_COMMIT_BLOCKS: u64 = 256;
const FAST_COMMIT_TAG_HEAD: u16 = 9;

/// Nothing says where the log ends, so it is fetched in steps that double between these lengths.
const MIN_PREFETCH_BYTES: u64 = 512 << 10;
const MAX_PREFETCH_BYTES: u64 = 16 << 20;
/// About what a block of the log takes in memory.
const LOGGED_BYTES: usize = 128;

/// `journal_header_t`.
#[derive(FromBytes)]
#[repr(C)]
struct Header {
    magic: U32,
    blocktype: U32,
    sequence: U32,
}

/// `journal_block_tag3_t`, laid out so that it also reads the shorter `journal_block_tag_t`.
#[derive(FromBytes)]
#[repr(C)]
struct Tag {
    block: U32,
    checksum_v2: U16,
    flags: U16,
    block_high: U32,
    checksum_v3: U32,
}

/// The record with which the fast commits start.
#[derive(FromBytes)]
#[repr(C)]
struct FastCommitHead {
    tag: little_endian::U16,
    _length_and_features: [u8; 6],
    sequence: little_endian::U32,
}

/// A block of the filesystem that a transaction has written.
struct Write {
    tag: Tag,
    /// Which block of the journal has it.
    position: u64,
    sequence: u32,
}

struct Log<'v, 'a> {
    view: &'v mut View<'a>,
    journal: Contents,
    features: u32,
    uuid: [u8; UUID_BYTES],
    /// The blocks of the journal that the log goes around in.
    ring: Range<u64>,
    start: u64,
    /// How many blocks from `start` on have been read, and how many fetched.
    read_blocks: u64,
    fetched_blocks: u64,
    /// The number of the next transaction.
    sequence: u32,
}

impl<'a> View<'a> {
    /// Opens the filesystem on a disk, and replays its journal in memory. Whatever is read from it may take about
    /// `limit_bytes` of memory in all.
    pub fn open(disk: &'a mut dyn Device, size_bytes: u64, limit_bytes: usize) -> Result<Self> {
        let mut view = Self::without_journal(disk, size_bytes, limit_bytes)?;
        let Some(number) = view.reader.journal_to_replay() else {
            return Ok(view);
        };
        if number == 0 {
            return Err(cannot_replay("it lies on another device"));
        }
        match Log::open(&mut view, number)? {
            Some(log) => {
                let logged = log.replay()?;
                view.reopen_with(logged)
            }
            None => Ok(view),
        }
    }
}

impl<'v, 'a> Log<'v, 'a> {
    /// Returns `None` if the log is empty.
    fn open(view: &'v mut View<'a>, number: u32) -> Result<Option<Self>> {
        let malformed = || damaged("its journal is malformed");
        let block_bytes = view.reader.block_bytes;
        let inode = view.inode(number)?;
        let journal = view.contents_of(&inode)?;
        let bytes = view.read(&journal, 0..block_bytes)?;
        let (superblock, _) =
            JournalSuperblock::read_from_prefix(&bytes).map_err(|_| malformed())?;
        if superblock.magic.get() != MAGIC || u64::from(superblock.blocksize) != block_bytes {
            return Err(malformed());
        }
        let has_features = superblock.blocktype.get() == BLOCK_TYPE_SUPERBLOCK_V2;
        let features = if has_features {
            superblock.feature_incompat.get()
        } else {
            0
        };
        if features & FEATURES_CHECKSUM != 0 && !is_superblock_intact(&bytes) {
            return Err(failed_checksum());
        }
        let start = u64::from(superblock.start);
        if start == 0 {
            return Ok(None);
        }
        if features & !KNOWN_FEATURES != 0 {
            return Err(cannot_replay("it has a feature that snapblk does not know"));
        }
        if features & FEATURE_ASYNC_COMMIT != 0 && features & FEATURES_CHECKSUM == 0 {
            return Err(cannot_replay(
                "it has journal_async_commit without metadata_csum",
            ));
        }

        let mut ring = u64::from(superblock.first)..u64::from(superblock.maxlen);
        if features & FEATURE_FAST_COMMIT != 0 {
            let reserved = match superblock.num_fc_blks.get() {
                0 => DEFAULT_FAST_COMMIT_BLOCKS,
                blocks => blocks.into(),
            };
            ring.end = ring.end.saturating_sub(reserved);
        }
        if !ring.contains(&start) || ring.end * block_bytes > journal.size_bytes {
            return Err(malformed());
        }
        Ok(Some(Self {
            view,
            journal,
            features,
            uuid: superblock.uuid,
            ring,
            start,
            read_blocks: 0,
            fetched_blocks: 0,
            sequence: superblock.sequence.get(),
        }))
    }

    fn replay(mut self) -> Result<BTreeMap<u64, LoggedBlock>> {
        let mut newest = BTreeMap::new();
        while self.apply_transaction(&mut newest)? {
            self.sequence = self.sequence.wrapping_add(1);
        }
        self.check_no_fast_commit()?;

        let mut logged = BTreeMap::new();
        for (block, write) in newest {
            if block >= self.view.device_blocks() {
                return Err(damaged("its journal writes outside it"));
            }
            self.check_data(&write)?;
            let in_journal = self.bytes_of(write.position..write.position + 1);
            let bytes = self.journal.on_disk(in_journal).next();
            let bytes =
                bytes.filter(|bytes| bytes.end - bytes.start == self.view.reader.block_bytes);
            let copy = LoggedBlock {
                bytes: bytes.ok_or_else(|| damaged("its journal has a hole"))?,
                is_escaped: write.tag.flags.get() & TAG_ESCAPED != 0,
            };
            logged.insert(self.view.reader.bytes_of(&(block..block + 1)).start, copy);
        }
        Ok(logged)
    }

    /// Applies the next transaction to the newest write of each block. Returns false if it was never committed.
    fn apply_transaction(&mut self, newest: &mut BTreeMap<u64, Write>) -> Result<bool> {
        let mut writes = Vec::new();
        let mut revoked = Vec::new();
        let mut is_intact = true;
        loop {
            let position = self.advance()?;
            let block = self.read_block(position)?;
            let (header, _) = Header::read_from_prefix(&block).expect("a block has 1 KiB or more");
            if header.magic.get() != MAGIC || header.sequence.get() != self.sequence {
                return Ok(false);
            }

            let tail = block.len() - CHECKSUM_BYTES;
            match header.blocktype.get() {
                BLOCK_TYPE_DESCRIPTOR => {
                    is_intact &= self.is_intact(&block, tail);
                    for tag in self.decode_tags(&block) {
                        writes.push(Write {
                            tag,
                            position: self.advance()?,
                            sequence: self.sequence,
                        });
                    }
                }
                BLOCK_TYPE_REVOKE if self.is_intact(&block, tail) => {
                    self.view.spend(2 * block.len())?;
                    revoked.extend(self.decode_revoked(&block)?);
                }
                BLOCK_TYPE_REVOKE => is_intact = false,
                BLOCK_TYPE_COMMIT if self.is_intact(&block, COMMIT_CHECKSUM_OFFSET) => break,
                _ => return Ok(false),
            }
        }

        // A torn block is the log's end only if no commit follows it.
        if !is_intact {
            return Err(failed_checksum());
        }

        for write in writes {
            let high = if self.has(FEATURE_64_BIT) {
                write.tag.block_high.into()
            } else {
                0_u64
            };
            newest.insert((high << 32) | u64::from(write.tag.block), write);
        }
        // A revocation covers its own transaction too.
        for block in revoked {
            newest.remove(&block);
        }
        Ok(true)
    }

    /// Moves on by one block, and returns the position of the one that it has passed.
    fn advance(&mut self) -> Result<u64> {
        let ring_blocks = self.ring.end - self.ring.start;
        if self.read_blocks > ring_blocks {
            return Err(damaged("its journal has no end"));
        }
        self.view.spend(LOGGED_BYTES)?;
        let position =
            self.ring.start + (self.start - self.ring.start + self.read_blocks) % ring_blocks;

        if self.read_blocks == self.fetched_blocks {
            let block_bytes = self.view.reader.block_bytes;
            let step_bytes =
                (self.read_blocks * block_bytes).clamp(MIN_PREFETCH_BYTES, MAX_PREFETCH_BYTES);
            let end = self.ring.end.min(position + step_bytes / block_bytes);
            let ranges = Vec::from_iter(self.journal.on_disk(self.bytes_of(position..end)));
            self.view.device.prefetch(&ranges)?;
            self.fetched_blocks += end - position;
        }
        self.read_blocks += 1;
        Ok(position)
    }

    fn decode_tags(&self, block: &[u8]) -> Vec<Tag> {
        let tag_bytes = if self.has(FEATURE_CHECKSUM_V3) {
            size_of::<Tag>()
        } else {
            8 + 4 * usize::from(self.has(FEATURE_64_BIT))
                + 2 * usize::from(self.has(FEATURE_CHECKSUM_V2))
        };
        let tail_bytes = if self.has(FEATURES_CHECKSUM) {
            CHECKSUM_BYTES
        } else {
            0
        };

        let mut tags = Vec::new();
        let mut offset = size_of::<Header>();
        while offset + tag_bytes <= block.len() - tail_bytes {
            let mut padded = [0; size_of::<Tag>()];
            padded[..tag_bytes].copy_from_slice(&block[offset..][..tag_bytes]);
            let tag: Tag = zerocopy::transmute!(padded);
            let flags = tag.flags.get();
            tags.push(tag);

            if flags & TAG_LAST != 0 {
                break;
            }
            offset += tag_bytes;
            if flags & TAG_SAME_UUID == 0 {
                offset += UUID_BYTES;
            }
        }
        tags
    }

    fn decode_revoked(&self, block: &[u8]) -> Result<Vec<u64>> {
        let (used_bytes, _) = U32::read_from_prefix(&block[size_of::<Header>()..])
            .expect("a block has 1 KiB or more");
        let records = block.get(size_of::<Header>() + size_of::<U32>()..index(used_bytes.into()));
        let records = records.ok_or_else(|| damaged("its journal has a malformed revocation"))?;

        let record_bytes = if self.has(FEATURE_64_BIT) { 8 } else { 4 };
        let big_endian = |record: &[u8]| {
            record
                .iter()
                .fold(0, |high, &byte| (high << 8) | u64::from(byte))
        };
        Ok(records.chunks_exact(record_bytes).map(big_endian).collect())
    }

    /// Whether a block matches the checksum that it has at this offset, if the journal has checksums.
    fn is_intact(&self, block: &[u8], offset: usize) -> bool {
        !self.has(FEATURES_CHECKSUM) || matches_own_checksum(&self.uuid, block, offset)
    }

    fn check_data(&mut self, write: &Write) -> Result<()> {
        if !self.has(FEATURES_CHECKSUM) {
            return Ok(());
        }
        let block = self.read_block(write.position)?;
        let checksum = checksum(&[&self.uuid, &write.sequence.to_be_bytes(), &block]);
        let matches = if self.has(FEATURE_CHECKSUM_V3) {
            checksum == write.tag.checksum_v3.get()
        } else {
            checksum as u16 == write.tag.checksum_v2.get()
        };
        if !matches {
            return Err(failed_checksum());
        }
        Ok(())
    }

    /// A fast commit logs operations and not blocks, so only the filesystem's own code can replay it.
    fn check_no_fast_commit(&mut self) -> Result<()> {
        if !self.has(FEATURE_FAST_COMMIT) {
            return Ok(());
        }
        let block = self.read_block(self.ring.end + 1)?;
        let (head, _) =
            FastCommitHead::read_from_prefix(&block).expect("a block has 1 KiB or more");
        if head.tag.get() == FAST_COMMIT_TAG_HEAD && head.sequence.get() == self.sequence {
            return Err(cannot_replay("it ends with a fast commit"));
        }
        Ok(())
    }

    fn read_block(&mut self, position: u64) -> Result<Vec<u8>> {
        let bytes = self.bytes_of(position..position + 1);
        self.view.read(&self.journal, bytes)
    }

    fn bytes_of(&self, positions: Range<u64>) -> Range<u64> {
        let block_bytes = self.view.reader.block_bytes;
        positions.start * block_bytes..positions.end * block_bytes
    }

    fn has(&self, features: u32) -> bool {
        self.features & features != 0
    }
}

fn is_superblock_intact(block: &[u8]) -> bool {
    matches_own_checksum(&[], &block[..SUPERBLOCK_BYTES], SUPERBLOCK_CHECKSUM_OFFSET)
}

/// The checksum at `offset` covers `prefix`, and then the block with zeroes in the checksum's place.
fn matches_own_checksum(prefix: &[u8], block: &[u8], offset: usize) -> bool {
    let (before, rest) = block.split_at(offset);
    let (stored, after) = rest.split_at(CHECKSUM_BYTES);
    stored == checksum(&[prefix, before, &[0; CHECKSUM_BYTES], after]).to_be_bytes()
}

/// A CRC-32C without the usual inversion at its end.
fn checksum(parts: &[&[u8]]) -> u32 {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    for part in parts {
        digest.update(part);
    }
    !(digest.finalize() as u32)
}

fn failed_checksum() -> Error {
    damaged("a block of its journal fails its checksum")
}

fn cannot_replay(why: &str) -> Error {
    Code::Unsupported.error(format!(
        "the filesystem's journal cannot be replayed, since {why}; take the snapshot while the filesystem is frozen or unmounted"
    ))
}
