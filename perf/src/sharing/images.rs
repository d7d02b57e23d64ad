//! What one more image costs in space, in time and in page cache, and whether sharing slows its reads.

use std::process::Command;
use std::time::Duration;

use snapblk_tests::host::{Host, files_in, list, number};
use snapblk_tests::process::tool;
use snapblk_tests::{MIB, guest};

use super::space::{Space, mib};
use super::tasks::{TASKS, Tasks};
use crate::Options;
use crate::contender::evict;
use crate::distant::{Distant, finish, start};
use crate::load::{self, Load, Order, READ};
use crate::report::{Report, compare, in_turns, time_ms};

const FIRST: &str = TASKS[0].0;
const SIBLING: &str = TASKS[1].0;
const VARIANTS: [&str; 3] = ["rebuilt", "squashed", "patched"];
/// Debian's files fill more than this much of the disk.
const READ_SPAN: usize = 512 * MIB;

pub fn measure(options: &Options, report: &mut Report) {
    let tasks = Tasks::build(options);
    tasks.add_variants(FIRST);

    let host = Host::with_outside_store();
    space(&tasks, &host, report);
    another_host(&tasks, &host, report);
    for tag in TASKS.map(|(tag, _)| tag).iter().chain(&VARIANTS) {
        tasks.assert_exact(&host, tag);
    }
    import_time(&tasks, options, report);
    page_cache(&host, report);
    reads(&host, report);
    cold_start(&tasks, options, report);
}

fn space(tasks: &Tasks, host: &Host, report: &mut Report) {
    let add = |tag: &str| {
        Space::added_by(host, || {
            host.ok(&tasks.import(tag));
            host.ok(&format!("push {tag}"));
        })
    };
    let first = add(FIRST);
    let row = |label: String, added: Space, changed: Space| {
        let excess_percent =
            |added: f64, changed: f64, whole: f64| (added - changed) / whole * 100.0;
        let figures = vec![
            added.store,
            changed.store,
            excess_percent(added.store, changed.store, first.store),
            added.host,
            changed.host,
            excess_percent(added.host, changed.host, first.host),
        ];
        (label, figures)
    };

    let mut rows = vec![(
        format!("the first image, {FIRST}"),
        vec![
            first.store,
            f64::NAN,
            f64::NAN,
            first.host,
            f64::NAN,
            f64::NAN,
        ],
    )];
    for (tag, _) in &TASKS[1..] {
        let added = tasks.without_base_blob(|| add(tag));
        rows.push(row(format!("a sibling, {tag}"), added, alone(tasks, tag)));
    }
    let nothing = Space {
        store: 0.0,
        host: 0.0,
    };
    for (tag, changed) in VARIANTS
        .into_iter()
        .zip([nothing, nothing, alone(tasks, "patch")])
    {
        rows.push(row(format!("the first, {tag}"), add(tag), changed));
    }
    report.table(
        "MiB that an image adds, beside its new files alone, and the excess in percent of the first image",
        &["store", "new in the store", "store %", "host", "new on the host", "host %"],
        &rows,
    );
}

/// The space that the files of a tar take in a filesystem of their own, less that of an empty one.
fn alone(tasks: &Tasks, tar: &str) -> Space {
    let host = Host::with_outside_store();
    host.shell("mkdir empty; tar -C empty -cf empty.tar .");
    let add = |source: &str, name: &str| {
        Space::added_by(&host, || {
            host.ok(&format!("import {source} {name} --no-share --size 1G"));
            host.ok(&format!("push {name}"));
        })
    };
    let empty = add("empty.tar", "empty");
    let files = add(
        &tasks.builder.path(format!("{tar}.tar")).to_string_lossy(),
        "files",
    );
    Space {
        store: files.store - empty.store,
        host: files.host - empty.host,
    }
}

fn another_host(tasks: &Tasks, host: &Host, report: &mut Report) {
    let other = host.neighbour();
    tasks.without_base_blob(|| other.ok(&tasks.import(FIRST)));
    let pushed = other.ok(&format!("push {FIRST} --as again"));
    report.figures(
        "The first image, imported and pushed on another host",
        &[
            ("layers uploaded", number(&pushed["uploaded_layers"]) as f64),
            ("bytes uploaded", number(&pushed["uploaded_bytes"]) as f64),
        ],
    );
}

