//! Cuts the frames to download into ranges, one for each request, and spreads those over threads.

use std::ops::Range;

use snapblk_cache::Result;

use super::object::Buffers;
use crate::parallel;
use crate::progress::Progress;
use crate::vhs::Index;

/// One connection to S3 carries about 90 MB/s, and one CPU decompresses what four of them bring. Two more cover the
/// wait for each first byte.
const STREAMS_PER_CPU: usize = 6;
const MIN_STREAMS: usize = 2 * STREAMS_PER_CPU;
const MAX_STREAMS: usize = 64;
/// The memory that all streams may use together. Each has one frame twice: compressed, and decompressed.
const MAX_BUFFER_BYTES: usize = 96 << 20;
const MIN_RANGE_BYTES: u64 = 1 << 20;
const MAX_RANGE_BYTES: u64 = 32 << 20;

/// The frames to download of one object.
pub struct WantedFrames<'a> {
    pub index: &'a Index,
    /// Their numbers, in ascending order.
    pub frames: Vec<usize>,
}

impl WantedFrames<'_> {
    fn stored_bytes(&self) -> u64 {
        let frames = self.frames.iter();
        frames.map(|&frame| self.index.stored_bytes(frame)).sum()
    }
}

/// Consecutive frames of one object, which one request fetches.
pub struct FrameRange {
    /// The object's position among those that are wanted.
    pub object: usize,
    pub frames: Range<usize>,
}

/// How many streams keep this host's CPUs busy.
pub fn streams() -> usize {
    (parallel::cpus() * STREAMS_PER_CPU).clamp(MIN_STREAMS, MAX_STREAMS)
}

/// Begins a stage of progress, and has many threads `fetch` the wanted frames. Returns their compressed length.
pub fn in_ranges(
    wanted: &[WantedFrames<'_>],
    stage: &str,
    progress: &Progress,
    fetch: impl Fn(&mut Buffers, &FrameRange) -> Result<()> + Sync,
) -> Result<u64> {
    let total_bytes = wanted.iter().map(WantedFrames::stored_bytes).sum();
    let largest_frame_bytes = wanted
        .iter()
        .map(|object| object.index.frames.frame_bytes())
        .max()
        .unwrap_or(1);
    let streams = streams().min(MAX_BUFFER_BYTES / (2 * largest_frame_bytes));
    let ranges = cut(wanted, total_bytes, streams);

    progress.stage(stage, total_bytes);
    parallel::map(streams, &ranges, fetch)?;
    Ok(total_bytes)
}

/// The ranges shrink as the work runs out: long ones save round trips, and short ones let the streams end together.
fn cut(wanted: &[WantedFrames<'_>], total_bytes: u64, streams: usize) -> Vec<FrameRange> {
    let mut ranges: Vec<FrameRange> = Vec::new();
    let mut remaining_bytes = total_bytes;
    for (object, WantedFrames { index, frames }) in wanted.iter().enumerate() {
        // How much more the last range may take. No range goes on into another object.
        let mut room_bytes = 0;
        for &frame in frames {
            match ranges.last_mut() {
                Some(last) if room_bytes > 0 && last.frames.end == frame => last.frames.end += 1,
                _ => {
                    ranges.push(FrameRange {
                        object,
                        frames: frame..frame + 1,
                    });
                    let share_bytes = remaining_bytes / streams as u64;
                    room_bytes = share_bytes.clamp(MIN_RANGE_BYTES, MAX_RANGE_BYTES);
                }
            }
            let frame_bytes = index.stored_bytes(frame);
            room_bytes = room_bytes.saturating_sub(frame_bytes);
            remaining_bytes -= frame_bytes;
        }
    }
    ranges
}
