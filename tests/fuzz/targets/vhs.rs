//! VHS objects: a sound one, with its frames and its index spoiled, and the index hashed afresh.

#![no_main]

use snapblk_cache::model::block::BLOCK_BYTES;
use snapblk_cache::model::extents::ListKind;
use snapblk_cache::model::format;
use snapblk_fuzz::spoil;

const SKIPPABLE: [u8; 4] = 0x184d_2a5b_u32.to_le_bytes();

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    snapblk_snapshotter::fuzzing::vhs(input);
    let Some((&[frame_blocks, count, in_frames], rest)) = input.split_first_chunk() else {
        return;
    };
    if in_frames >= 0xe0 {
        return with_references(rest);
    }
    let Some((extents, edits)) = rest.split_at_checked(usize::from(count % 8)) else {
        return;
    };
    let (frame_edits, index_edits) =
        edits.split_at((usize::from(in_frames % 4) * 4).min(edits.len()));
    let frame_blocks = u32::from(frame_blocks % 8) + 1;

    let mut index = index_head(ListKind::Blocks, frame_blocks, u32::from(count % 8));
    let (mut end, mut data) = (0, Vec::new());
    for &shape in extents {
        let (start, blocks, zero) = (
            end + u32::from(shape & 3),
            u32::from(shape >> 2 & 3) + 1,
            shape >> 7,
        );
        index.extend(
            [start | u32::from(zero) << 31, blocks]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        data.extend(vec![
            shape;
            if zero == 0 {
                blocks as usize * BLOCK_BYTES
            } else {
                0
            }
        ]);
        end = start + blocks;
    }

    let mut object = object_head(ListKind::Blocks);
    for blocks in data.chunks(frame_blocks as usize * BLOCK_BYTES) {
        let mut frame = zstd::bulk::compress(blocks, 1).unwrap();
        spoil(&mut frame, frame_edits);
        index.extend(&frame.len().to_le_bytes()[..4]);
        index.extend(blake3::hash(blocks).as_bytes());
        object.extend(frame);
    }
    let accepted = is_accepted(object, index, index_edits);
    assert!(accepted || !edits.is_empty(), "a sound object is refused");
});

/// An object with two references, and no frames.
fn with_references(edits: &[u8]) {
    let mut index = index_head(ListKind::References, 64, 2);
    for start in [0, 100] {
        index.extend([start, 10, 7].map(u32::to_le_bytes).as_flattened());
        index.extend([1; 16]);
    }
    let accepted = is_accepted(object_head(ListKind::References), index, edits);
    assert!(accepted || !edits.is_empty(), "a sound object is refused");
}

fn object_head(kind: ListKind) -> Vec<u8> {
    [
        &SKIPPABLE[..],
        &64u32.to_le_bytes(),
        &kind.preamble(format::VHS),
    ]
    .concat()
}

/// All of an index that comes before its entries.
fn index_head(kind: ListKind, frame_blocks: u32, entries: u32) -> Vec<u8> {
    [
        &SKIPPABLE[..],
        &[0; 4],
        &kind.preamble(format::VHS_INDEX),
        &(1u64 << 20).to_le_bytes(),
        &frame_blocks.to_le_bytes(),
        &entries.to_le_bytes(),
    ]
    .concat()
}

/// Ends the index, spoils it, and puts it behind the frames.
fn is_accepted(mut object: Vec<u8>, mut index: Vec<u8>, edits: &[u8]) -> bool {
    index.extend(object.len().to_le_bytes());
    let length = index.len() - 8 + blake3::OUT_LEN;
    index[4..8].copy_from_slice(&length.to_le_bytes()[..4]);
    spoil(&mut index, edits);
    object.extend(&index);
    object.extend(blake3::hash(&index).as_bytes());
    snapblk_snapshotter::fuzzing::vhs(&object)
}