fn import_time(tasks: &Tasks, options: &Options, report: &mut Report) {
    let tags = [FIRST, TASKS[1].0, TASKS[2].0, TASKS[3].0, "rebuilt"];
    let times = in_turns(options.rounds, |_| {
        let host = Host::default();
        tags.map(|tag| {
            rustix::fs::sync();
            time_ms(|| host.ok(&tasks.import(tag)))
        })
    });
    let first_ms = times[0].median();
    let mut rows = Vec::new();
    for (tag, ms) in tags.iter().zip(&times) {
        rows.push((
            tag.to_string(),
            vec![ms.median(), ms.spread(), ms.median() / first_ms],
        ));
    }
    report.table(
        "Importing one image after the other",
        &["ms", "spread %", "÷ the first"],
        &rows,
    );
}

fn page_cache(host: &Host, report: &mut Report) {
    let read_everything = |tag: &str| {
        let script = "find /usr /opt -type f -print0 | xargs -0 cat >/dev/null";
        guest::run(host, &format!("{tag}-disk --from {tag}"), script);
        cached_mib(host)
    };
    evict(&host.root.join("layers"));
    let [one, _, _, four] = TASKS.map(|(tag, _)| read_everything(tag));
    report.figures(
        "The host's page cache, after guests have read all their files",
        &[
            ("one guest, MiB", one),
            ("four on siblings, MiB", four),
            ("four ÷ one", four / one),
        ],
    );
}

/// How much of the layers is in the page cache.
fn cached_mib(host: &Host) -> f64 {
    let listing = tool(
        Command::new("fincore")
            .args(["--bytes", "--noheadings", "--output", "RES"])
            .args(files_in(host.root.join("layers"))),
    );
    let sizes = listing.split_whitespace();
    mib(sizes
        .map(|bytes| bytes.parse::<u64>().expect("it is a number"))
        .sum())
}

fn reads(host: &Host, report: &mut Report) {
    let sequential = Load {
        order: Order::Sequential,
        bytes: MIB,
        depth: 8,
        ..READ
    };
    let mut rows = Vec::new();
    for tag in [SIBLING, "rebuilt"] {
        // The flat one is served twice, which shows how far two identical disks differ.
        let snapshots = [
            tag.to_owned(),
            format!("{tag}-flat"),
            format!("{tag}-flat-again"),
        ];
        for flat in &snapshots[1..] {
            host.ok(&format!("flatten {tag} {flat}"));
        }
        evict(&host.root.join("layers"));
        let mut disks = snapshots.map(|snapshot| {
            host.ok(&format!("create {snapshot}-reader --from {snapshot}"));
            let server = host.serve(&format!("{snapshot}-reader"));
            let mut client = server.connect();
            load::warm(&mut client, READ_SPAN, false);
            (client, server)
        });
        for (label, load) in [("4 KiB random", READ), ("1 MiB sequential", sequential)] {
            let figures = compare(|_, disk| {
                let client = &mut disks[disk].0;
                load.run(client, READ_SPAN, Duration::from_secs(1), usize::MAX)
                    .per_second
            });
            rows.push((format!("{tag}, {label}"), figures));
        }
    }
    report.table(
        "Cached reads a second, beside the same bytes in one layer",
        &["shared", "flat", "ratio", "flat ÷ itself"],
        &rows,
    );
}

fn cold_start(tasks: &Tasks, options: &Options, report: &mut Report) {
    let distant = Distant::new();
    let tags = [FIRST, "rebuilt", "patched"];
    let layer_counts = tags.map(|tag| {
        let imported = distant.source.ok(&tasks.import(tag));
        distant.source.ok(&format!("push {tag}"));
        list(&imported["layers"]).len()
    });
    let times = in_turns(options.rounds * 3, |_| {
        tags.map(|tag| {
            let (host, mut started) = (distant.cold(), None);
            let ms = time_ms(|| started = Some(start(&host, &format!("--from {tag}"), "")));
            finish(host, started.expect("it was started").1);
            ms
        })
    });
    let mut rows = Vec::new();
    for ((tag, layers), ms) in tags.iter().zip(layer_counts).zip(&times) {
        let figures = vec![
            layers as f64,
            ms.median(),
            ms.spread(),
            distant.round_trips(ms.median()),
        ];
        rows.push((tag.to_string(), figures));
    }
    report.table(
        "From create in an empty root to the first block",
        &["layers", "ms", "spread %", "round trips"],
        &rows,
    );
}
