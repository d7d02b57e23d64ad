//! Results as people read them. Programs use `--json`, so this text may change.

use std::fmt::Write as _;
use std::io::Write as _;

use indicatif::BinaryBytes;
use snapblk_cache::catalog::Entry;
use snapblk_snapshotter::job::{Copied, Pulled, Pushed, Verdict, Verified};

use super::tree;
use crate::ops::diff::{Changed, Difference};
use crate::ops::gc::Collected;
use crate::ops::inspect::Inspection;
use crate::ops::list::{Listed, Listing};
use crate::ops::remove::Removed;
use crate::ops::serve::Ready;
use crate::ops::snapshot::Taken;

pub fn imported(copied: &Copied) -> String {
    copy("imported", copied)
}

pub fn exported(copied: &Copied) -> String {
    copy("exported", copied)
}

pub fn flattened(copied: &Copied) -> String {
    copy("made", copied)
}

fn copy(verb: &str, Copied { entry, data_bytes }: &Copied) -> String {
    format!(
        "{verb} {entry}: {} of data in {}",
        BinaryBytes(*data_bytes),
        BinaryBytes(entry.record.size_bytes)
    )
}

pub fn reverted(disk: &Entry) -> String {
    format!("reverted {disk}")
}

pub fn resized(disk: &Entry) -> String {
    format!("resized {disk}: {}", BinaryBytes(disk.record.size_bytes))
}

pub fn created(disk: &Entry) -> String {
    format!("created {disk}: {}", BinaryBytes(disk.record.size_bytes))
}

pub fn ready(ready: &Ready) -> String {
    format!("serving {} on {}", ready.name, ready.socket.as_deref().unwrap_or("the inherited socket"))
}

pub fn taken(Taken { entry, changed_bytes, push }: &Taken) -> String {
    format!(
        "took {entry}: {} changed\n{}",
        BinaryBytes(*changed_bytes),
        push.as_ref().map(pushed).unwrap_or_default()
    )
}

pub fn pushed(Pushed { entry, store, uploaded_layers, uploaded_bytes }: &Pushed) -> String {
    let layers = count(entry.record.layers.len(), "layer");
    format!(
        "pushed {entry} to {store}: uploaded {uploaded_layers} of {layers}, {}",
        BinaryBytes(*uploaded_bytes)
    )
}

pub fn pulled(Pulled { entry, store, downloaded_layers, downloaded_bytes }: &Pulled) -> String {
    let layers = count(entry.record.layers.len(), "layer");
    format!(
        "pulled {entry} from {store}: downloaded {downloaded_layers} of {layers}, {}",
        BinaryBytes(*downloaded_bytes)
    )
}

pub fn removed(Removed { removed, freed_bytes, dry_run }: &Removed) -> String {
    let (names, bytes) =
        (removed.iter().map(Entry::to_string).collect::<Vec<_>>().join(", "), BinaryBytes(*freed_bytes));
    if *dry_run {
        format!("removing {names} would free {bytes}")
    } else {
        format!("removed {names}: freed {bytes}")
    }
}

pub fn collected(Collected { deleted_layers, freed_bytes, dry_run }: &Collected) -> String {
    let verb = if *dry_run { "would delete" } else { "deleted" };
    format!("{verb} {}, {}", count(*deleted_layers, "unused layer"), BinaryBytes(*freed_bytes))
}

pub fn verified(Verified { entry, stack }: &Verified) -> String {
    let verdicts = [
        (Verdict::Matches, "as hashed"),
        (Verdict::Hashed, "readable and hashed for the first time"),
        (Verdict::Overlay, "still being written"),
        (Verdict::NotCached, "only in the store"),
    ];
    let counts =
        verdicts.map(|(verdict, text)| (stack.iter().filter(|layer| layer.verdict == verdict).count(), text));
    let parts: Vec<_> = counts
        .iter()
        .filter(|part| part.0 > 0)
        .map(|(layers, text)| format!(", {} {text}", count(*layers, "layer")))
        .collect();
    format!("verified {entry}: no damage{}", parts.concat())
}

