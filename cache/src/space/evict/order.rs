//! Decides which frames are cold.
//!
//! A read that hits leaves no trace, since a worker can write to no shared layer. So a frame shows that it is in use by
//! being missed again soon after its eviction. Until then it counts as *read once*.
//!
//! Of the frames that were read once, the newest go first. A long scan then keeps replacing its own last frames, and
//! what was cached before it stays.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use crate::layer::FrameHistory;
use crate::model::id::LayerId;

/// The newest frames that were read once are kept up to one part in this many of the limit.
const NEWEST_DIVISOR: u64 = 25;
/// They are kept up to this at least, which has room for a reader's readahead.
const MIN_NEWEST_BYTES: u64 = 8 << 20;
/// A frame that had to be fetched again is kept for this long. So a request ends, however small the cache is.
const REUSED_MIN_AGE: Duration = Duration::from_secs(1);
/// In a cache smaller than this, a frame counts as reused as it would in one of this size.
const MIN_REUSE_DISTANCE_BYTES: u64 = 32 << 20;

/// A frame that is on this host, and that may be evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Candidate {
    pub layer: LayerId,
    pub frame: usize,
    pub bytes: u64,
    /// When the frame arrived, or for one that came with its whole layer, the beginning of time.
    pub arrived: SystemTime,
    pub layer_last_used: SystemTime,
}

/// The frames that are too new to be evicted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spared {
    read_once_bytes: u64,
    reused_since: SystemTime,
}

impl Spared {
    pub fn now(limit_bytes: u64) -> Self {
        Self {
            read_once_bytes: MIN_NEWEST_BYTES.max(limit_bytes / NEWEST_DIVISOR),
            reused_since: SystemTime::now() - REUSED_MIN_AGE,
        }
    }
}

/// What to record for a frame that a miss has fetched. `evicted_bytes` is the root's total now.
///
/// It counts as reused if a cache of twice the size would still have had it.
pub fn history_of_miss(before: FrameHistory, evicted_bytes: u64, limit_bytes: u64) -> FrameHistory {
    let now = SystemTime::now();
    match before {
        FrameHistory::Evicted(then)
            if evicted_bytes.abs_diff(then) <= limit_bytes.max(MIN_REUSE_DISTANCE_BYTES) =>
        {
            FrameHistory::Reused(now)
        }
        _ => FrameHistory::ReadOnce(now),
    }
}

/// Puts frames that were read once in the order of their eviction.
pub(super) fn of_read_once(mut frames: Vec<Candidate>, spared: Option<Spared>) -> Vec<Candidate> {
    frames.sort_unstable_by_key(|frame| Reverse((frame.arrived, frame.frame)));

    let spared_bytes = spared.map_or(0, |spared| spared.read_once_bytes);
    let mut newer_bytes = 0;
    frames.retain(|frame| {
        let is_spared = newer_bytes < spared_bytes;
        newer_bytes += frame.bytes;
        !is_spared
    });
    frames
}

/// Puts the other frames in the order of their eviction. Those of the layer that was used longest ago go first, and
/// within a layer, those that have never had to be fetched again.
pub(super) fn of_others(mut frames: Vec<Candidate>, spared: Option<Spared>) -> Vec<Candidate> {
    if let Some(spared) = spared {
        frames.retain(|frame| frame.arrived < spared.reused_since);
    }
    frames.sort_unstable_by_key(|frame| {
        let last_used = frame.arrived.max(frame.layer_last_used);
        (last_used, frame.arrived, frame.layer, Reverse(frame.frame))
    });
    frames
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    /// A frame of 4 MiB.
    fn frame(frame: usize, arrived: SystemTime, layer_last_used: SystemTime) -> Candidate {
        Candidate {
            layer: LayerId::from_bytes([0; 16]),
            frame,
            bytes: 4 * MIB,
            arrived,
            layer_last_used,
        }
    }

    fn numbers(frames: &[Candidate]) -> Vec<usize> {
        frames.iter().map(|frame| frame.frame).collect()
    }

    #[test]
    fn a_scan_loses_its_own_last_frames_except_for_those_that_it_may_be_about_to_read() {
        let scan = Vec::from_iter((0..5).map(|n| frame(n, at(n as u64), at(0))));
        let order = of_read_once(scan.clone(), Some(Spared::now(100 * MIB)));
        assert_eq!(numbers(&order), [2, 1, 0]);
        assert_eq!(numbers(&of_read_once(scan, None)), [4, 3, 2, 1, 0]);
    }

    #[test]
    fn a_reused_frame_outlasts_its_layer_and_one_that_has_just_come_back_is_spared() {
        let frames = vec![
            frame(0, at(50), at(10)),
            frame(1, at(0), at(10)),
            frame(2, at(5), at(20)),
            frame(3, at(0), at(20)),
            frame(4, SystemTime::now(), at(10)),
        ];
        let order = of_others(frames, Some(Spared::now(0)));
        assert_eq!(numbers(&order), [1, 3, 2, 0]);
    }

    #[test]
    fn only_a_frame_that_is_missed_soon_after_its_eviction_counts_as_reused() {
        let is_reused = |before| {
            let history = history_of_miss(before, 1000 * MIB, 100 * MIB);
            matches!(history, FrameHistory::Reused(_))
        };
        assert!(is_reused(FrameHistory::Evicted(900 * MIB)));
        assert!(!is_reused(FrameHistory::Evicted(899 * MIB)));
        assert!(!is_reused(FrameHistory::Unknown));
    }
}
