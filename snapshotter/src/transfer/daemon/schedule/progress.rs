//! How far one layer's frames have come, and when its bulk fetch may go on after a failure.

use std::ops::Range;
use std::time::{Duration, Instant};

/// A task grows to this stored length, which takes a third of a round trip to arrive.
const TASK_BYTES: u64 = 1 << 20;
/// A task also stops growing at this many frames, which take a few milliseconds to decompress.
const TASK_FRAMES: usize = 12;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// After this many doublings, the pause is past the longest.
const MAX_DOUBLINGS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameState {
    /// Nobody has asked for the frame.
    Missing,
    /// The hints say that a guest will soon read it.
    Hinted,
    /// A guest waits for it.
    Wanted,
    /// A task is fetching it.
    Claimed,
    Here,
}

struct Frame {
    state: FrameState,
    /// Whether the bulk fetch is to bring it.
    is_needed: bool,
    stored_bytes: u32,
}

/// Neighbouring frames that a task has claimed.
pub struct Claim {
    pub frames: Range<usize>,
    pub stored_bytes: u64,
}

impl Frame {
    fn is_lacking(&self) -> bool {
        self.is_needed && self.state != FrameState::Here
    }
}

pub struct LayerProgress {
    /// The position of its store among the schedule's.
    pub store: usize,
    frames: Vec<Frame>,
    /// The length of a frame once it is decompressed.
    pub frame_bytes: usize,
    /// Where the bulk fetch goes on, if the layer is part of it.
    cursor: Option<usize>,
    /// The failures since the last arrival.
    pub failures: u32,
    /// When the bulk fetch may try again. While this is set, frames behind the cursor may be missing.
    paused_until: Option<Instant>,
}

impl LayerProgress {
    pub fn new(
        store: usize,
        frame_bytes: usize,
        stored_bytes: impl Iterator<Item = u32>,
        missing: impl Iterator<Item = usize>,
    ) -> Self {
        let mut frames = Vec::new();
        for stored_bytes in stored_bytes {
            frames.push(Frame {
                state: FrameState::Here,
                is_needed: false,
                stored_bytes,
            });
        }
        for frame in missing {
            frames[frame].state = FrameState::Missing;
        }
        Self {
            store,
            frames,
            frame_bytes,
            cursor: None,
            failures: 0,
            paused_until: None,
        }
    }

    pub fn state(&self, frame: usize) -> Option<FrameState> {
        Some(self.frames.get(frame)?.state)
    }

    pub fn set_state(&mut self, frame: usize, state: FrameState) {
        if let Some(frame) = self.frames.get_mut(frame) {
            frame.state = state;
        }
    }

    /// Returns whether any needed frame was among these, and was taken to be here.
    pub fn note_missing(&mut self, frames: impl Iterator<Item = usize>) -> bool {
        let mut has_lost_needed = false;
        for frame in frames {
            if let Some(frame) = self.frames.get_mut(frame)
                && frame.state == FrameState::Here
            {
                frame.state = FrameState::Missing;
                has_lost_needed |= frame.is_needed;
            }
        }
        has_lost_needed
    }

    pub fn is_in_bulk_fetch(&self) -> bool {
        self.cursor.is_some()
    }

    pub fn start_bulk_fetch(&mut self) {
        self.cursor = Some(0);
    }

    /// Returns whether any of these frames is missing, and was not needed before.
    pub fn need(&mut self, frames: impl Iterator<Item = usize>) -> bool {
        let mut has_grown = false;
        for frame in frames {
            if let Some(frame) = self.frames.get_mut(frame)
                && !frame.is_needed
            {
                frame.is_needed = true;
                has_grown |= frame.is_lacking();
            }
        }
        has_grown
    }

    /// The stored length of the needed frames that have not arrived.
    pub fn absent_bytes(&self) -> u64 {
        let absent = self.frames.iter().filter(|frame| frame.is_lacking());
        absent.map(|frame| u64::from(frame.stored_bytes)).sum()
    }

    /// The space that those frames will take.
    pub fn incoming_bytes(&self) -> u64 {
        let absent = self.frames.iter().filter(|frame| frame.is_lacking());
        (absent.count() * self.frame_bytes) as u64
    }

    /// Whether some frame has been asked for, and has not arrived.
    pub fn has_pending_frames(&self) -> bool {
        use FrameState::{Claimed, Hinted, Wanted};
        self.frames
            .iter()
            .any(|frame| matches!(frame.state, Hinted | Wanted | Claimed))
    }

    /// When the pause after a failure ends, if the bulk fetch is in one.
    pub fn pause_end(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|&until| until > now)
    }

    /// Moves the bulk fetch's cursor to the next missing frame, and returns that frame.
    pub fn advance_cursor(&mut self) -> Option<usize> {
        let cursor = self.cursor.unwrap_or(0);
        let ahead = cursor..self.frames.len();
        // Frames that failed were left behind, for another pass.
        let behind = if self.paused_until.is_some() {
            0..cursor
        } else {
            0..0
        };

        let mut candidates = ahead.chain(behind);
        let next = candidates.find(|&frame| {
            self.frames[frame].is_needed && self.frames[frame].state == FrameState::Missing
        });
        if next.is_some() {
            self.cursor = next;
        } else {
            self.cursor = Some(self.frames.len());
            self.paused_until = None;
        }
        next
    }

    /// Claims a frame, and as many of its neighbours in the same state as fit into a task.
    pub fn claim_around(&mut self, frame: usize) -> Claim {
        let state = self.frames[frame].state;
        let mut frames = frame..frame + 1;
        let mut stored_bytes = u64::from(self.frames[frame].stored_bytes);
        while frames.len() < TASK_FRAMES {
            let room = TASK_BYTES.saturating_sub(stored_bytes);
            if let Some(bytes) = self.joining_bytes(frames.end, state, room) {
                frames.end += 1;
                stored_bytes += bytes;
            } else if frames.start > 0
                && let Some(bytes) = self.joining_bytes(frames.start - 1, state, room)
            {
                frames.start -= 1;
                stored_bytes += bytes;
            } else {
                break;
            }
        }

        for frame in &mut self.frames[frames.clone()] {
            frame.state = FrameState::Claimed;
        }
        Claim {
            frames,
            stored_bytes,
        }
    }

    /// A frame's stored length, if the frame is in this state and fits into `room`.
    fn joining_bytes(&self, frame: usize, state: FrameState, room: u64) -> Option<u64> {
        let frame = self.frames.get(frame)?;
        let bytes = u64::from(frame.stored_bytes);
        let is_asked_for = frame.is_needed || state != FrameState::Missing;
        (frame.state == state && is_asked_for && bytes <= room).then_some(bytes)
    }

    /// Ends a claim. Those of its frames that did not arrive are missing again, and the bulk fetch pauses.
    pub fn release(&mut self, claimed: &Range<usize>, now: Instant) {
        let mut has_failed = false;
        for frame in self.frames.get_mut(claimed.clone()).unwrap_or_default() {
            if frame.state == FrameState::Claimed {
                frame.state = FrameState::Missing;
                has_failed = true;
            }
        }

        // Tasks that fail side by side count once.
        if has_failed && self.pause_end(now).is_none() {
            let pause = FIRST_PAUSE * (1 << self.failures.min(MAX_DOUBLINGS));
            self.paused_until = Some(now + pause.min(LONGEST_PAUSE));
            self.failures += 1;
        }
        if self.cursor.is_some_and(|cursor| claimed.contains(&cursor)) {
            self.cursor = Some(claimed.end);
        }
    }
}
