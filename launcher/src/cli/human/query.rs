//! The results of `ls` and `diff`.

use indicatif::BinaryBytes;
use snapblk_cache::catalog::Record;
use snapblk_snapshotter::jobs::Unreadable;

use super::table::Table;
use super::tree;
use super::words::{count, push_state, size_or_dash, whole_seconds};
use crate::engine::commands::diff::Difference;
use crate::engine::commands::list::{Listed, Listing};

pub fn listing(listing: &Listing, prefix: &str, as_tree: bool) -> String {
    let rows = if as_tree {
        tree_rows(&listing.entries)
    } else {
        listing.entries.iter().map(listing_row).collect()
    };
    let mut table = table_of(&rows);
    if !prefix.is_empty() {
        let size = BinaryBytes(listing.exclusive_bytes);
        table.blank_line();
        table.line(format!(
            "removing everything under {prefix:?} would free {size}"
        ));
    }
    table.finish()
}

/// Each page of a long list is aligned by itself, and so has its own header.
pub fn listing_page(rows: &[String]) -> String {
    table_of(rows).finish()
}

/// The last page of a store's list.
pub fn listing_remote(unreadable: &Unreadable, rows: &[String]) -> String {
    let mut table = table_of(rows);
    for generation in &unreadable.unsupported {
        table.row(&[generation, &"needs a later snapblk"]);
    }
    for generation in &unreadable.damaged {
        table.row(&[
            generation,
            &"has a damaged manifest; remove it with rm --remote",
        ]);
    }
    table.finish()
}

fn table_of(rows: &[String]) -> Table {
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
    table.allow_leaving_out(&["LAYERS", "CREATED", "EXCLUSIVE", "HERE", "SIZE"]);
    for row in rows {
        table.line(row);
    }
    table
}

pub fn tree_rows(entries: &[Listed]) -> Vec<String> {
    let records: Vec<&Record> = entries.iter().map(|listed| &listed.entry.record).collect();
    let rows = tree::draw(&records).into_iter();
    rows.map(|row| row.branches + &listing_row(&entries[row.index]))
        .collect()
}

pub fn listing_row(listed: &Listed) -> String {
    let record = &listed.entry.record;
    let kind = match record.current_vm() {
        Some(_) => format!("{}+memory", record.kind),
        None => record.kind.to_string(),
    };
    // It is rounded down, so that 100% means that nothing is missing.
    let percent_here = (listed.location.residency.share() * 100.0).floor();
    Table::join(&[
        &listed.entry,
        &kind,
        &BinaryBytes(record.size_bytes),
        &record.all_layers().len(),
        &size_or_dash(listed.exclusive_bytes),
        &format!("{percent_here}%"),
        &push_state(&listed.location),
        &whole_seconds(&record.created),
    ])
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
