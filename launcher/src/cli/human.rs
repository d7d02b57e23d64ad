//! Results as people read them. Programs use `--json`, so this text may change.

use std::fmt::Write as _;
use std::io::Write as _;

use indicatif::BinaryBytes;
use snapblk_cache::catalog::{Entry, Part, Vm};
use snapblk_cache::host::counters::Totals;
use snapblk_cache::model::persistence::Standing;
use snapblk_cache::space::evict::Unconfirmed;
use snapblk_cache::space::safety::Stored;
use snapblk_snapshotter::jobs::{
    self, Copied, HoldReport, Pulled, Pushed, TurnedBack, Verdict, Verified,
};

use super::tree;
use crate::engine::commands::cache::{Pinned, Pruned, Summary};
use crate::engine::commands::diff::{Changed, Difference};
use crate::engine::commands::gc::Collected;
use crate::engine::commands::inspect::Inspection;
use crate::engine::commands::list::{Listed, Listing, Whereabouts};
use crate::engine::commands::remove::Removed;
use crate::engine::commands::snapshot::Taken;
use crate::engine::serve::Event;
use crate::engine::transfer::AllPushed;
use crate::vm::run::control::Stopped;
use crate::vm::run::detach::Detached;

pub fn imported(copied: &Copied) -> String {
    copy("imported", copied, Part::Disk)
}

pub fn exported(copied: &Copied, part: Part) -> String {
    copy("exported", copied, part)
}

pub fn flattened(copied: &Copied) -> String {
    copy("made", copied, Part::Disk)
}

