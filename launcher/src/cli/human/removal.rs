//! The results of `rm` and `gc`.

use std::fmt::Display;

use indicatif::BinaryBytes;
use snapblk_snapshotter::jobs::{self, HoldReport};

use super::words::{count, names};
use crate::engine::commands::gc::Collected;
use crate::engine::commands::remove::Removed;

pub fn removed(result: &Removed) -> String {
    let names = names(&result.removed);
    let freed = BinaryBytes(result.freed_bytes);
    let mut text = if result.dry_run {
        format!("removing {names} would free {freed}")
    } else {
        format!("removed {names}: freed {freed}")
    };
    if result.lost_bytes > 0 {
        let lost = BinaryBytes(result.lost_bytes);
        text.push_str(&format!("; no store has {lost} of that"));
    }
    text
}

/// Any page of a removal from the store but the last.
pub fn removed_page(names: &[String], dry_run: bool) -> String {
    let verb = if dry_run { "removing" } else { "removed" };
    format!("{verb} {},", names.join(", "))
}

pub fn removed_remote(result: &jobs::Removed, last_names: &[String], dry_run: bool) -> String {
    let names = names(last_names);
    if dry_run {
        let freed = BinaryBytes(result.freed_bytes);
        format!("removing {names} from the store would let \"snapblk gc --remote\" free {freed}")
    } else {
        format!("removed {names} from the store; \"snapblk gc --remote\" frees the space")
    }
}

pub fn collected(result: &Collected) -> String {
    let mut lines = Vec::new();
    lines.extend(expired(&result.expired));
    lines.push(deleted(
        result.deleted_layers,
        result.freed_bytes,
        result.dry_run,
    ));
    if !result.unknown_layers.is_empty() {
        let layers = count(result.unknown_layers.len(), "layer");
        lines.push(format!(
            "kept {layers} that the catalog does not know; run \"snapblk recover\""
        ));
    }
    lines.join("\n")
}

pub fn collected_remote(result: &jobs::Collected, last_expired: &[String]) -> String {
    let mut lines = Vec::new();
    lines.extend(expired(last_expired));

    let deleted = deleted(result.deleted_layers, result.freed_bytes, result.dry_run);
    let uploads = count(result.aborted_uploads, "abandoned upload");
    lines.push(format!("{deleted} and {uploads} in {}", result.store));

    if result.pruned_tombstones > 0 {
        let verb = if result.dry_run {
            "would prune"
        } else {
            "pruned"
        };
        lines.push(format!(
            "{verb} {}",
            count(result.pruned_tombstones, "tombstone")
        ));
    }
    if result.waiting_layers > 0 {
        let layers = count(result.waiting_layers, "unused layer");
        let size = BinaryBytes(result.waiting_bytes);
        lines.push(format!(
            "left {layers} ({size}) for a gc after the grace period"
        ));
    }
    for change in &result.turned_back {
        lines.push(format!(
            "{}@latest goes back from generation {} to {}",
            change.name, change.from_generation, change.to_generation
        ));
    }
    for key in &result.foreign {
        let key = key.escape_debug();
        lines.push(format!("left alone, since snapblk did not write it: {key}"));
    }
    lines.extend(result.holds.iter().map(hold));
    lines.join("\n")
}

fn expired(entries: &[impl Display]) -> Option<String> {
    if entries.is_empty() {
        return None;
    }
    Some(expired_page(entries))
}

pub fn expired_page(entries: &[impl Display]) -> String {
    format!("expired: {}", names(entries))
}

fn deleted(layers: usize, bytes: u64, dry_run: bool) -> String {
    let verb = if dry_run { "would delete" } else { "deleted" };
    let layers = count(layers, "unused layer");
    format!("{verb} {layers} ({})", BinaryBytes(bytes))
}

/// A hold comes from the store, which is not trusted, so its text is escaped.
fn hold(hold: &HoldReport) -> String {
    format!(
        "hold {} keeps {} for {} on {}, since {}",
        hold.id,
        count(hold.layers.len(), "layer"),
        hold.root.escape_debug(),
        hold.host.escape_debug(),
        hold.created.escape_debug()
    )
}
