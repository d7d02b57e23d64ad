//! Where a file's blocks lie on the disk, and the extent tree that records it.
//!
//! A node of the tree is a header followed by entries. The entries of a leaf point to runs of
//! data, and those of a branch point to the nodes below it. The root node lies in the inode.

use std::ops::Range;

use snapblk_cache::Result;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, whole_blocks};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::damage::damaged;
use super::inode::{Inode, MAP_BYTES};
use super::volume::Volume;

const MAGIC: u16 = 0xf30a;
const MAX_DEPTH: u16 = 5;
/// A leaf's entry adds this to its length if its blocks have not been written.
const UNWRITTEN: u16 = 1 << 15;

/// `struct ext4_extent_header`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct NodeHeader {
    magic: U16,
    entries: U16,
    max: U16,
    /// How many levels lie below this node.
    depth: U16,
    generation: U32,
}

/// `struct ext4_extent`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct LeafEntry {
    /// The first block of the file that the entry covers.
    block: U32,
    len: U16,
    start_hi: U16,
    start_lo: U32,
}

/// `struct ext4_extent_idx`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct BranchEntry {
    /// The first block of the file that the entry covers.
    block: U32,
    leaf_lo: U32,
    leaf_hi: U16,
    unused: U16,
}

trait NodeEntry: IntoBytes + Immutable + Sized {
    fn first_file_block(&self) -> U32;

    /// How many entries fit in a node of this length.
    fn capacity(node_bytes: usize) -> usize {
        (node_bytes - size_of::<NodeHeader>()) / size_of::<Self>()
    }
}

impl NodeEntry for LeafEntry {
    fn first_file_block(&self) -> U32 {
        self.block
    }
}

impl NodeEntry for BranchEntry {
    fn first_file_block(&self) -> U32 {
        self.block
    }
}

/// Blocks that follow each other both in the file and on the disk.
///
/// A group's tables separate its data from that of the group before, so a run is never longer
/// than an extent can be.
pub struct Run {
    pub file_start: Block,
    pub on_disk: Extent,
}

/// The runs of one file, in order.
#[derive(Default)]
pub struct Mapping {
    runs: Vec<Run>,
}

impl Mapping {
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// Allocates the file's blocks from `file_start` on, and writes `bytes` to them.
    pub fn write(
        &mut self,
        mut file_start: Block,
        mut bytes: &[u8],
        volume: &mut Volume,
    ) -> Result<()> {
        while !bytes.is_empty() {
            let on_disk = self.allocate(file_start, whole_blocks(bytes.len()), volume)?;
            let (part, rest) = bytes.split_at(on_disk.bytes());
            volume.write(on_disk.start, part)?;

            file_start = file_start + on_disk.blocks();
            bytes = rest;
        }
        Ok(())
    }

    /// Allocates between one and `blocks` of the file's blocks from `file_start` on, and returns
    /// where they lie.
    pub fn allocate(
        &mut self,
        file_start: Block,
        blocks: u32,
        volume: &mut Volume,
    ) -> Result<Extent> {
        let on_disk = volume.allocate(blocks)?;
        if let Some(last) = self.runs.last_mut()
            && last.file_start + last.on_disk.blocks() == file_start
            && last.on_disk.end == on_disk.start
        {
            last.on_disk.end = on_disk.end;
        } else {
            self.runs.push(Run {
                file_start,
                on_disk,
            });
        }
        Ok(on_disk)
    }

