//! What it costs to push a disk every second, and what a dead host then loses. Also what leases cost an idle host.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use snapblk_tests::client::Client;
use snapblk_tests::host::{Host, Server, list, number};
use snapblk_tests::link::Link;
use snapblk_tests::minio::{Minio, host_at};
use snapblk_tests::proxy::{self, Message};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::Options;
use crate::distant::{Distant, finish};
use crate::load::{Load, Order, READ, WRITE, warm};
use crate::report::{Report, Samples, compare, in_turns, time_ms};

const CONTINUOUS: &str = "--persist --persist-every 1s --keep 10";
/// The steady guest writes this much at a time, always to new blocks, so that no merge can leave anything out.
const WRITE_BYTES: usize = 32 << 10;
const WRITE_PERIOD: Duration = Duration::from_millis(16);
const PLACES: usize = 1 << 18;
const IDLE_TIME: Duration = Duration::from_secs(20);

/// A distant store that notes what it is asked.
struct WatchedStore {
    minio: Minio,
    link: Arc<Link>,
    seen: Arc<Seen>,
}

#[derive(Default)]
struct Seen {
    requests: AtomicUsize,
    generations: Mutex<Vec<Published>>,
}

#[derive(Clone, Copy)]
struct Published {
    time: Instant,
    /// How many of the steady guest's writes it has.
    writes: usize,
    /// How many requests the store had had by then.
    requests: usize,
}

impl WatchedStore {
    fn start() -> Self {
        let minio = Minio::start();
        let seen = Arc::new(Seen::default());
        let shared = Arc::clone(&seen);
        let proxy = proxy::start(minio.address, move |request, forward| {
            let requests = shared.requests.fetch_add(1, Relaxed);
            let answer = forward(request);
            if let Some(data_bytes) = data_bytes_of_manifest(request) {
                let published = Published {
                    time: Instant::now(),
                    writes: data_bytes / WRITE_BYTES,
                    requests,
                };
                shared.generations.lock().expect("no panic").push(published);
            }
            Some(answer)
        });
        Self {
            link: Link::like_s3(proxy),
            minio,
            seen,
        }
    }

    fn requests_during(&self, time: Duration) -> f64 {
        let before = self.seen.requests.load(Relaxed);
        sleep(time);
        (self.seen.requests.load(Relaxed) - before) as f64
    }
}

fn data_bytes_of_manifest(request: &Message) -> Option<usize> {
    if !request.is("PUT", "/names/") {
        return None;
    }
    let manifest: Value = serde_json::from_slice(&request.body).ok()?;
    let layers = list(manifest.pointer("/parts/disk/layers")?).iter();
    Some(layers.map(|layer| number(&layer["data_bytes"])).sum())
}

pub fn measure(options: &Options, report: &mut Report) {
    let is_wanted = |part: &str| options.only.is_empty() || options.only.contains(&part.into());
    if is_wanted("steady") {
        steady(options, report);
    }
    if is_wanted("throughput") {
        throughput(report);
    }
}

/// A prime scatters the writes, so that no place comes twice.
fn offset_of(write: usize) -> usize {
    write * 0x9e37_79b1 % PLACES * WRITE_BYTES
}

fn steady(options: &Options, report: &mut Report) {
    let store = WatchedStore::start();
    let host = host_at(store.link.address);
    let size = PLACES * WRITE_BYTES;
    host.ok(&format!("create box --size {size} {CONTINUOUS}"));
    let server = host.serve("box");
    let mut client = server.connect();
    let mut completed = Vec::new();

    write_steadily(&mut client, &mut completed, Duration::from_secs(3));
    sleep(Duration::from_secs(3));
    let idle_requests = store.requests_during(IDLE_TIME);

    store.seen.generations.lock().expect("no panic").clear();
    let requests_before = store.seen.requests.load(Relaxed);
    let time = Duration::from_secs(options.seconds);
    write_steadily(&mut client, &mut completed, time);
    let killed = Instant::now();
    finish(host, server);
    let requests = store.seen.requests.load(Relaxed) - requests_before;
    let uploaded_bytes = store.link.up.load(Relaxed);

    let generations = store.seen.generations.lock().expect("no panic").clone();
    let pairs = || generations.array_windows::<2>();
    let per_push = Samples::from_iter(pairs().map(|[a, b]| (b.requests - a.requests) as f64));
    let at_risk =
        Samples::from_iter(pairs().map(|[a, b]| (b.time - completed[a.writes]).as_secs_f64()));

    let link = Link::like_s3(store.minio.address);
    let [resume_ms] = in_turns(options.rounds, |_| [cold_resume_ms(&link)]);
    let kept = count_kept_writes(&store.minio.host(), completed.len());
    let lost = completed.get(kept).map(|&first| killed - first);

    let written_bytes = completed.len() * WRITE_BYTES;
    let figures = [
        ("MiB written", (written_bytes / MIB) as f64),
        ("pushes", generations.len() as f64),
        (
            "requests a push",
            requests as f64 / generations.len() as f64,
        ),
        ("requests of the median push", per_push.median()),
        ("most requests between two pushes", per_push.quantile(1.0)),
        ("requests in 20 s without writes", idle_requests),
        (
            "bytes uploaded for each written",
            uploaded_bytes as f64 / written_bytes as f64,
        ),
        (
            "seconds at risk just before a push, median",
            at_risk.median(),
        ),
        ("seconds at risk, most", at_risk.quantile(1.0)),
        (
            "seconds lost to the kill",
            lost.unwrap_or_default().as_secs_f64(),
        ),
        (
            "round trips of a cold resume",
            resume_ms.median() / 1e3 / link.delay.as_secs_f64(),
        ),
    ];
    let title = format!("{time:?} of steady writes, pushed every second");
    report.figures(&title, &figures);
}

