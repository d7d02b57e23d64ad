//! Remembers why each frame of a layer was fetched, and when it was evicted, so that eviction can tell cold frames.
//!
//! The file has a little-endian `u64` for each frame: its two lowest bits give the kind of [`FrameHistory`], and the
//! rest give the number. It is only advice, so it is never synced, and a failed write is ignored.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use super::file_names::HISTORY;
use super::folder::Layer;
use crate::host::root::Root;
use crate::model::frames::MAX_FRAMES;
use crate::model::id::LayerId;

const ENTRY_BYTES: usize = size_of::<u64>();
const KIND_BITS: u32 = 2;

/// The last thing that is known to have happened to a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameHistory {
    /// Nothing. If the frame is here, it came with the rest of its layer.
    Unknown,
    /// A miss fetched it at this time, and nothing shows that it will be read again.
    ReadOnce(SystemTime),
    /// It was fetched at this time because of a hint, or soon after it had been evicted.
    Reused(SystemTime),
    /// It was evicted when the root's total of evicted bytes was this.
    Evicted(u64),
}

impl FrameHistory {
    fn encode(self) -> [u8; ENTRY_BYTES] {
        let (kind, number) = match self {
            Self::Unknown => (0, 0),
            Self::ReadOnce(time) => (1, microseconds(time)),
            Self::Reused(time) => (2, microseconds(time)),
            Self::Evicted(total_bytes) => (3, total_bytes),
        };
        (number << KIND_BITS | kind).to_le_bytes()
    }

    fn decode(bytes: [u8; ENTRY_BYTES]) -> Self {
        let entry = u64::from_le_bytes(bytes);
        let number = entry >> KIND_BITS;
        let time = SystemTime::UNIX_EPOCH + Duration::from_micros(number);
        match entry % (1 << KIND_BITS) {
            0 => Self::Unknown,
            1 => Self::ReadOnce(time),
            2 => Self::Reused(time),
            _ => Self::Evicted(number),
        }
    }
}

fn microseconds(time: SystemTime) -> u64 {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH);
    u64::try_from(since_epoch.unwrap_or_default().as_micros()).unwrap_or(0)
}

/// The open history of one layer.
#[derive(Debug)]
pub struct History {
    /// There is none if it could not be made, as on a full disk.
    file: Option<File>,
}

impl History {
    /// Opens a layer's history, and starts one if it has none.
    pub fn of(layer: &Layer) -> Self {
        Self {
            file: layer.create_file(HISTORY).ok(),
        }
    }

    /// The history of a layer's first frames. Nothing is known of the others.
    pub fn read_all(root: &Root, id: LayerId) -> Vec<FrameHistory> {
        let bytes = fs::read(root.layer(id).join(HISTORY)).unwrap_or_default();
        let (entries, _) = bytes.as_chunks();
        let entries = entries.iter().take(MAX_FRAMES as usize);
        entries.copied().map(FrameHistory::decode).collect()
    }

    /// The history of one frame.
    pub fn get(&self, frame: usize) -> FrameHistory {
        let mut entry = [0; ENTRY_BYTES];
        if let Some(file) = &self.file {
            let _ = file.read_at(&mut entry, offset_of(frame));
        }
        FrameHistory::decode(entry)
    }

    /// Replaces the history of one frame.
    pub fn set(&self, frame: usize, history: FrameHistory) {
        if let Some(file) = &self.file {
            let _ = file.write_at(&history.encode(), offset_of(frame));
        }
    }

    /// Forgets the history of every frame.
    pub fn clear(&self) {
        if let Some(file) = &self.file {
            let _ = file.set_len(0);
        }
    }
}

fn offset_of(frame: usize) -> u64 {
    (frame * ENTRY_BYTES) as u64
}
