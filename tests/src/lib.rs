//! What the end-to-end tests and the benchmarks drive snapblk with. It shares no code with the product,
//! and reaches it only through its binaries and sockets. Anything that goes wrong here panics.

pub mod client;
pub mod filesystem;
pub mod guest;
pub mod host;
pub mod link;
pub mod messages;
pub mod minio;
pub mod nested;
pub mod nginx;
pub mod own;
pub mod packaged;
pub mod population;
pub mod process;
pub mod proxy;
pub mod ring;
pub mod seaweed;
pub mod stamps;

/// 4 KiB.
pub const BLOCK: usize = 4096;
/// 1 MiB.
pub const MIB: usize = 1 << 20;

/// Bytes that do not compress, and are the same for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Like `assert_eq!` for disk images, but names the first sector that differs and prints neither.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "lengths differ");
    let sector = actual
        .chunks(512)
        .zip(expected.chunks(512))
        .position(|(a, b)| a != b);
    assert_eq!(sector, None, "a sector differs");
}
