//! Numbered writes, from which any later image of the disk shows exactly which of them it holds.
//!
//! Write `n`, counted from 1, fills one block with `n`. The blocks are taken in a scattered order, and
//! again from the start once all are used. The disk starts as zeroes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::BLOCK;
use crate::client::{Client, OK};

/// The blocks that are written.
pub const SPAN_BLOCKS: usize = 512;
/// Their length.
pub const SPAN_BYTES: usize = SPAN_BLOCKS * BLOCK;

fn block_of(stamp: usize) -> usize {
    stamp * 217 % SPAN_BLOCKS
}

/// A writer's progress, which other threads watch.
#[derive(Debug, Default)]
pub struct Stamper {
    /// The last write that completed.
    pub completed: AtomicUsize,
    /// The last write that a completed flush covers.
    pub flushed: AtomicUsize,
    /// Set this to stop the writer.
    pub stop: AtomicBool,
}

impl Stamper {
    /// Writes one stamp after another, with a flush after every `flush_every`, until it is stopped or
    /// a request fails. Returns the last status.
    pub fn write(&self, client: &mut Client, flush_every: usize) -> u8 {
        let mut status = OK;
        while status == OK && !self.stop.load(SeqCst) {
            let stamp = self.completed.load(SeqCst) + 1;
            status = client.try_write(
                block_of(stamp) * BLOCK,
                &stamp.to_le_bytes().repeat(BLOCK / 8),
            );
            self.completed.fetch_add(usize::from(status == OK), SeqCst);
            if status == OK && stamp.is_multiple_of(flush_every) {
                status = client.try_flush();
                self.flushed
                    .fetch_max(if status == OK { stamp } else { 0 }, SeqCst);
            }
        }
        status
    }

    /// Runs `meanwhile` beside the writer, then stops that. Also returns the writer's last status.
    pub fn beside<T>(
        &self,
        client: &mut Client,
        flush_every: usize,
        meanwhile: impl FnOnce() -> T,
    ) -> (T, u8) {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        self.stop.store(false, SeqCst);
        std::thread::scope(|scope| {
            let (writer, stop) = (
                scope.spawn(|| self.write(client, flush_every)),
                Stop(&self.stop),
            );
            let value = meanwhile();
            drop(stop);
            (value, writer.join().expect("the writer does not panic"))
        })
    }
}

/// The stamp in each sector, which must be whole and in its own block.
#[track_caller]
fn sectors(image: &[u8]) -> Vec<usize> {
    let stamp_of = |(sector, bytes): (usize, &[u8])| {
        let stamp = usize::from_le_bytes(bytes[..8].try_into().expect("that is eight bytes"));
        assert!(
            bytes == stamp.to_le_bytes().repeat(64),
            "sector {sector} is torn"
        );
        assert!(
            stamp == 0 || block_of(stamp) == sector / 8,
            "sector {sector} holds another block's stamp {stamp}"
        );
        stamp
    };
    image[..SPAN_BYTES]
        .chunks(512)
        .enumerate()
        .map(stamp_of)
        .collect()
}

/// Checks that no sector is torn, and that each holds its last write up to `stamp`, or a later one.
/// Returns the highest stamp.
#[track_caller]
pub fn assert_has_all_up_to(image: &[u8], stamp: usize) -> usize {
    let sectors = sectors(image);
    for wanted in stamp.saturating_sub(SPAN_BLOCKS) + 1..=stamp {
        let found = &sectors[block_of(wanted) * 8..][..8];
        assert!(
            found.iter().all(|&found| found >= wanted),
            "write {wanted} of {stamp} is lost: {found:?}"
        );
    }
    sectors.into_iter().max().unwrap_or(0)
}

/// Checks that the image is the disk at one instant, and returns the last write that it holds.
#[track_caller]
pub fn instant_of(image: &[u8]) -> usize {
    assert_has_all_up_to(image, assert_has_all_up_to(image, 0))
}
