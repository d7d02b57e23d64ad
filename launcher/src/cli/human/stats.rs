//! The result of `stats`.

use std::time::Duration;

use indicatif::BinaryBytes;

use super::table::Table;
use crate::engine::commands::stats::{DiskStats, HostStats, Rates, Stats};

/// The columns that only a disk's server can fill.
const SERVER_COLUMNS: [&str; 9] = [
    "READS/S",
    "READ/S",
    "P99",
    "WRITES/S",
    "WRITTEN/S",
    "P99",
    "FLUSH P99",
    "ERRORS",
    "RESTARTS",
];

pub fn stats(stats: &Stats) -> String {
    let mut text = if stats.disks.is_empty() {
        "no disk is served\n".into()
    } else {
        disk_table(&stats.disks)
    };

    for disk in &stats.disks {
        if let Some(server) = &disk.server
            && let Some(reason) = &server.stalled
        {
            text.push_str(&format!("{} is STALLED: {reason}\n", disk.name));
        }
        if let Some(saved_as) = disk.saved_as() {
            let name = &disk.name;
            text.push_str(&format!(
                "{name} has DIVERGED, and is saved as {saved_as}\n"
            ));
        }
    }
    if let Some(host) = &stats.host {
        text.push_str(&format!("\n{}\n{}\n", cache_line(host), store_line(host)));
    }
    text
}

fn disk_table(disks: &[DiskStats]) -> String {
    let titles = [&["DISK"][..], &SERVER_COLUMNS, &["UNPUSHED", "MISSING"]].concat();
    let mut table = Table::with_header(&titles);
    for disk in disks {
        let server_cells = server_cells(disk).unwrap_or(SERVER_COLUMNS.map(|_| "-".into()));
        table.row(&[
            &disk.name,
            &server_cells.join("\t"),
            &BinaryBytes(disk.unpushed_bytes),
            &BinaryBytes(disk.missing_bytes),
        ]);
    }
    table.finish()
}

fn server_cells(disk: &DiskStats) -> Option<[String; SERVER_COLUMNS.len()]> {
    let server = disk.server.as_ref()?;
    let counters = disk.counters.as_ref()?;
    let recent = disk.recent.as_ref()?;
    Some([
        format!("{:.0}", recent.read.requests_per_second),
        throughput(&recent.read),
        p99(&recent.read),
        format!("{:.0}", recent.write.requests_per_second),
        throughput(&recent.write),
        p99(&recent.write),
        p99(&recent.flush),
        counters.errors.to_string(),
        server.worker_restarts.to_string(),
    ])
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "a rate is never negative, and people need no fractions of a byte"
)]
fn throughput(rates: &Rates) -> String {
    BinaryBytes(rates.bytes_per_second as u64).to_string()
}

fn p99(rates: &Rates) -> String {
    match rates.p99_seconds {
        Some(seconds) => format!("{:.0?}", Duration::from_secs_f64(seconds)),
        None => "-".into(),
    }
}

fn cache_line(host: &HostStats) -> String {
    let mut line = format!(
        "cache  {} of {}, with {} free",
        BinaryBytes(host.cached_bytes),
        BinaryBytes(host.cache_max_bytes),
        BinaryBytes(host.free_bytes)
    );
    if let Some(rate) = host.hit_rate {
        line.push_str(&format!("; hit rate {:.0}%", rate * 100.0));
    }
    line
}

fn store_line(host: &HostStats) -> String {
    format!(
        "store  {} downloaded ({} through a mirror), {} uploaded; {} unpushed, {} missing",
        BinaryBytes(host.totals.downloaded_bytes),
        BinaryBytes(host.totals.mirror_bytes),
        BinaryBytes(host.totals.uploaded_bytes),
        BinaryBytes(host.unpushed_bytes),
        BinaryBytes(host.missing_bytes)
    )
}