pub fn difference(Difference { from, to, changed_bytes, extents }: &Difference) -> String {
    let mut rows = String::from(if extents.is_empty() { "" } else { "OFFSET\tLENGTH\tNOW\n" });
    for Changed { offset_bytes, length_bytes, zero } in extents {
        let _ = writeln!(rows, "{offset_bytes}\t{length_bytes}\t{}", if *zero { "zeroes" } else { "data" });
    }
    let _ = writeln!(
        rows,
        "{from} and {to} differ in {}, in {}",
        BinaryBytes(*changed_bytes),
        count(extents.len(), "extent")
    );
    if from.record.size_bytes != to.record.size_bytes {
        let _ = writeln!(
            rows,
            "their sizes are {} and {}",
            BinaryBytes(from.record.size_bytes),
            BinaryBytes(to.record.size_bytes)
        );
    }
    table(&rows)
}

pub fn listing(Listing { entries }: &Listing, as_tree: bool) -> String {
    let mut rows = String::from("NAME\tKIND\tSIZE\tLAYERS\tEXCLUSIVE\tPUSHED\tCREATED\n");
    let order = if as_tree {
        tree::draw(&entries.iter().map(|listed| &listed.entry.record).collect::<Vec<_>>())
    } else {
        (0..entries.len()).map(|at| (at, String::new())).collect()
    };
    for (at, lines) in order {
        let Listed { entry, exclusive_bytes, pushed } = &entries[at];
        let (record, size) = (&entry.record, BinaryBytes(entry.record.size_bytes));
        let exclusive = exclusive_bytes.map_or_else(|| "-".into(), |bytes| BinaryBytes(bytes).to_string());
        let pushed = if *pushed { "yes" } else { "no" };
        let _ = writeln!(
            rows,
            "{lines}{entry}\t{}\t{size}\t{}\t{exclusive}\t{pushed}\t{}",
            record.kind,
            record.layers.len(),
            when(entry)
        );
    }
    table(&rows)
}

pub fn inspection(Inspection { entry, exclusive_bytes, generations, server, stack }: &Inspection) -> String {
    let record = &entry.record;
    let mut rows = format!(
        "{}\t{entry}\nid\t{}\nsize\t{}\ncreated\t{}\n",
        record.kind,
        record.id,
        BinaryBytes(record.size_bytes),
        when(entry)
    );
    rows.extend(record.parent.map(|parent| format!("parent\t{parent}\n")));
    rows.extend(
        generations
            .iter()
            .map(|known| format!("pushed\t{}@{} in {}\n", known.name, known.generation, known.store)),
    );
    if let Some(server) = server {
        let vmm = if server.attached { "a VMM is attached" } else { "no VMM is attached" };
        let _ = writeln!(
            rows,
            "served\tby process {} on {}; {vmm}",
            server.pid,
            server.socket.as_deref().unwrap_or("an inherited socket")
        );
        rows.extend(server.stalled.as_ref().map(|reason| format!("STALLED\t{reason}\n")));
    }
    let _ = writeln!(
        rows,
        "removal frees\t{}\n\nLAYER\tSTATE\tON THIS HOST\tIN THE STORE\tSHARED",
        BinaryBytes(*exclusive_bytes)
    );
    for layer in stack.iter().rev() {
        let stored = layer.stored_bytes.map_or_else(|| "-".into(), |bytes| BinaryBytes(bytes).to_string());
        let shared = if layer.shared { "yes" } else { "no" };
        let _ = writeln!(
            rows,
            "{}\t{}\t{}\t{stored}\t{shared}",
            layer.id,
            layer.state,
            BinaryBytes(layer.allocated_bytes)
        );
    }
    table(&rows)
}

fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

/// To the second.
fn when(entry: &Entry) -> String {
    format!("{}Z", entry.record.created.split(['.', 'Z']).next().unwrap_or_default())
}

fn table(rows: &str) -> String {
    let mut aligned = tabwriter::TabWriter::new(Vec::new());
    let _ = aligned.write_all(rows.as_bytes());
    String::from_utf8_lossy(&aligned.into_inner().unwrap_or_default()).into_owned()
}