fn copy(verb: &str, Copied { entry, data_bytes }: &Copied, part: Part) -> String {
    format!(
        "{verb} {entry}: {} of data in {}",
        BinaryBytes(*data_bytes),
        BinaryBytes(entry.record.part(part).map_or(0, |part| part.size_bytes))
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

pub fn event(event: &Event<'_>) -> String {
    match event {
        Event::Ready {
            name,
            file: Some(file),
            ..
        } => format!("mounted {name} on {file}"),
        Event::Ready { name, socket, .. } => {
            format!(
                "serving {name} on {}",
                socket.as_deref().unwrap_or("the inherited socket")
            )
        }
        Event::Pushed(result) => pushed(result),
    }
}

pub fn all_pushed(all: &AllPushed) -> String {
    let lines = all
        .pushes
        .iter()
        .map(pushed)
        .reduce(|lines, line| format!("{lines}\n{line}"));
    lines.unwrap_or_else(|| "no push is owed".into())
}

pub fn taken(
    Taken {
        entry,
        changed_bytes,
        memory_bytes,
        push,
    }: &Taken,
) -> String {
    let memory = memory_bytes
        .map(|bytes| format!(" on the disk, and {} of memory stored", BinaryBytes(bytes)));
    let (memory, push) = (
        memory.unwrap_or_default(),
        push.as_ref().map(pushed).unwrap_or_default(),
    );
    format!(
        "took {entry}: {} changed{memory}\n{push}",
        BinaryBytes(*changed_bytes)
    )
}

pub fn detached(Detached { entry, resumed, .. }: &Detached) -> String {
    let how = if *resumed { "resumed" } else { "booted" };
    format!(
        "{how} {entry}; \"snapblk attach {entry}\" joins its console, and \"snapblk stop {entry}\" ends it"
    )
}

pub fn stopped(Stopped { entry, exit_code }: &Stopped) -> String {
    format!("stopped {entry}: its command exited with {exit_code}")
}

pub fn pushed(
    Pushed {
        entry,
        store,
        uploaded_layers,
        uploaded_bytes,
    }: &Pushed,
) -> String {
    let layers = count(entry.record.all_layers().len(), "layer");
    format!(
        "pushed {entry} to {store}: uploaded {uploaded_layers} of {layers}, {}",
        BinaryBytes(*uploaded_bytes)
    )
}

pub fn pulled(
    Pulled {
        entry,
        store,
        downloaded_layers,
        downloaded_bytes,
    }: &Pulled,
) -> String {
    let layers = count(entry.record.all_layers().len(), "layer");
    format!(
        "pulled {entry} from {store}: downloaded {downloaded_layers} of {layers}, {}",
        BinaryBytes(*downloaded_bytes)
    )
}

pub fn removed(
    Removed {
        removed,
        freed_bytes,
        lost_bytes,
        dry_run,
    }: &Removed,
    remote: bool,
) -> String {
    let (names, bytes) = (names(removed), BinaryBytes(*freed_bytes));
    let lost = match lost_bytes {
        0 => String::new(),
        &bytes => format!("; no store has {} of that", BinaryBytes(bytes)),
    };
    match (*dry_run, remote) {
        (true, true) => format!("would remove {names} from the store"),
        (true, false) => format!("removing {names} would free {bytes}{lost}"),
        (false, true) => {
            format!("removed {names} from the store; \"snapblk gc --remote\" frees the space")
        }
        (false, false) => format!("removed {names}: freed {bytes}{lost}"),
    }
}

pub fn collected(result: &Collected) -> String {
    let mut text = deleted(
        &result.expired,
        result.deleted_layers,
        result.freed_bytes,
        result.dry_run,
    );
    if !result.unknown_layers.is_empty() {
        let layers = count(result.unknown_layers.len(), "layer");
        let _ = write!(
            text,
            "\nkept {layers} that the catalog does not know; run \"snapblk recover\""
        );
    }
    text
}

fn deleted(expired: &[Entry], layers: usize, bytes: u64, dry_run: bool) -> String {
    let verb = if dry_run { "would delete" } else { "deleted" };
    let expired = if expired.is_empty() {
        String::new()
    } else {
        format!("expired: {}\n", names(expired))
    };
    format!(
        "{expired}{verb} {}, {}",
        count(layers, "unused layer"),
        BinaryBytes(bytes)
    )
}

pub fn collected_remote(result: &jobs::Collected) -> String {
    let mut text = deleted(
        &result.expired,
        result.deleted_layers,
        result.freed_bytes,
        result.dry_run,
    );
    let _ = writeln!(
        text,
        ", and {}, in {}",
        count(result.aborted_uploads, "abandoned upload"),
        result.store
    );
    if result.waiting_layers > 0 {
        let (layers, bytes) = (
            count(result.waiting_layers, "unused layer"),
            BinaryBytes(result.waiting_bytes),
        );
        let _ = writeln!(
            text,
            "left for a gc after the grace period: {layers}, {bytes}"
        );
    }
    for TurnedBack {
        name,
        from_generation,
        to_generation,
    } in &result.turned_back
    {
        let _ = writeln!(
            text,
            "{name}@latest goes back from generation {from_generation} to {to_generation}"
        );
    }
    for key in &result.foreign {
        let _ = writeln!(
            text,
            "left alone, since snapblk did not write it: {}",
            key.escape_debug()
        );
    }
    for HoldReport {
        id,
        host,
        root,
        created,
        layers,
    } in &result.holds
    {
        let (host, root, created) = (
            host.escape_debug(),
            root.escape_debug(),
            created.escape_debug(),
        );
        let _ = writeln!(
            text,
            "hold {id} keeps {} for {root} on {host}, since {created}",
            count(layers.len(), "layer")
        );
    }
    text
}

pub fn cache(summary: &Summary) -> String {
    let mut rows = String::from("LAYER\tSTATE\tON THIS HOST\tMISSING\tLAST USED\tEVICTABLE\n");
    for layer in &summary.layers {
        let (here, missing) = (
            BinaryBytes(layer.allocated_bytes),
            BinaryBytes(layer.missing_bytes),
        );
        let _ = writeln!(
            rows,
            "{}\t{}\t{here}\t{missing}\t{}\t{}",
            layer.id,
            layer.state,
            when(&layer.last_used),
            yes(layer.evictable)
        );
    }
    let [cached, most, evictable] = [
        summary.cached_bytes,
        summary.max_bytes,
        summary.evictable_bytes,
    ]
    .map(BinaryBytes);
    let _ = writeln!(
        rows,
        "\n{cached} of {most} used, of which {evictable} can be evicted"
    );
    let Totals { hits, misses, .. } = summary.totals;
    rows.extend(summary.hit_rate.map(|rate| {
        format!(
            "hit rate {:.0}%: {hits} of {} starts\n",
            rate * 100.0,
            hits + misses
        )
    }));
    table(&rows)
}

pub fn pruned(Pruned { evicted, dry_run }: &Pruned) -> String {
    let (verb, layers) = (
        if *dry_run { "would evict" } else { "evicted" },
        count(evicted.evicted_layers, "layer"),
    );
    let (freed, left) = (
        BinaryBytes(evicted.freed_bytes),
        BinaryBytes(evicted.cached_bytes),
    );
    let mut text = format!("{verb} {layers}, {freed}, leaving {left}\n");
    for Unconfirmed { id, reason } in &evicted.unconfirmed {
        let _ = writeln!(text, "kept layer {id}: {reason}");
    }
    text
}

pub fn pinned(Pinned { entry, pinned }: &Pinned) -> String {
    format!("{} {entry}", if *pinned { "pinned" } else { "unpinned" })
}

pub fn verified(Verified { entry, stack }: &Verified) -> String {
    let verdicts = [
        (Verdict::Matches, "as hashed"),
        (Verdict::Hashed, "readable and hashed for the first time"),
        (Verdict::Overlay, "still being written"),
        (Verdict::NotCached, "only in the store"),
    ];
    let counts = verdicts.map(|(verdict, text)| {
        (
            stack
                .iter()
                .filter(|layer| layer.verdict == verdict)
                .count(),
            text,
        )
    });
    let parts: Vec<_> = counts
        .iter()
        .filter(|part| part.0 > 0)
        .map(|(layers, text)| format!(", {} {text}", count(*layers, "layer")))
        .collect();
    format!("verified {entry}: no damage{}", parts.concat())
}

pub fn difference(
    Difference {
        from,
        to,
        changed_bytes,
        extents,
    }: &Difference,
) -> String {
    let mut rows = String::from(if extents.is_empty() {
        ""
    } else {
        "OFFSET\tLENGTH\tNOW\n"
    });
    for Changed {
        offset_bytes,
        length_bytes,
        zero,
    } in extents
    {
        let _ = writeln!(
            rows,
            "{offset_bytes}\t{length_bytes}\t{}",
            if *zero { "zeroes" } else { "data" }
        );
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

pub fn listing(
    Listing {
        entries,
        exclusive_bytes,
        unsupported,
    }: &Listing,
    prefix: &str,
    as_tree: bool,
) -> String {
    let mut rows = String::from("NAME\tKIND\tSIZE\tLAYERS\tEXCLUSIVE\tHERE\tPUSHED\tCREATED\n");
    let order = if as_tree {
        tree::draw(
            &entries
                .iter()
                .map(|listed| &listed.entry.record)
                .collect::<Vec<_>>(),
        )
    } else {
        (0..entries.len()).map(|at| (at, String::new())).collect()
    };
    for (at, lines) in order {
        let Listed {
            entry,
            exclusive_bytes,
            whereabouts,
        } = &entries[at];
        let (record, size) = (&entry.record, BinaryBytes(entry.record.size_bytes));
        let exclusive =
            exclusive_bytes.map_or_else(|| "-".into(), |bytes| BinaryBytes(bytes).to_string());
        let (here, pushed) = (
            (whereabouts.resident_share * 100.0).floor(),
            standing(whereabouts),
        );
        let _ = writeln!(
            rows,
            "{lines}{entry}\t{}\t{size}\t{}\t{exclusive}\t{here}%\t{pushed}\t{}",
            format_args!(
                "{}{}",
                record.kind,
                if record.current_vm().is_some() {
                    "+memory"
                } else {
                    ""
                }
            ),
            record.all_layers().len(),
            when(&record.created)
        );
    }
    rows.extend(
        unsupported
            .iter()
            .map(|generation| format!("{generation}\tneeds a later snapblk\n")),
    );
    let only = exclusive_bytes.filter(|_| !prefix.is_empty());
    rows.extend(only.map(|bytes| {
        format!(
            "\nonly names that start with {prefix:?} hold {}",
            BinaryBytes(bytes)
        )
    }));
    table(&rows)
}

pub fn inspection(
    Inspection {
        entry,
        exclusive_bytes,
        whereabouts,
        generations,
        server,
        stack,
    }: &Inspection,
) -> String {
    let record = &entry.record;
    let mut rows = format!(
        "{}\t{entry}\nid\t{}\nsize\t{}\ncreated\t{}\n",
        record.kind,
        record.id,
        BinaryBytes(record.size_bytes),
        when(&record.created)
    );
    rows.extend(
        record
            .details
            .expires
            .iter()
            .map(|expires| format!("expires\t{}\n", when(expires))),
    );
    rows.extend(
        record.details.labels.iter().map(|(key, value)| {
            format!("label\t{}={}\n", key.escape_debug(), value.escape_debug())
        }),
    );
    rows.extend(record.details.image.iter().map(|image| {
        format!(
            "image\t{} ({})\n",
            image.source.escape_debug(),
            image.digest.escape_debug()
        )
    }));
    rows.extend(whereabouts.persistence.iter().map(|known| {
        format!(
            "persists to\t{}; pushed: {}\n",
            known.store,
            standing(whereabouts)
        )
    }));
    if whereabouts.residency.missing_bytes > 0 {
        let _ = writeln!(
            rows,
            "only in the store\t{}",
            BinaryBytes(whereabouts.residency.missing_bytes)
        );
    }
    rows.extend(record.current_vm().map(
        |Vm {
             memory, platform, ..
         }| {
            let (vmm, cpu) = (
                platform.vmm.as_deref().unwrap_or("a VMM").escape_debug(),
                platform.cpu.escape_debug(),
            );
            format!(
                "memory\t{}, from {vmm} on {cpu}\n",
                BinaryBytes(memory.size_bytes)
            )
        },
    ));
    rows.extend(whereabouts.pinned.then_some("pinned\tyes\n"));
    rows.extend(record.parent.map(|parent| format!("parent\t{parent}\n")));
    rows.extend(generations.iter().map(|known| {
        format!(
            "pushed\t{}@{} in {}\n",
            known.name, known.generation, known.store
        )
    }));
    if let Some(server) = server {
        let vmm = if server.attached {
            "a VMM is attached"
        } else {
            "no VMM is attached"
        };
        let _ = writeln!(
            rows,
            "served\tby process {} on {}; {vmm}",
            server.pid,
            server
                .socket
                .as_deref()
                .or(server.file.as_deref())
                .unwrap_or("an inherited socket")
        );
        rows.extend(
            server
                .stalled
                .as_ref()
                .map(|reason| format!("STALLED\t{reason}\n")),
        );
    }
    let _ = writeln!(
        rows,
        "removal frees\t{}\n\nLAYER\tPART\tSTATE\tON THIS HOST\tIN THE STORE\tSHARED",
        BinaryBytes(*exclusive_bytes)
    );
    for layer in stack.iter().rev() {
        let stored = layer
            .stored_bytes
            .map_or_else(|| "-".into(), |bytes| BinaryBytes(bytes).to_string());
        let shared = yes(layer.shared);
        let _ = writeln!(
            rows,
            "{}\t{}\t{}\t{}\t{stored}\t{shared}",
            layer.id,
            layer.part,
            layer.state,
            BinaryBytes(layer.allocated_bytes)
        );
    }
    table(&rows)
}

pub fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

pub fn names(entries: &[Entry]) -> String {
    let names = entries.iter().map(Entry::to_string).collect::<Vec<_>>();
    if names.is_empty() {
        "nothing".into()
    } else {
        names.join(", ")
    }
}

fn yes(is_so: bool) -> &'static str {
    if is_so { "yes" } else { "no" }
}

fn standing(whereabouts: &Whereabouts) -> &'static str {
    match whereabouts.persistence.as_ref().map(|known| known.state) {
        Some(Standing::Owed) => "owed",
        Some(Standing::Diverged) => "diverged",
        _ if whereabouts.stored == Stored::InRoot => "in root",
        _ => yes(whereabouts.pushed),
    }
}

/// To the second.
fn when(time: &str) -> String {
    format!("{}Z", time.split(['.', 'Z']).next().unwrap_or_default())
}

pub fn table(rows: &str) -> String {
    let mut aligned = tabwriter::TabWriter::new(Vec::new());
    let _ = aligned.write_all(rows.as_bytes());
    String::from_utf8_lossy(&aligned.into_inner().unwrap_or_default()).into_owned()
}
