//! The blocks of a folder.
//!
//! One that outgrows a block gets a hash index. The kernel indexes a folder only at the moment that
//! it takes its second block, so without one every lookup would read the whole folder, for good.

use snapblk_cache::model::block::{BLOCK_BYTES, whole_blocks};

use super::Fields;

/// The number by which ext4 knows [`hash`].
pub const TEA: u8 = 2;
const FOLDER_TYPE: u8 = 2;
const SLOT_BYTES: usize = 8;
/// An index hides behind entries that fill its block: `.` and `..` in the root, an unused one elsewhere.
const ROOT_SLOTS_AT: usize = 32;
const BRANCH_SLOTS_AT: usize = 8;

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub inode: u32,
    pub file_type: u8,
}

impl Entry<'_> {
    fn bytes(&self) -> usize {
        8 + self.name.len().next_multiple_of(4)
    }
}

/// The least hash below a block, and which block of the folder that is.
type Slot = (u32, u32);

/// `None` if two levels of index are not enough.
pub fn blocks(inode: u32, parent: u32, entries: Vec<Entry<'_>>, seed: [u32; 4]) -> Option<Vec<u8>> {
    let dots = [(&b"."[..], inode), (b"..", parent)].map(|(name, inode)| Entry {
        name,
        inode,
        file_type: FOLDER_TYPE,
    });
    if dots.iter().chain(&entries).map(Entry::bytes).sum::<usize>() <= BLOCK_BYTES {
        return Some(block_of(dots.iter().chain(&entries)).into());
    }
    let mut hashed: Vec<_> = entries
        .into_iter()
        .map(|entry| (hash(entry.name, seed), entry))
        .collect();
    hashed.sort_unstable_by_key(|&(hash, _)| hash);

    let (mut blocks, mut slots, mut rest) = (block_of(&dots).to_vec(), Vec::new(), &hashed[..]);
    let mut last_hash = None;
    while let Some(&(first_hash, _)) = rest.first() {
        let totals = rest.iter().scan(0, |total, (_, entry)| {
            *total += entry.bytes();
            Some(*total)
        });
        let (leaf, later) = rest.split_at(totals.take_while(|&total| total <= BLOCK_BYTES).count());
        // The low bit says that names with this hash begin in the leaf before.
        slots.push((
            first_hash | u32::from(last_hash == Some(first_hash)),
            whole_blocks(blocks.len()),
        ));
        blocks.extend(block_of(leaf.iter().map(|(_, entry)| entry)));
        (last_hash, rest) = (leaf.last().map(|&(hash, _)| hash), later);
    }

    let has_branches = slots.len() > capacity(ROOT_SLOTS_AT);
    if has_branches {
        let branch = |leaves: &[Slot]| {
            let mut block = block_of(&[Entry {
                name: b"",
                inode: 0,
                file_type: 0,
            }]);
            write_slots(&mut block, BRANCH_SLOTS_AT, leaves);
            blocks.extend(block);
            (leaves[0].0, whole_blocks(blocks.len()) - 1)
        };
        slots = slots
            .chunks(capacity(BRANCH_SLOTS_AT))
            .map(branch)
            .collect();
    }
    (slots.len() <= capacity(ROOT_SLOTS_AT)).then(|| {
        // The hash, the length of this header, and the levels below the root.
        blocks.set(ROOT_SLOTS_AT - 4, &[TEA, 8, has_branches.into()]);
        write_slots(&mut blocks, ROOT_SLOTS_AT, &slots);
        blocks
    })
}

/// The last entry takes up the rest of the block.
fn block_of<'a>(entries: impl IntoIterator<Item = &'a Entry<'a>>) -> [u8; BLOCK_BYTES] {
    let (mut block, mut at, mut last) = ([0; BLOCK_BYTES], 0, 0);
    for entry in entries {
        block.set32(at, entry.inode);
        block.set16(at + 4, entry.bytes() as u32);
        block.set(at + 6, &[entry.name.len() as u8, entry.file_type]);
        block.set(at + 8, entry.name);
        (last, at) = (at, at + entry.bytes());
    }
    block.set16(last + 4, (BLOCK_BYTES - last) as u32);
    block
}

fn capacity(slots_at: usize) -> usize {
    (BLOCK_BYTES - slots_at) / SLOT_BYTES
}

fn write_slots(block: &mut [u8], slots_at: usize, slots: &[Slot]) {
    for (at, &(hash, child)) in (slots_at..).step_by(SLOT_BYTES).zip(slots) {
        block.set32(at, hash);
        block.set32(at + 4, child);
    }
    // The first slot needs no hash, and has these in its place.
    block.set16(slots_at, capacity(slots_at) as u32);
    block.set16(slots_at + 2, slots.len() as u32);
}

/// Sixteen rounds of the Tiny Encryption Algorithm for each 16 bytes of the name, which are the key.
fn hash(name: &[u8], seed: [u32; 4]) -> u32 {
    let mix = |half: u32, sum: u32, (left, right): (u32, u32)| {
        (half << 4).wrapping_add(left) ^ half.wrapping_add(sum) ^ (half >> 5).wrapping_add(right)
    };
    let mut state = (seed[0], seed[1]);
    for rest in (0..name.len()).step_by(16).map(|at| &name[at..]) {
        let padding = u32::from_le_bytes([rest.len() as u8; 4]);
        let mut key = [padding; 4];
        for (word, bytes) in key.iter_mut().zip(rest.chunks(4)) {
            *word = bytes
                .iter()
                .fold(padding, |word, &byte| word << 8 | u32::from(byte));
        }
        let (mut left, mut right) = state;
        for sum in (1..=16).map(|round| 0x9e37_79b9_u32.wrapping_mul(round)) {
            left = left.wrapping_add(mix(right, sum, (key[0], key[1])));
            right = right.wrapping_add(mix(left, sum, (key[2], key[3])));
        }
        state = (state.0.wrapping_add(left), state.1.wrapping_add(right));
    }
    // The highest even value stands for the end of the folder.
    (state.0 & !1).min(u32::MAX - 3)
}
