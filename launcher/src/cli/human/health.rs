//! The results of `doctor` and `recover`.

use snapblk_snapshotter::jobs::Adopted;

use super::table::Table;
use super::words::{count, names};
use crate::cli::doctor::{Diagnosis, Verdict};
use crate::engine::commands::recover::Recovered;

pub fn diagnosis(diagnosis: &Diagnosis) -> String {
    let mut table = Table::default();
    for check in &diagnosis.checks {
        let status = match check.status {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Failed => "FAILED",
        };
        table.row(&[&status, &check.name, &check.detail]);
        if let Some(remedy) = &check.remedy {
            table.row(&[&"", &"", &format!("→ {remedy}")]);
        }
    }
    table.finish()
}

pub fn recovered(result: &Recovered) -> String {
    let mut lines = Vec::new();
    if result.dry_run {
        lines.push("nothing has been changed; without --dry-run, the result would be:".into());
    }
    lines.push(catalog_line(result));
    if let Some(folder) = &result.old_catalog {
        lines.push(format!(
            "what was left of the old catalog and its journal is in {}",
            folder.escape_debug()
        ));
    }

    if !result.restored.is_empty() {
        lines.push(format!("brought back: {}", names(&result.restored)));
    }
    for entry in &result.salvaged {
        let kind = entry.record.kind;
        lines.push(format!(
            "saved a layer without a record as the {kind} {entry}"
        ));
    }
    for path in &result.set_aside {
        let path = path.escape_debug();
        lines.push(format!("set aside what cannot be used: {path}"));
    }

    for record in &result.uncertain {
        lines.push(format!("uncertain: {}: {}", record.name, record.reason));
    }
    for warning in &result.warnings {
        lines.push(format!("warning: {warning}"));
    }
    if let Some(adopted) = &result.adopted {
        lines.push(adopted_line(adopted));
    }
    lines.join("\n")
}

fn catalog_line(result: &Recovered) -> String {
    let disks = count(result.disks, "disk");
    let snapshots = count(result.snapshots, "snapshot");
    if result.rebuilt {
        format!("the catalog was rebuilt, and has {disks} and {snapshots}")
    } else {
        format!("the catalog has {disks} and {snapshots}")
    }
}

fn adopted_line(adopted: &Adopted) -> String {
    format!(
        "adopted {}, which has {} that this host knew; it lacks {}",
        adopted.store,
        count(adopted.verified.len(), "generation"),
        names(&adopted.unpushed)
    )
}
