//! The files of the history, and their lines.

use std::fs;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::host::root::Root;
use crate::model::error::if_present;
use crate::model::event::Event;

/// A segment of this length gets no more events.
pub const SEGMENT_BYTES: u64 = 4 << 20;
pub const MAX_SEGMENTS: usize = 16;

const EXTENSION: &str = ".jsonl";

/// One line of a segment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recorded {
    /// Its place in the history.
    pub cursor: u64,
    /// When it was recorded, in RFC 3339 and UTC.
    pub time: String,
    /// What has happened.
    #[serde(flatten)]
    pub event: Event,
}

impl Recorded {
    /// Returns `None` for a line that a crash or a full disk has torn.
    pub(super) fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok()
    }
}

/// The segment whose events follow this cursor.
pub fn path(root: &Root, after: u64) -> PathBuf {
    root.events().join(format!("{after}{EXTENSION}"))
}

/// For each segment, oldest first, the cursor that its events follow.
pub fn list(root: &Root) -> io::Result<Vec<u64>> {
    let mut segments = Vec::new();
    for entry in if_present(fs::read_dir(root.events()))?
        .into_iter()
        .flatten()
    {
        let name = entry?.file_name();
        let stem = name.to_str().and_then(|name| name.strip_suffix(EXTENSION));
        segments.extend(stem.and_then(|stem| stem.parse::<u64>().ok()));
    }
    segments.sort_unstable();
    Ok(segments)
}