    /// Writes the extent tree from its leaves up, until a level fits in the inode.
    pub fn attach(self, inode: &mut Inode, size_bytes: u64, volume: &mut Volume) -> Result<()> {
        let mut blocks = 0;
        let mut leaves = Vec::with_capacity(self.runs.len());
        for run in &self.runs {
            blocks += u64::from(run.on_disk.blocks());
            leaves.push(LeafEntry {
                block: U32::new(run.file_start.0),
                len: U16::new(run.on_disk.blocks() as u16),
                start_hi: U16::ZERO,
                start_lo: U32::new(run.on_disk.start.0),
            });
        }
        if leaves.len() <= LeafEntry::capacity(MAP_BYTES) {
            inode.set_extents(encode_node(&leaves, 0), blocks, size_bytes);
            return Ok(());
        }

        let mut branches = write_level(&leaves, 0, volume)?;
        let mut depth = 1;
        blocks += branches.len() as u64;
        while branches.len() > BranchEntry::capacity(MAP_BYTES) {
            branches = write_level(&branches, depth, volume)?;
            depth += 1;
            blocks += branches.len() as u64;
        }
        inode.set_extents(encode_node(&branches, depth), blocks, size_bytes);
        Ok(())
    }
}

/// Writes one level of the tree, a node to a block, and returns the entries of the level above.
fn write_level<E: NodeEntry>(
    entries: &[E],
    depth: u16,
    volume: &mut Volume,
) -> Result<Vec<BranchEntry>> {
    let mut branches = Vec::new();
    for node in entries.chunks(E::capacity(BLOCK_BYTES)) {
        let block = volume.add_block(&encode_node(node, depth))?;
        branches.push(BranchEntry {
            block: node[0].first_file_block(),
            leaf_lo: U32::new(block.0),
            leaf_hi: U16::ZERO,
            unused: U16::ZERO,
        });
    }
    Ok(branches)
}

fn encode_node<E: NodeEntry, const BYTES: usize>(entries: &[E], depth: u16) -> [u8; BYTES] {
    let header = NodeHeader {
        magic: U16::new(MAGIC),
        entries: U16::new(entries.len() as u16),
        max: U16::new(E::capacity(BYTES) as u16),
        depth: U16::new(depth),
        generation: U32::ZERO,
    };

    let mut node = [0; BYTES];
    let (head, body) = node.split_at_mut(size_of::<NodeHeader>());
    head.copy_from_slice(header.as_bytes());
    body[..size_of_val(entries)].copy_from_slice(entries.as_bytes());
    node
}

/// What an entry of a node points to.
pub enum Child {
    Data {
        file_start: u64,
        blocks: Range<u64>,
        /// Blocks that are only reserved read as zeroes.
        is_written: bool,
    },
    Node {
        block: u64,
        depth: u16,
    },
}

/// Reads a node, which must have the depth that its parent implies. The root has no parent.
pub fn decode_node(node: &[u8], expected_depth: Option<u16>) -> Result<Vec<Child>> {
    let malformed = || damaged("an extent tree is malformed");
    let (header, body) = NodeHeader::read_from_prefix(node).map_err(|_| malformed())?;
    let depth = header.depth.get();
    if header.magic.get() != MAGIC
        || depth > MAX_DEPTH
        || expected_depth.is_some_and(|expected| expected != depth)
    {
        return Err(malformed());
    }

    let count = usize::from(header.entries.get());
    let mut children = Vec::new();
    if depth > 0 {
        let (branches, _) =
            <[BranchEntry]>::ref_from_prefix_with_elems(body, count).map_err(|_| malformed())?;
        for branch in branches {
            children.push(Child::Node {
                block: (u64::from(branch.leaf_hi) << 32) | u64::from(branch.leaf_lo),
                depth: depth - 1,
            });
        }
        return Ok(children);
    }

    let (leaves, _) =
        <[LeafEntry]>::ref_from_prefix_with_elems(body, count).map_err(|_| malformed())?;
    for leaf in leaves {
        let start = (u64::from(leaf.start_hi) << 32) | u64::from(leaf.start_lo);
        let is_written = leaf.len.get() <= UNWRITTEN;
        let length = leaf.len.get() - if is_written { 0 } else { UNWRITTEN };
        children.push(Child::Data {
            file_start: leaf.block.into(),
            blocks: start..start + u64::from(length),
            is_written,
        });
    }
    Ok(children)
}
