//! What a command's process tells the simulation.

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::catalog::Entry;

use super::contents::Contents;

/// One thing that a command has acknowledged. If its last report is not `Ended`, it was killed.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// A disk was created, reverted or served, and then had these contents. There are none if it
    /// could not be read.
    DiskReady(Option<Contents>),
    Wrote {
        tag: u8,
    },
    Took(Entry),
    Imported {
        tag: String,
        entry: Entry,
    },
    Pushed(Entry),
    Exported {
        entry: Entry,
        contents: Contents,
    },
    Evicted {
        layers: usize,
        frames: usize,
    },
    Ended(Result<()>),
}
