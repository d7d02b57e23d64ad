//! The results of the commands that copy or read whole layers.

use serde::Serialize;
use snapblk_cache::model::id::LayerId;
use snapblk_snapshotter::jobs::{self, Verdict};

use super::record::Record;
use crate::engine::commands::push;
use crate::engine::freeze;

/// The result of `import`.
#[derive(Serialize)]
pub struct Imported {
    #[serde(flatten)]
    copied: Copied,
    shared_bytes: u64,
}

impl From<&jobs::Imported> for Imported {
    fn from(imported: &jobs::Imported) -> Self {
        Self {
            copied: Copied::from(&imported.copied),
            shared_bytes: imported.shared_bytes,
        }
    }
}

/// The result of `export` and `flatten`.
#[derive(Serialize)]
pub struct Copied {
    #[serde(flatten)]
    record: Record,
    data_bytes: u64,
}

impl From<&jobs::Copied> for Copied {
    fn from(copied: &jobs::Copied) -> Self {
        Self {
            record: Record::from(&copied.entry),
            data_bytes: copied.data_bytes,
        }
    }
}

/// The result of `push`.
#[derive(Serialize)]
pub struct PushResult {
    #[serde(flatten)]
    pushed: Pushed,
    freeze: Option<Freeze>,
}

impl From<&push::PushResult> for PushResult {
    fn from(result: &push::PushResult) -> Self {
        Self {
            pushed: Pushed::from(&result.pushed),
            freeze: result.freeze.as_ref().map(Freeze::from),
        }
    }
}

/// What came of asking a guest to freeze.
#[derive(Serialize)]
pub struct Freeze {
    frozen: bool,
    skipped: Option<String>,
}

impl From<&freeze::Freeze> for Freeze {
    fn from(freeze: &freeze::Freeze) -> Self {
        Self {
            frozen: freeze.skipped.is_none(),
            skipped: freeze.skipped.clone(),
        }
    }
}

/// One push, as every result shows it.
#[derive(Serialize)]
pub struct Pushed {
    #[serde(flatten)]
    record: Record,
    store: String,
    uploaded_layers: usize,
    uploaded_bytes: u64,
    trim: Option<Trimmed>,
}

impl From<&jobs::Pushed> for Pushed {
    fn from(pushed: &jobs::Pushed) -> Self {
        Self {
            record: Record::from(&pushed.entry),
            store: pushed.store.clone(),
            uploaded_layers: pushed.uploaded_layers,
            uploaded_bytes: pushed.uploaded_bytes,
            trim: pushed.trim.as_ref().map(Trimmed::from),
        }
    }
}

/// What `--trim` has done.
#[derive(Serialize)]
pub struct Trimmed {
    trimmed_bytes: u64,
    skipped: Option<String>,
}

impl From<&jobs::Trimmed> for Trimmed {
    fn from(trimmed: &jobs::Trimmed) -> Self {
        Self {
            trimmed_bytes: trimmed.trimmed_bytes,
            skipped: trimmed.skipped.clone(),
        }
    }
}

/// The result of `push --owed`.
#[derive(Serialize)]
pub struct AllPushed {
    pushes: Vec<Pushed>,
}

impl From<&push::AllPushed> for AllPushed {
    fn from(all: &push::AllPushed) -> Self {
        Self {
            pushes: all.pushes.iter().map(Pushed::from).collect(),
        }
    }
}

/// The result of `pull`.
#[derive(Serialize)]
pub struct Pulled {
    #[serde(flatten)]
    record: Record,
    store: String,
    downloaded_layers: usize,
    downloaded_bytes: u64,
}

impl From<&jobs::Pulled> for Pulled {
    fn from(pulled: &jobs::Pulled) -> Self {
        Self {
            record: Record::from(&pulled.entry),
            store: pulled.store.clone(),
            downloaded_layers: pulled.downloaded_layers,
            downloaded_bytes: pulled.downloaded_bytes,
        }
    }
}

/// The result of `verify`.
#[derive(Serialize)]
pub struct Verified {
    #[serde(flatten)]
    record: Record,
    stack: Vec<VerifiedLayer>,
}

impl From<&jobs::Verified> for Verified {
    fn from(verified: &jobs::Verified) -> Self {
        Self {
            record: Record::from(&verified.entry),
            stack: verified.stack.iter().map(VerifiedLayer::from).collect(),
        }
    }
}

#[derive(Serialize)]
struct VerifiedLayer {
    id: LayerId,
    verdict: &'static str,
}

impl From<&jobs::VerifiedLayer> for VerifiedLayer {
    fn from(layer: &jobs::VerifiedLayer) -> Self {
        Self {
            id: layer.id,
            verdict: verdict_name(layer.verdict),
        }
    }
}

fn verdict_name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Matches => "matches",
        Verdict::Hashed => "hashed",
        Verdict::Overlay => "overlay",
        Verdict::NotCached => "not_cached",
    }
}
