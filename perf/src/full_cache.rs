//! Reading a disk that is ten times the cache's budget, beside a working set and a guest that writes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use snapblk_tests::client::Client;
use snapblk_tests::host::{Host, Server, number};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::distant::{Distant, finish};
use crate::load::{Load, Order, READ};
use crate::report::{Report, Samples, time_ms};

const BUDGET_BYTES: usize = 256 * MIB;
const LARGE_BYTES: usize = 10 * BUDGET_BYTES;
/// There are two: one that is cached before the scan and then left alone, and one that arrives in a full cache.
const WORKING_SET_BYTES: usize = 96 * MIB;
const WRITTEN_BYTES: usize = 16 * MIB;
const SCAN: Load = Load {
    order: Order::Sequential,
    bytes: MIB,
    depth: 8,
    ..READ
};
const SAMPLE_PERIOD: Duration = Duration::from_millis(2);

pub fn measure(report: &mut Report) {
    let distant = Distant::new();
    distant.push("large", LARGE_BYTES, 1, MIB / 8);
    for name in ["idle", "busy"] {
        distant.push(name, WORKING_SET_BYTES, 1, MIB / 8);
    }
    let host = distant.cold();
    set_budget(&host, BUDGET_BYTES);
    let [large, idle, busy] = ["large", "idle", "busy"].map(|name| serve_lazily(&host, name));
    host.ok(&format!("create writer --size {WRITTEN_BYTES}"));
    let writer = host.serve("writer");
    let [mut scanner, mut idle_reader, mut busy_reader] =
        [&large, &idle, &busy].map(Server::connect);

    read_through(&mut idle_reader, WORKING_SET_BYTES);
    let is_over = AtomicBool::new(false);
    let (scan_ms, cached_bytes, write_waits) = thread::scope(|scope| {
        let cached_bytes = scope.spawn(|| sample_cached_bytes(&host, &is_over));
        let write_waits = scope.spawn(|| keep_writing(&mut writer.connect(), &is_over));
        let first_ms = time_ms(|| read_through(&mut scanner, LARGE_BYTES));
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                read_through(&mut busy_reader, WORKING_SET_BYTES);
                thread::sleep(Duration::from_millis(100));
            }
        });
        let second_ms = time_ms(|| read_through(&mut scanner, LARGE_BYTES));
        is_over.store(true, Relaxed);
        let [cached_bytes, write_waits] = [cached_bytes, write_waits].map(|thread| thread.join());
        (
            first_ms + second_ms,
            cached_bytes.expect("it does not panic"),
            write_waits.expect("every write succeeds"),
        )
    });

    let cached_share = |name: &str| {
        let resident = number(&host.ok(&format!("inspect {name}"))["resident_bytes"]);
        resident as f64 / WORKING_SET_BYTES as f64
    };
    let downloaded = number(&host.ok("cache ls")["downloaded_bytes"]);
    let stored = number(&host.ok("du large --remote")["total_bytes"]);
    report.figures(
        "Two scans of a disk that is ten times the budget",
        &[
            (
                "the largest cache ÷ the budget",
                cached_bytes.quantile(1.0) / BUDGET_BYTES as f64,
            ),
            ("MiB/s", (2 * LARGE_BYTES / MIB) as f64 / (scan_ms / 1e3)),
            (
                "downloaded ÷ the stored bytes of two scans",
                downloaded as f64 / (2 * stored) as f64,
            ),
            (
                "cached afterwards ÷ the earlier working set",
                cached_share("idle"),
            ),
            (
                "cached afterwards ÷ the later working set",
                cached_share("busy"),
            ),
            ("a neighbour's write, median ms", write_waits.median()),
            ("a neighbour's write, p99 ms", write_waits.quantile(0.99)),
        ],
    );
    drop((idle, busy, writer));
    finish(host, large);
}

pub fn set_budget(host: &Host, bytes: usize) {
    fs::create_dir_all(&host.root).expect("there is room");
    let config = format!("[cache]\nmax_bytes = \"{bytes}\"");
    fs::write(host.root.join("snapblk.toml"), config).expect("there is room");
}

fn serve_lazily(host: &Host, name: &str) -> Server {
    host.ok(&format!("create {name}-disk --from {name}"));
    // The large disk would be fetched whole if it fitted. Of the others, only the working set is wanted.
    let prefetch = if name == "large" { "all" } else { "none" };
    host.serve(&format!("{name}-disk --prefetch {prefetch}"))
}

fn read_through(client: &mut Client, bytes: usize) {
    SCAN.drive(client, bytes, bytes / MIB, |_, _| true);
}

/// The space that the layers take, as the filesystem counts it, until the scans are over.
fn sample_cached_bytes(host: &Host, is_over: &AtomicBool) -> Samples {
    let mut samples = Samples::default();
    while !is_over.load(Relaxed) {
        let layers = fs::read_dir(host.root.join("layers")).expect("the root has layers");
        let files = layers
            .flatten()
            .flat_map(|layer| layer.path().join("data").metadata());
        samples
            .0
            .push(files.map(|data| data.blocks() as f64 * 512.0).sum());
        thread::sleep(SAMPLE_PERIOD);
    }
    samples
}

/// Returns how long each write took.
fn keep_writing(client: &mut Client, is_over: &AtomicBool) -> Samples {
    let block = noise(1, BLOCK);
    let mut waits = Samples::default();
    while !is_over.load(Relaxed) {
        let offset = fastrand::usize(..WRITTEN_BYTES / BLOCK) * BLOCK;
        waits.0.push(time_ms(|| client.write(offset, &block)));
        thread::sleep(SAMPLE_PERIOD);
    }
    waits
}
