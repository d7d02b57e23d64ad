//! The results of `ls` and `diff`.

use indicatif::BinaryBytes;
use snapblk_cache::catalog::Record;

use super::table::Table;
use super::tree;
use super::words::{count, push_state, size_or_dash, whole_seconds};
use crate::engine::commands::diff::Difference;
use crate::engine::commands::list::{Listed, Listing};

pub fn listing(listing: &Listing, prefix: &str, as_tree: bool) -> String {
    let mut table = Table::with_header(&[
        "NAME",
        "KIND",
        "SIZE",
        "LAYERS",
        "EXCLUSIVE",
        "HERE",
        "PUSHED",
        "CREATED",
    ]);
    let entries = &listing.entries;
    if as_tree {
        let records: Vec<&Record> = entries.iter().map(|listed| &listed.entry.record).collect();
        for row in tree::draw(&records) {
            add_listed(&mut table, &row.branches, &entries[row.index]);
        }
    } else {
        for listed in entries {
            add_listed(&mut table, "", listed);
        }
    }
    for generation in &listing.unsupported {
        table.row(&[generation, &"needs a later snapblk"]);
    }
    for generation in &listing.damaged {
        table.row(&[
            generation,
            &"has a damaged manifest; remove it with rm --remote",
        ]);
    }

    if let Some(bytes) = listing.exclusive_bytes
        && !prefix.is_empty()
    {
        let size = BinaryBytes(bytes);
        table.blank_line();
        table.line(format!(
            "removing everything under {prefix:?} would free {size}"
        ));
    }
    table.finish()
}

fn add_listed(table: &mut Table, branches: &str, listed: &Listed) {
    let record = &listed.entry.record;
    let kind = match record.current_vm() {
        Some(_) => format!("{}+memory", record.kind),
        None => record.kind.to_string(),
    };
    // It is rounded down, so that 100% means that nothing is missing.
    let percent_here = (listed.location.residency.share() * 100.0).floor();
    table.row(&[
        &format!("{branches}{}", listed.entry),
        &kind,
        &BinaryBytes(record.size_bytes),
        &record.all_layers().len(),
        &size_or_dash(listed.exclusive_bytes),
        &format!("{percent_here}%"),
        &push_state(&listed.location),
        &whole_seconds(&record.created),
    ]);
}

pub fn difference(difference: &Difference) -> String {
    let mut table = Table::default();
    if !difference.extents.is_empty() {
        table.header(&["OFFSET", "LENGTH", "NOW"]);
    }
    for extent in &difference.extents {
        let content = if extent.zero { "zeroes" } else { "data" };
        table.row(&[&extent.offset_bytes, &extent.length_bytes, &content]);
    }

    let from = &difference.from;
    let to = &difference.to;
    table.line(format!(
        "{from} and {to} differ in {}, in {}",
        BinaryBytes(difference.changed_bytes),
        count(difference.extents.len(), "extent")
    ));
    if from.record.size_bytes != to.record.size_bytes {
        table.line(format!(
            "their sizes are {} and {}",
            BinaryBytes(from.record.size_bytes),
            BinaryBytes(to.record.size_bytes)
        ));
    }
    table.finish()
}
