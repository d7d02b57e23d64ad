//! Results as people read them. Programs use `--json`, so this text may change.

use std::fmt::Write as _;
use std::io::Write as _;

use indicatif::BinaryBytes;
use snapblk_cache::catalog::Entry;
use snapblk_snapshotter::job::{Copied, Pulled, Pushed};

use crate::ops::inspect::Inspection;
use crate::ops::list::{Listed, Listing};
use crate::ops::remove::Removed;
use crate::ops::serve::Ready;
use crate::ops::snapshot::Taken;

pub fn imported(Copied { entry, data_bytes }: &Copied) -> String {
    format!(
        "imported {entry}: {} of data in {}",
        BinaryBytes(*data_bytes),
        BinaryBytes(entry.record.size_bytes)
    )
}

pub fn exported(Copied { entry, data_bytes }: &Copied) -> String {
    format!(
        "exported {entry}: {} of data in {}",
        BinaryBytes(*data_bytes),
        BinaryBytes(entry.record.size_bytes)
    )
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

pub fn removed(Removed { removed, freed_bytes }: &Removed) -> String {
    let names: Vec<String> = removed.iter().map(Entry::to_string).collect();
    format!("removed {}: freed {}", names.join(", "), BinaryBytes(*freed_bytes))
}

pub fn listing(Listing { entries }: &Listing) -> String {
    let mut rows = String::from("NAME\tKIND\tSIZE\tLAYERS\tEXCLUSIVE\tPUSHED\tCREATED\n");
    for Listed { entry, exclusive_bytes, pushed } in entries {
        let (record, size) = (&entry.record, BinaryBytes(entry.record.size_bytes));
        let exclusive = exclusive_bytes.map_or_else(|| "-".into(), |bytes| BinaryBytes(bytes).to_string());
        let pushed = if *pushed { "yes" } else { "no" };
        let _ = writeln!(
            rows,
            "{entry}\t{}\t{size}\t{}\t{exclusive}\t{pushed}\t{}",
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
