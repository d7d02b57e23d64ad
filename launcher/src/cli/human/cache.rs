//! The results of the `cache` commands.

use indicatif::BinaryBytes;

use super::table::Table;
use super::words::{count, layer_state, whole_seconds, yes_or_no};
use crate::engine::commands::cache::{Pinned, Pruned, Summary};

pub fn cache_summary(summary: &Summary) -> String {
    let mut table = Table::with_header(&[
        "LAYER",
        "STATE",
        "ON THIS HOST",
        "MISSING",
        "LAST USED",
        "EVICTABLE",
    ]);
    table.allow_leaving_out(&["LAST USED", "MISSING"]);
    for layer in &summary.layers {
        table.row(&[
            &layer.id,
            &layer_state(layer.state),
            &BinaryBytes(layer.allocated_bytes),
            &BinaryBytes(layer.missing_bytes),
            &whole_seconds(&layer.last_used),
            &yes_or_no(layer.evictable),
        ]);
    }

    table.blank_line();
    table.line(format!(
        "{} of {} used, of which {} can be evicted",
        BinaryBytes(summary.cached_bytes),
        BinaryBytes(summary.max_bytes),
        BinaryBytes(summary.evictable_bytes)
    ));
    if let Some(rate) = summary.hit_rate {
        let percent = rate * 100.0;
        let hits = summary.totals.hits;
        let starts = hits + summary.totals.misses;
        table.line(format!(
            "hit rate {percent:.0}%: {hits} of {starts} disks started with all their data on \
             this host"
        ));
    }
    table.finish()
}

pub fn pruned(result: &Pruned) -> String {
    let verb = if result.dry_run {
        "would evict"
    } else {
        "evicted"
    };
    let mut evicted = count(result.evicted.evicted_layers, "layer");
    if result.evicted.evicted_frames > 0 {
        let frames = count(result.evicted.evicted_frames, "frame");
        evicted = format!("{evicted} and {frames} of others");
    }
    let freed = BinaryBytes(result.evicted.freed_bytes);
    let left = BinaryBytes(result.evicted.cached_bytes);

    let mut lines = vec![format!(
        "{verb} {evicted} ({freed}), leaving {left} in the cache"
    )];
    for layer in &result.evicted.unconfirmed {
        lines.push(format!("kept layer {}: {}", layer.id, layer.reason));
    }
    lines.join("\n")
}

pub fn pinned(result: &Pinned) -> String {
    let verb = if result.pinned { "pinned" } else { "unpinned" };
    format!("{verb} {}", result.entry)
}
