//! Finds the blocks in which two stacks differ.

use std::io;

use super::stack::Stack;
use crate::model::block::{BLOCK_BYTES, Block, Extent, ZERO_BLOCK};
use crate::model::extents::{Content, Extents};
use crate::model::limits::MAX_BLOCKS;

/// The most blocks that are read from each stack at once.
const STEP_BLOCKS: u32 = 256;

/// The blocks that read differently in `new` than in `old`, and whether `new` has data or zeroes
/// there.
///
/// Blocks that come from the same layer in both stacks are equal, and are not read. The rest are
/// compared, since a merge moves blocks to another layer, and a guest may write what was there
/// before.
pub fn diff(old: &Stack, new: &Stack) -> io::Result<Extents> {
    let mut differing = Extents::default();
    let mut old_bytes = Vec::new();
    let mut new_bytes = Vec::new();

    let mut rest = Extent::new(Block(0), MAX_BLOCKS);
    while !rest.is_empty() {
        // In `run`, each stack reads from a single layer, or has none.
        let (old_layer, old_end) = old.source(rest);
        let (new_layer, end) = new.source(rest.until(old_end));
        let run = rest.until(end);

        if old_layer != new_layer {
            for piece in run.pieces(STEP_BLOCKS) {
                read_into(old, piece, &mut old_bytes)?;
                read_into(new, piece, &mut new_bytes)?;
                push_differing(piece, &old_bytes, &new_bytes, &mut differing);
            }
        }
        rest.start = end;
    }
    Ok(differing)
}

fn read_into(stack: &Stack, extent: Extent, buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.resize(extent.bytes(), 0);
    stack.read(extent, buffer)
}

/// Compares two versions of the bytes of `extent`, block by block.
fn push_differing(extent: Extent, old: &[u8], new: &[u8], differing: &mut Extents) {
    let pairs = old.chunks(BLOCK_BYTES).zip(new.chunks(BLOCK_BYTES));
    for (block, (old, new)) in extent.pieces(1).zip(pairs) {
        if old == new {
            continue;
        }
        let content = if new == ZERO_BLOCK {
            Content::Zero
        } else {
            Content::Data
        };
        differing.push(block, content);
    }
}
