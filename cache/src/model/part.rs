//! The parts of a record: its disk, and the memory and the state of a suspended VM.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::id::RecordId;

/// One of the things that a record can hold. Each is a stack of layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// What the guest sees as its drive.
    Disk,
    /// The guest's memory, as the VMM lays it out in a file.
    Memory,
    /// The VMM's file of CPU and device state.
    VmState,
}

impl Part {
    /// Every part.
    pub const ALL: [Self; 3] = [Self::Disk, Self::Memory, Self::VmState];
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disk => "disk",
            Self::Memory => "memory",
            Self::VmState => "vm_state",
        })
    }
}

/// One part of one record, which is what a list of hints is about. As text, it names that list in a
/// root and in a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordPart(pub RecordId, pub Part);

impl From<RecordId> for RecordPart {
    fn from(id: RecordId) -> Self {
        Self(id, Part::Disk)
    }
}

impl fmt::Display for RecordPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(id, Part::Disk) => id.fmt(f),
            Self(id, part) => write!(f, "{id}.{part}"),
        }
    }
}
