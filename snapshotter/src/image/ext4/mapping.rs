//! Where a file's blocks lie, and the extent tree that says so.

use snapblk_cache::Result;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, whole_blocks};

use super::Fields;
use super::inode::{Inode, MAP_BYTES};
use super::volume::Volume;

const MAGIC: u32 = 0xf30a;
/// The length of a node's header, and of each of its slots.
const SLOT_BYTES: usize = 12;

/// A slot starts with the first block of the file that it covers.
type Slot = [u8; SLOT_BYTES];

/// Runs of a file's blocks, in order: where each starts in the file, and where it lies on the disk.
///
/// Tables part one group's data from the next, so no run is longer than an extent can be.
#[derive(Default)]
pub struct Mapping(Vec<(Block, Extent)>);

impl Mapping {
    /// Finds room for the file's blocks from `start` on, and writes `bytes` there.
    pub fn write(
        &mut self,
        mut start: Block,
        mut bytes: &[u8],
        volume: &mut Volume<'_>,
    ) -> Result<()> {
        while !bytes.is_empty() {
            let run = self.extend(start, whole_blocks(bytes.len()), volume)?;
            volume.write(run.start, &bytes[..run.bytes()])?;
            (start, bytes) = (start + run.blocks(), &bytes[run.bytes()..]);
        }
        Ok(())
    }

    /// Finds room for at least one of the file's `blocks` blocks from `start` on.
    pub fn extend(&mut self, start: Block, blocks: u32, volume: &mut Volume<'_>) -> Result<Extent> {
        let run = volume.allocate(blocks)?;
        match self.0.last_mut() {
            Some((from, last)) if *from + last.blocks() == start && last.end == run.start => {
                last.end = run.end
            }
            _ => self.0.push((start, run)),
        }
        Ok(run)
    }

    /// Writes the tree from its leaves up, until a level fits in the inode.
    pub fn attach(self, inode: &mut Inode, size_bytes: u64, volume: &mut Volume<'_>) -> Result<()> {
        let mut blocks: u64 = self.0.iter().map(|(_, run)| u64::from(run.blocks())).sum();
        let leaf = |(start, run): (Block, Extent)| {
            let mut slot = [0; SLOT_BYTES];
            slot.set32(0, start.0);
            slot.set16(4, run.blocks());
            slot.set32(8, run.start.0);
            slot
        };
        let (mut slots, mut depth): (Vec<Slot>, _) = (self.0.into_iter().map(leaf).collect(), 0);
        while slots.len() > capacity(MAP_BYTES) {
            let branch = |children: &[Slot]| {
                let mut slot = [0; SLOT_BYTES];
                slot.set(0, &children[0][..4]);
                slot.set32(4, volume.add_block(&node(children, depth))?.0);
                Ok(slot)
            };
            slots = slots
                .chunks(capacity(BLOCK_BYTES))
                .map(branch)
                .collect::<Result<_>>()?;
            (blocks, depth) = (blocks + slots.len() as u64, depth + 1);
        }
        inode.set_extents(&node(&slots, depth), blocks, size_bytes);
        Ok(())
    }
}

fn capacity(node_bytes: usize) -> usize {
    node_bytes / SLOT_BYTES - 1
}

fn node<const BYTES: usize>(slots: &[Slot], depth: u32) -> [u8; BYTES] {
    let mut node = [0; BYTES];
    node.set16(0, MAGIC);
    node.set16(2, slots.len() as u32);
    node.set16(4, capacity(BYTES) as u32);
    node.set16(6, depth);
    node.set(SLOT_BYTES, slots.as_flattened());
    node
}
