//! The blocks in which two stacks differ.

use std::io;

use crate::layer::stack::Stack;
use crate::model::block::{BLOCK_BYTES, Block, Extent, ZERO_BLOCK};
use crate::model::extents::{Content, Extents};
use crate::model::limits::MAX_BLOCKS;

const STEP_BLOCKS: u32 = 256;

/// Where `new` reads otherwise than `old`, and whether it has data or zeroes there.
///
/// Blocks that come from one layer in both are the same without a look. The rest are compared, since
/// a merge moves blocks to another layer, and a guest may write what was there before.
pub fn diff(old: &Stack, new: &Stack) -> io::Result<Extents> {
    let (mut differing, mut rest) = (Extents::default(), Extent::new(Block(0), MAX_BLOCKS));
    let (mut was, mut is) = (Vec::new(), Vec::new());
    while !rest.is_empty() {
        let (old_layer, end) = old.source(rest);
        let (new_layer, end) = new.source(rest.until(end));
        for piece in (old_layer != new_layer)
            .then(|| rest.until(end).pieces(STEP_BLOCKS))
            .into_iter()
            .flatten()
        {
            for (stack, bytes) in [(old, &mut was), (new, &mut is)] {
                bytes.resize(piece.bytes(), 0);
                stack.read(piece, bytes)?;
            }
            let blocks = piece
                .pieces(1)
                .zip(was.chunks(BLOCK_BYTES).zip(is.chunks(BLOCK_BYTES)));
            for (block, (_, is)) in blocks.filter(|(_, (was, is))| was != is) {
                differing.push(
                    block,
                    if is == ZERO_BLOCK {
                        Content::Zero
                    } else {
                        Content::Data
                    },
                );
            }
        }
        rest.start = end;
    }
    Ok(differing)
}
