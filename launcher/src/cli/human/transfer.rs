//! The results of the commands that copy or read whole layers.

use indicatif::BinaryBytes;
use snapblk_cache::catalog::Part;
use snapblk_snapshotter::jobs::{Copied, Imported, Pulled, Pushed, Trimmed, Verdict, Verified};

use super::words::count;
use crate::engine::commands::push::{AllPushed, PushResult};
use crate::engine::freeze::Freeze;

pub fn imported(result: &Imported) -> String {
    let text = copied("imported", &result.copied, Part::Disk);
    match result.shared_bytes {
        0 => text,
        bytes => format!("{text}, with {} shared", BinaryBytes(bytes)),
    }
}

pub fn exported(result: &Copied, part: Part) -> String {
    copied("exported", result, part)
}

pub fn flattened(result: &Copied) -> String {
    copied("made", result, Part::Disk)
}

fn copied(verb: &str, result: &Copied, part: Part) -> String {
    let entry = &result.entry;
    let data = BinaryBytes(result.data_bytes);
    let size = BinaryBytes(entry.record.part(part).map_or(0, |part| part.size_bytes));
    format!("{verb} {entry}: {data} of data in {size}")
}

pub fn pushed(result: &Pushed) -> String {
    let text = format!(
        "pushed {} to {}: uploaded {} of {}, {}",
        result.entry,
        result.store,
        result.uploaded_layers,
        count(result.entry.record.all_layers().len(), "layer"),
        BinaryBytes(result.uploaded_bytes)
    );
    text + &trim_note(result.trim.as_ref())
}

pub fn push_result(result: &PushResult) -> String {
    pushed(&result.pushed) + &freeze_note(result.freeze.as_ref())
}

/// The words to add to a result, if a guest was asked to freeze and did not.
pub fn freeze_note(freeze: Option<&Freeze>) -> String {
    match freeze.and_then(|freeze| freeze.skipped.as_ref()) {
        Some(reason) => format!("\nnot frozen, so it may lack the guest's latest files: {reason}"),
        None => String::new(),
    }
}

/// The words to add to a result, if there was a trim.
pub fn trim_note(trimmed: Option<&Trimmed>) -> String {
    let Some(Trimmed {
        trimmed_bytes,
        skipped,
    }) = trimmed
    else {
        return String::new();
    };
    let trimmed = BinaryBytes(*trimmed_bytes);
    match skipped {
        None => format!("; trimmed {trimmed}"),
        Some(reason) if *trimmed_bytes == 0 => format!("\nnot trimmed: {reason}"),
        Some(reason) => format!("; trimmed {trimmed}\nnot all trimmed: {reason}"),
    }
}

pub fn all_pushed(result: &AllPushed) -> String {
    if result.pushes.is_empty() {
        return "no push is owed".into();
    }
    let lines: Vec<String> = result.pushes.iter().map(pushed).collect();
    lines.join("\n")
}

pub fn pulled(result: &Pulled) -> String {
    format!(
        "pulled {} from {}: downloaded {} of {}, {}",
        result.entry,
        result.store,
        result.downloaded_layers,
        count(result.entry.record.all_layers().len(), "layer"),
        BinaryBytes(result.downloaded_bytes)
    )
}

pub fn verified(result: &Verified) -> String {
    const DESCRIPTIONS: [(Verdict, &str); 4] = [
        (Verdict::Matches, "checked against the hash"),
        (Verdict::Hashed, "readable and hashed for the first time"),
        (Verdict::Overlay, "still being written"),
        (Verdict::NotCached, "only in the store"),
    ];

    let mut parts = vec![format!("verified {}: no damage", result.entry)];
    for (verdict, description) in DESCRIPTIONS {
        let layers = result.stack.iter().filter(|layer| layer.verdict == verdict);
        let number = layers.count();
        if number > 0 {
            parts.push(format!("{} {description}", count(number, "layer")));
        }
    }
    parts.join(", ")
}
