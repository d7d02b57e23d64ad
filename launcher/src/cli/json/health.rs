//! The results of `doctor` and `recover`.

use serde::Serialize;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;
use snapblk_snapshotter::jobs;

use super::record::Record;
use crate::cli::doctor::{self, Verdict};
use crate::engine::commands::recover;

/// The result of `doctor`.
#[derive(Serialize)]
pub struct Diagnosis {
    healthy: bool,
    checks: Vec<Check>,
}

impl From<&doctor::Diagnosis> for Diagnosis {
    fn from(diagnosis: &doctor::Diagnosis) -> Self {
        Self {
            healthy: diagnosis.healthy,
            checks: diagnosis.checks.iter().map(Check::from).collect(),
        }
    }
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: &'static str,
    detail: String,
    remedy: Option<String>,
}

impl From<&doctor::Check> for Check {
    fn from(check: &doctor::Check) -> Self {
        Self {
            name: check.name,
            status: verdict_name(check.status),
            detail: check.detail.clone(),
            remedy: check.remedy.clone(),
        }
    }
}

fn verdict_name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Failed => "failed",
    }
}

/// The result of `recover`.
#[derive(Serialize)]
pub struct Recovered {
    rebuilt: bool,
    old_catalog: Option<String>,
    disks: usize,
    snapshots: usize,
    restored: Vec<Record>,
    salvaged: Vec<Record>,
    set_aside: Vec<String>,
    uncertain: Vec<Uncertain>,
    warnings: Vec<String>,
    adopted: Option<Adopted>,
    dry_run: bool,
}

impl From<&recover::Recovered> for Recovered {
    fn from(recovered: &recover::Recovered) -> Self {
        Self {
            rebuilt: recovered.rebuilt,
            old_catalog: recovered.old_catalog.clone(),
            disks: recovered.disks,
            snapshots: recovered.snapshots,
            restored: recovered.restored.iter().map(Record::from).collect(),
            salvaged: recovered.salvaged.iter().map(Record::from).collect(),
            set_aside: recovered.set_aside.clone(),
            uncertain: recovered.uncertain.iter().map(Uncertain::from).collect(),
            warnings: recovered.warnings.clone(),
            adopted: recovered.adopted.as_ref().map(Adopted::from),
            dry_run: recovered.dry_run,
        }
    }
}

#[derive(Serialize)]
struct Uncertain {
    name: Name,
    id: RecordId,
    reason: String,
}

impl From<&recover::Uncertain> for Uncertain {
    fn from(record: &recover::Uncertain) -> Self {
        Self {
            name: record.name.clone(),
            id: record.id,
            reason: record.reason.clone(),
        }
    }
}

#[derive(Serialize)]
struct Adopted {
    store: String,
    replaced: bool,
    verified: Vec<Record>,
    unpushed: Vec<Record>,
}

impl From<&jobs::Adopted> for Adopted {
    fn from(adopted: &jobs::Adopted) -> Self {
        Self {
            store: adopted.store.clone(),
            replaced: adopted.replaced,
            verified: adopted.verified.iter().map(Record::from).collect(),
            unpushed: adopted.unpushed.iter().map(Record::from).collect(),
        }
    }
}
