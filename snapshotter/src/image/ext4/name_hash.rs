//! The hash by which a folder's index orders its names: ext4's use of the Tiny Encryption
//! Algorithm (TEA).

/// The number by which ext4 knows this hash.
pub const VERSION_TEA: u8 = 2;

const KEY_BYTES: usize = 16;
const ROUNDS: u32 = 16;
const DELTA: u32 = 0x9e37_79b9;
/// The next even value stands for the end of the folder.
const MAX_HASH: u32 = u32::MAX - 3;

/// Encrypts the seed with each 16 bytes of the name in turn as the key. The result is even,
/// because the index has a use of its own for the low bit.
pub fn hash(name: &[u8], seed: [u32; 4]) -> u32 {
    let mut state = [seed[0], seed[1]];
    for start in (0..name.len()).step_by(KEY_BYTES) {
        let encrypted = encrypt(state, key(&name[start..]));
        state[0] = state[0].wrapping_add(encrypted[0]);
        state[1] = state[1].wrapping_add(encrypted[1]);
    }
    (state[0] & !1).min(MAX_HASH)
}

/// The first 16 bytes of what is left of a name. If there are fewer, their count is the padding.
fn key(rest: &[u8]) -> [u32; 4] {
    let padding = u32::from_le_bytes([rest.len() as u8; 4]);
    let mut key = [padding; 4];
    for (word, bytes) in key.iter_mut().zip(rest.chunks(4)) {
        for &byte in bytes {
            *word = (*word << 8) | u32::from(byte);
        }
    }
    key
}

fn encrypt([mut left, mut right]: [u32; 2], key: [u32; 4]) -> [u32; 2] {
    for round in 1..=ROUNDS {
        let sum = DELTA.wrapping_mul(round);
        left = left.wrapping_add(mix(right, sum, key[0], key[1]));
        right = right.wrapping_add(mix(left, sum, key[2], key[3]));
    }
    [left, right]
}

fn mix(half: u32, sum: u32, first_key: u32, second_key: u32) -> u32 {
    let shifted_up = (half << 4).wrapping_add(first_key);
    let shifted_down = (half >> 5).wrapping_add(second_key);
    shifted_up ^ half.wrapping_add(sum) ^ shifted_down
}
