//! The everyday commands, beside those of another build.

use std::path::PathBuf;

use snapblk_tests::host::{self, Host};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::Options;
use crate::distant::{Distant, finish, start};
use crate::report::{PAIRS, Report, Samples, compare, time_ms};

/// One turn is the median of so many commands.
const REPEATS: usize = 15;

/// Does something to a host for the nth time, and returns the milliseconds of the part that counts.
type Workload = fn(&Host, usize) -> f64;

const WORKLOADS: [(&str, Workload); 4] = [
    ("create", create),
    ("snapshot of a served disk", snapshot_served),
    ("snapshot of a stopped disk", snapshot_stopped),
    ("create, serve and the first block", first_block),
];

pub fn measure(options: &Options, report: &mut Report) {
    let Some(baseline) = options.baseline.clone() else {
        return println!("The commands suite needs --baseline.");
    };
    // The baseline runs twice, which shows how far two identical builds differ.
    let builds = [host::binaries(), baseline.clone(), baseline];
    let mut rows = Vec::new();
    for (name, workload) in WORKLOADS {
        let hosts = builds.clone().map(|binaries| {
            let host = running(binaries, Host::default());
            host.add_disk(&noise(1, 16 * MIB));
            host
        });
        let turn = |pair: usize, build: usize| {
            let times = (0..REPEATS).map(|n| workload(&hosts[build], pair * REPEATS + n));
            times.collect::<Samples>().median()
        };
        rows.push((name.to_owned(), compare(turn)));
    }

    let distant = Distant::new();
    distant.push("cold", 64 * MIB, 4, 1024);
    let turn = |_, build: usize| {
        let (host, mut started) = (running(builds[build].clone(), distant.cold()), None);
        let ms = time_ms(|| started = Some(start(&host, "--from cold", "")));
        finish(host, started.expect("it was started").1);
        distant.round_trips(ms)
    };
    rows.push(("a cold start, in round trips".into(), compare(turn)));
    let columns = [
        "this build",
        "the baseline",
        "ratio",
        "the baseline ÷ itself",
    ];
    report.table(
        &format!("Milliseconds, and the median ratio of {PAIRS} alternating pairs"),
        &columns,
        &rows,
    );
}

fn running(binaries: PathBuf, mut host: Host) -> Host {
    host.binaries = binaries;
    host
}

fn create(host: &Host, n: usize) -> f64 {
    time_ms(|| host.ok(&format!("create d{n} --from base")))
}

fn snapshot_served(host: &Host, n: usize) -> f64 {
    host.ok("revert disk base");
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &noise(n as u64, 16 * BLOCK));
    client.flush();
    let ms = time_ms(|| host.ok(&format!("snapshot disk s{n}")));
    drop(client);
    server.stop();
    ms
}

fn snapshot_stopped(host: &Host, n: usize) -> f64 {
    host.ok("revert disk base");
    host.write_block("disk", 0, 1);
    time_ms(|| host.ok(&format!("snapshot disk s{n}")))
}

fn first_block(host: &Host, _: usize) -> f64 {
    host.ok("rm disk");
    time_ms(|| start(host, "--from base", ""))
}
