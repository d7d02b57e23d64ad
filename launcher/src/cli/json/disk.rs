//! The results of the commands that act on one disk, or on its VM.

use serde::Serialize;
use snapblk_cache::catalog;

use super::record::{Attachment, Record};
use super::transfer::{Freeze, Pushed, Trimmed};
use crate::engine::commands::{create, limit, snapshot};
use crate::vm::guest::protocol::Totals;
use crate::vm::resize;
use crate::vm::run::{control, detach};

/// The result of `create`.
#[derive(Serialize)]
pub struct Created {
    #[serde(flatten)]
    record: Record,
    resumed: bool,
    resumed_generation: Option<u64>,
}

impl From<&create::Created> for Created {
    fn from(created: &create::Created) -> Self {
        Self {
            record: Record::from(&created.entry),
            resumed: created.resumed_from.is_some(),
            resumed_generation: created.resumed_from,
        }
    }
}

/// The result of `snapshot` and `suspend`.
#[derive(Serialize)]
pub struct Taken {
    #[serde(flatten)]
    record: Record,
    changed_bytes: u64,
    memory_bytes: Option<u64>,
    trim: Option<Trimmed>,
    freeze: Option<Freeze>,
    push: Option<Pushed>,
    with: Vec<Taken>,
}

impl From<&snapshot::Taken> for Taken {
    fn from(taken: &snapshot::Taken) -> Self {
        Self {
            record: Record::from(&taken.entry),
            changed_bytes: taken.changed_bytes,
            memory_bytes: taken.memory_bytes,
            trim: taken.trim.as_ref().map(Trimmed::from),
            freeze: taken.freeze.as_ref().map(Freeze::from),
            push: taken.push.as_ref().map(Pushed::from),
            with: taken.with.iter().map(Self::from).collect(),
        }
    }
}

/// The result of `resize`.
#[derive(Serialize)]
pub struct Resized {
    #[serde(flatten)]
    record: Record,
    guest_told: Option<bool>,
}

impl From<&resize::Resized> for Resized {
    fn from(resized: &resize::Resized) -> Self {
        Self {
            record: Record::from(&resized.entry),
            guest_told: resized.guest_told,
        }
    }
}

/// The result of `limit`.
#[derive(Serialize)]
pub struct Limited {
    #[serde(flatten)]
    record: Record,
    limits: Limits,
}

impl From<&limit::Limited> for Limited {
    fn from(limited: &limit::Limited) -> Self {
        Self {
            record: Record::from(&limited.entry),
            limits: Limits::from(&limited.limits),
        }
    }
}

#[derive(Serialize)]
struct Limits {
    requests_per_second: Option<u64>,
    bytes_per_second: Option<u64>,
    max_overlay_bytes: Option<u64>,
    max_bytes: Option<u64>,
}

impl From<&catalog::Limits> for Limits {
    fn from(limits: &catalog::Limits) -> Self {
        Self {
            requests_per_second: limits.requests_per_second,
            bytes_per_second: limits.bytes_per_second,
            max_overlay_bytes: limits.max_overlay_bytes,
            max_bytes: limits.max_bytes,
        }
    }
}

/// The result of `run --detach`.
#[derive(Serialize)]
pub struct Detached {
    #[serde(flatten)]
    record: Record,
    pid: u32,
    resumed: bool,
    log: String,
    volumes: Vec<Attachment>,
}

impl From<&detach::Detached> for Detached {
    fn from(detached: &detach::Detached) -> Self {
        Self {
            record: Record::from(&detached.entry),
            pid: detached.pid,
            resumed: detached.resumed,
            log: detached.log.clone(),
            volumes: detached.volumes.iter().map(Attachment::from).collect(),
        }
    }
}

/// The result of `cp`.
#[derive(Serialize)]
pub struct CopiedFiles {
    files: u64,
    data_bytes: u64,
    skipped_files: u64,
}

impl From<&Totals> for CopiedFiles {
    fn from(totals: &Totals) -> Self {
        Self {
            files: totals.files,
            data_bytes: totals.bytes,
            skipped_files: totals.skipped,
        }
    }
}

/// The result of `stop`.
#[derive(Serialize)]
pub struct Stopped {
    #[serde(flatten)]
    record: Record,
    exit_code: u8,
}

impl From<&control::Stopped> for Stopped {
    fn from(stopped: &control::Stopped) -> Self {
        Self {
            record: Record::from(&stopped.entry),
            exit_code: stopped.exit_code,
        }
    }
}
