//! PostgreSQL under pgbench, with and without a pushed snapshot every few seconds.

mod postgres;
mod replay;
mod trace;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use snapblk_tests::host::Host;
use snapblk_tests::minio::Minio;
use snapblk_tests::process::tool;

use self::postgres::Postgres;
use self::trace::Trace;
use crate::Options;
use crate::load::Outcome;
use crate::qcow2::Qcow2Chain;
use crate::report::{Report, compare, in_turns};

const SNAPSHOT_PERIOD: Duration = Duration::from_secs(5);
/// Each measurement lasts for two snapshots.
const TURN: Duration = Duration::from_secs(10);

/// A pushed snapshot, and how much of the server's log was durable before it began.
struct Checkpoint {
    name: String,
    flushed_bytes: u64,
}

pub fn in_a_guest(options: &Options, report: &mut Report) {
    let minio = Minio::start();
    let host = host_with_database(options, &minio);
    let mut postgres = Postgres::boot(&host, "disk --from database");

    let flushed = AtomicU64::new(0);
    let mut checkpoints = Vec::new();
    let figures = compare(|_, contender| {
        let takes_snapshots = contender == 0;
        let snapshot = || {
            if takes_snapshots {
                let name = format!("step-{}", checkpoints.len());
                let flushed_bytes = flushed.load(Ordering::SeqCst);
                host.ok(&format!("snapshot disk {name} --no-sync --push"));
                checkpoints.push(Checkpoint {
                    name,
                    flushed_bytes,
                });
            }
        };
        let note_flushed = |bytes| flushed.store(bytes, Ordering::SeqCst);
        let transactions = periodically(snapshot, || postgres.bench(TURN, note_flushed));
        transactions as f64 / TURN.as_secs_f64()
    });
    postgres.stop();
    report.table(
        "pgbench's transactions a second, in a guest that may be emulated",
        &["with snapshots", "without", "ratio", "without ÷ itself"],
        &[("4 clients".into(), figures)],
    );

    check_recovery(&minio.host(), &checkpoints);
    report.figures(
        "Those snapshots, each booted on another host",
        &[("recovered, with equal balances", checkpoints.len() as f64)],
    );
}

fn check_recovery(host: &Host, checkpoints: &[Checkpoint]) {
    let mut earlier = 0;
    for checkpoint in checkpoints {
        let name = &checkpoint.name;
        let mut postgres = Postgres::boot(host, &format!("from-{name} --from {name}"));
        let recovered_bytes = postgres.flushed_bytes();
        assert!(
            (1..=recovered_bytes).contains(&checkpoint.flushed_bytes),
            "{name} has {recovered_bytes} bytes of log, and {} were durable",
            checkpoint.flushed_bytes
        );
        let transactions = postgres.audit();
        assert!(transactions > earlier, "{name} has no new transaction");
        earlier = transactions;
        postgres.stop();
    }
}

/// An emulated guest is too slow to feel the disk's latency, so our own client repeats its requests.
pub fn replayed(options: &Options, report: &mut Report) {
    let minio = Minio::start();
    let host = host_with_database(options, &minio);
    let mut postgres = Postgres::boot(&host, "recorded --from database");
    let trace = Trace::parse(&postgres.record(3 * TURN));
    postgres.stop();
    report.figures("The recorded requests", &trace.summary());

    host.ok("export database database.img");
    let figures = in_turns(options.rounds, |round| {
        let outcomes = [
            replay_on_snapblk(&host, &trace, &format!("plain-{round}"), false),
            replay_on_snapblk(&host, &trace, &format!("pushed-{round}"), true),
            replay_on_qcow2(&host, &trace, "threads", false),
            replay_on_qcow2(&host, &trace, "threads", true),
            replay_on_qcow2(&host, &trace, "io_uring", false),
            replay_on_qcow2(&host, &trace, "io_uring", true),
        ];
        let flat: [f64; 12] = outcomes
            .map(|outcome| [outcome.per_second, outcome.p99_us])
            .as_flattened()
            .try_into()
            .expect("each of six has two figures");
        flat
    });

    let titles = [
        "snapblk",
        "snapblk, with pushed snapshots",
        "qcow2 on threads",
        "qcow2 on threads, with snapshots",
        "qcow2 on io_uring",
        "qcow2 on io_uring, with snapshots",
    ];
    let mut rows = Vec::new();
    for (title, [speed, p99]) in titles.iter().zip(figures.as_chunks().0) {
        let row = vec![speed.median(), speed.spread(), p99.median()];
        rows.push((title.to_string(), row));
    }
    report.table(
        "Those requests from our own client, without the guest's pauses",
        &["requests/s", "spread %", "p99 µs"],
        &rows,
    );
}

fn replay_on_snapblk(host: &Host, trace: &Trace, disk: &str, takes_snapshots: bool) -> Outcome {
    host.ok(&format!("create {disk} --from database"));
    rustix::fs::sync();
    let server = host.serve(disk);
    let mut client = server.connect();

    let mut count = 0;
    let snapshot = || {
        if takes_snapshots {
            host.ok(&format!("snapshot {disk} {disk}-{count} --push"));
            count += 1;
        }
    };
    periodically(snapshot, || replay::run(&mut client, trace, TURN))
}

fn replay_on_qcow2(host: &Host, trace: &Trace, aio: &str, takes_snapshots: bool) -> Outcome {
    let mut chain = Qcow2Chain::serve(&host.path("database.img"), aio);
    rustix::fs::sync();
    let mut client = chain.connect();

    let snapshot = || {
        if takes_snapshots {
            chain.snapshot();
        }
    };
    periodically(snapshot, || replay::run(&mut client, trace, TURN))
}

/// A host that has pushed the snapshot `database`, which has pgbench's tables.
fn host_with_database(options: &Options, minio: &Minio) -> Host {
    let host = minio.host();
    let image = options.postgres.as_ref();
    tool(
        host.command("import")
            .arg(image.expect("--postgres names an image"))
            .arg("debian"),
    );
    Postgres::initialize(&host, "new --from debian");
    host.ok("snapshot new database --push");
    host
}

/// Runs `work`, and calls `tick` in the middle of each [`SNAPSHOT_PERIOD`] meanwhile.
fn periodically<T>(mut tick: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let (working, work_has_ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut due = Instant::now() + SNAPSHOT_PERIOD / 2;
            loop {
                let wait = due.saturating_duration_since(Instant::now());
                if work_has_ended.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
                tick();
                due += SNAPSHOT_PERIOD;
            }
        });
        let result = work();
        drop(working);
        result
    })
}
