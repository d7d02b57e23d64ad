//! Finds the blocks in which two stacks differ.

use std::io;

use super::stack::Stack;
use crate::model::block::{self, BLOCK_BYTES, Extent, ZERO_BLOCK};
use crate::model::extents::{Content, Extents};

/// The most blocks that are read from each stack at once.
const STEP_BLOCKS: u32 = 256;

/// The blocks that do not come from the same place in both stacks. All others are equal.
pub fn candidates(old: &Stack, new: &Stack) -> Vec<Extent> {
    let mut candidates = Vec::new();
    let mut rest = Extent::WHOLE_DISK;
    while !rest.is_empty() {
        // In `run`, each stack reads from a single place, or has none.
        let (old_source, old_end) = old.source(rest);
        let (new_source, end) = new.source(rest.until(old_end));
        if old_source != new_source {
            block::append(&mut candidates, rest.until(end));
        }
        rest.start = end;
    }
    candidates
}

/// Those of the [`candidates`] that read differently in `new` than in `old`, and whether `new` has data
/// or zeroes there.
///
/// They must be compared, since a merge moves blocks to another layer, and a guest may write what was
/// there before.
pub fn diff(old: &Stack, new: &Stack, candidates: &[Extent]) -> io::Result<Extents> {
    let mut differing = Extents::default();
    let mut old_bytes = Vec::new();
    let mut new_bytes = Vec::new();
    for piece in candidates.iter().flat_map(|run| run.pieces(STEP_BLOCKS)) {
        read_into(old, piece, &mut old_bytes)?;
        read_into(new, piece, &mut new_bytes)?;
        push_differing(piece, &old_bytes, &new_bytes, &mut differing);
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