/// Adds the time at which each write has completed.
fn write_steadily(client: &mut Client, completed: &mut Vec<Instant>, time: Duration) {
    let started = Instant::now();
    let mut due = started;
    while due < started + time {
        let write = completed.len();
        client.write(offset_of(write), &noise(write as u64, WRITE_BYTES));
        completed.push(Instant::now());
        due += WRITE_PERIOD;
        sleep(due.saturating_duration_since(Instant::now()));
    }
}

fn cold_resume_ms(link: &Link) -> f64 {
    rustix::fs::sync();
    let host = host_at(link.address);
    let mut started = None;
    let ms = time_ms(|| {
        host.ok("create box --persist");
        let server = started.insert(host.serve("box"));
        server.connect().read(offset_of(0), BLOCK)
    });
    finish(host, started.expect("it was started"));
    ms
}

/// Checks that the newest generation has the writes up to some point and none after it, and returns that point.
fn count_kept_writes(host: &Host, written: usize) -> usize {
    host.ok("pull box");
    host.ok("create check --from box@latest");
    let server = host.serve("check");
    let mut client = server.connect();
    let mut kept = 0;
    for write in 0..written {
        let bytes = client.read(offset_of(write), WRITE_BYTES);
        if write == kept && bytes == noise(write as u64, WRITE_BYTES) {
            kept += 1;
        } else {
            assert!(bytes.iter().all(|&byte| byte == 0), "write {write}");
        }
    }
    kept
}

fn throughput(report: &mut Report) {
    const SPAN: usize = 256 * MIB;
    const TURN: Duration = Duration::from_secs(4);
    let distant = Distant::new();
    distant.push("base", SPAN, 1, MIB / 3);
    let host = distant.cold();
    host.ok("pull base");

    let commits = Load {
        depth: 1,
        flushes: true,
        order: Order::Once,
        ..WRITE
    };
    let loads = [
        ("4 KiB writes, each with a flush", Some(commits)),
        ("4 KiB reads at depth 64, and 2 MiB/s of writes", None),
    ];
    let row = |(label, load): (&str, Option<Load>)| {
        let figures = compare(|_, which| {
            let flags = if which == 0 { CONTINUOUS } else { "" };
            let name = format!("disk-{}", fastrand::u64(..));
            host.ok(&format!("create {name} --from base {flags}"));
            let server = host.serve(&name);
            let mut client = server.connect();
            // The first push checks everything, and is not what a long run sees.
            warm(&mut client, SPAN, false);
            client.write(0, &[1; BLOCK]);
            sleep(Duration::from_millis(1800));
            let per_second = match load {
                Some(load) => load.run(&mut client, SPAN, TURN, usize::MAX).per_second,
                None => reads_beside_writes(&mut client, SPAN, TURN),
            };
            drop(client);
            server.stop();
            host.ok(&format!("rm --prefix {name}"));
            rustix::fs::sync();
            per_second
        });
        (label.to_owned(), figures)
    };
    report.table(
        "Requests a second of a disk that is pushed every second, and of one that is not",
        &["pushed", "not pushed", "ratio", "ratio of two alike"],
        &loads.map(row),
    );
}

fn reads_beside_writes(client: &mut Client, span: usize, time: Duration) -> f64 {
    let bytes = noise(1, WRITE_BYTES);
    let started = Instant::now();
    let mut requests = 0;
    while started.elapsed() < time {
        client.write(fastrand::usize(..span / WRITE_BYTES) * WRITE_BYTES, &bytes);
        let due = Instant::now() + WRITE_PERIOD;
        requests += 1 + READ.drive(client, span, usize::MAX, |_, now| now < due);
    }
    requests as f64 / started.elapsed().as_secs_f64()
}

pub fn leases(report: &mut Report) {
    const LEASE: Duration = Duration::from_secs(20);
    let store = WatchedStore::start();
    let host = host_at(store.link.address);
    let mut servers: Vec<(Client, Server)> = Vec::new();
    let row = |disks: usize| {
        for number in servers.len()..disks {
            let lease = LEASE.as_secs();
            host.ok(&format!(
                "create box-{number} --size 1G {CONTINUOUS} --lease {lease}s"
            ));
            let server = host.serve(&format!("box-{number}"));
            servers.push((server.connect(), server));
        }
        // The count begins between two beats, once there are old ones to delete.
        sleep(LEASE * 5 / 8);
        let requests = store.requests_during(LEASE * 3);
        (disks.to_string(), vec![requests])
    };
    report.table(
        "Requests of an idle host in a minute, by the number of disks with a lease of 20 s",
        &["requests"],
        &[1, 200].map(row),
    );
}
