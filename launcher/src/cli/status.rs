//! Limits, counters and checks as people read them.

use std::fmt::Write as _;
use std::time::Duration;

use indicatif::BinaryBytes;
use snapblk_snapshotter::jobs::Adopted;

use super::human::{self, table};
use crate::cli::doctor::{Diagnosis, Verdict};
use crate::engine::commands::limit::Limited;
use crate::engine::commands::recover::{Doubt, Recovered};
use crate::engine::commands::stats::{DiskStats, Pace, Stats};

pub fn limited(Limited { entry, limits }: &Limited) -> String {
    let bytes = |limit: Option<u64>| {
        limit.map_or_else(
            || "any bytes".into(),
            |bytes| BinaryBytes(bytes).to_string(),
        )
    };
    let requests = limits
        .requests_per_second
        .map_or_else(|| "any".into(), |requests| requests.to_string());
    let (rate, overlay) = (
        bytes(limits.bytes_per_second),
        bytes(limits.max_overlay_bytes),
    );
    format!(
        "{entry} may have {requests} requests and {rate} a second, and {overlay} in its overlay"
    )
}

pub fn stats(Stats { host, disks, .. }: &Stats) -> String {
    let mut rows = String::from(
        "DISK\tREADS/S\tREAD/S\tP99\tWRITES/S\tWRITTEN/S\tP99\tFLUSH P99\tERRORS\tRESTARTS\tUNPUSHED\tMISSING\n",
    );
    for DiskStats {
        name,
        unpushed_bytes,
        missing_bytes,
        server,
        counters,
        recent,
        ..
    } in disks
    {
        let served = match (server, counters, recent) {
            (Some(server), Some(counters), Some(recent)) => {
                let (read, write, flush) =
                    (pace(&recent.read), pace(&recent.write), p99(&recent.flush));
                format!(
                    "{read}\t{write}\t{flush}\t{}\t{}",
                    counters.errors, server.worker_restarts
                )
            }
            _ => ["-"; 9].join("\t"),
        };
        let _ = writeln!(
            rows,
            "{name}\t{served}\t{}\t{}",
            BinaryBytes(*unpushed_bytes),
            BinaryBytes(*missing_bytes)
        );
    }
    let mut text = if disks.is_empty() {
        "no disk is served\n".into()
    } else {
        table(&rows)
    };
    for (disk, why) in disks
        .iter()
        .filter_map(|disk| Some((&disk.name, disk.server.as_ref()?.stalled.as_ref()?)))
    {
        let _ = writeln!(text, "{disk} is STALLED: {why}");
    }
    if let Some(host) = host {
        let [cached, most, free, unpushed, missing] = [
            host.cached_bytes,
            host.cache_max_bytes,
            host.free_bytes,
            host.unpushed_bytes,
            host.missing_bytes,
        ]
        .map(BinaryBytes);
        let [down, mirrored, up] = [
            host.totals.downloaded_bytes,
            host.totals.mirror_bytes,
            host.totals.uploaded_bytes,
        ]
        .map(BinaryBytes);
        let hits = host.hit_rate.map_or_else(String::new, |rate| {
            format!("; hit rate {:.0}%", rate * 100.0)
        });
        let _ = writeln!(text, "\ncache  {cached} of {most}, with {free} free{hits}");
        let _ = writeln!(
            text,
            "store  {down} down ({mirrored} through a mirror), {up} up; {unpushed} unpushed, {missing} missing"
        );
    }
    text
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "a rate, rounded for people"
)]
fn pace(pace: &Pace) -> String {
    format!(
        "{:.0}\t{}\t{}",
        pace.requests_per_second,
        BinaryBytes(pace.bytes_per_second as u64),
        p99(pace)
    )
}

fn p99(pace: &Pace) -> String {
    pace.p99_seconds.map_or_else(
        || "-".into(),
        |seconds| format!("{:.0?}", Duration::from_secs_f64(seconds)),
    )
}

pub fn diagnosis(diagnosis: &Diagnosis) -> String {
    let mut rows = String::new();
    for check in &diagnosis.checks {
        let status = match check.status {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Failed => "FAILED",
        };
        let _ = writeln!(rows, "{status}\t{}\t{}", check.name, check.detail);
        rows.extend(
            check
                .remedy
                .iter()
                .map(|remedy| format!("\t\t→ {remedy}\n")),
        );
    }
    table(&rows)
}

pub fn recovered(result: &Recovered) -> String {
    let mut text = String::new();
    if result.dry_run {
        text.push_str("nothing has been changed; this is what recover would do\n");
    }
    let (disks, snapshots) = (
        human::count(result.disks, "disk"),
        human::count(result.snapshots, "snapshot"),
    );
    let verb = if result.rebuilt {
        "was rebuilt, and has"
    } else {
        "has"
    };
    let _ = writeln!(text, "the catalog {verb} {disks} and {snapshots}");
    if let Some(folder) = &result.old_catalog {
        let _ = writeln!(text, "the old catalog is in {}", folder.escape_debug());
    }
    if !result.restored.is_empty() {
        let _ = writeln!(text, "brought back: {}", human::names(&result.restored));
    }
    for entry in &result.salvaged {
        let _ = writeln!(
            text,
            "saved a layer without a record as the {} {entry}",
            entry.record.kind
        );
    }
    for path in &result.set_aside {
        let _ = writeln!(
            text,
            "set aside what cannot be used: {}",
            path.escape_debug()
        );
    }
    for Doubt { name, reason, .. } in &result.uncertain {
        let _ = writeln!(text, "uncertain: {name}: {reason}");
    }
    for warning in &result.warnings {
        let _ = writeln!(text, "warning: {warning}");
    }
    if let Some(Adopted {
        store,
        verified,
        unpushed,
        ..
    }) = &result.adopted
    {
        let (verified, unpushed) = (
            human::count(verified.len(), "generation"),
            human::names(unpushed),
        );
        let _ = writeln!(
            text,
            "adopted {store}, which has {verified} that this host knew; it lacks {unpushed}"
        );
    }
    text
}
