//! Many snapshots: starting a disk from one among thousands, and a disk that has had a thousand.

use std::thread;
use std::time::Duration;

use snapblk_tests::client::Client;
use snapblk_tests::host::{Host, number};
use snapblk_tests::process::{Process, wait_until};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::Options;
use crate::contender::{self, qemu_command, qemu_version, write_image};
use crate::load::{self, READ};
use crate::report::{Report, Samples, in_turns, time_ms};

const BASE_BYTES: usize = 64 * MIB;

fn host_with_base(size: usize) -> Host {
    let host = Host::default();
    write_image(&host.path("image"), size, BASE_BYTES);
    host.ok("import image base");
    host
}

fn first_block(host: &Host, name: &str, backend: Process) -> (Client, Process) {
    let mut client = Client::connect(&host.path(name));
    client.read(0, BLOCK);
    (client, backend)
}

pub fn start(report: &mut Report) {
    let (small, large, crowded) = (
        host_with_base(1 << 30),
        host_with_base(1 << 40),
        host_with_base(1 << 30),
    );
    thread::scope(|scope| {
        for disk in ["a", "b", "c", "d"] {
            let crowded = &crowded;
            crowded.ok(&format!("create {disk} --from base"));
            scope.spawn(move || {
                (0..2500).for_each(|n| _ = crowded.ok(&format!("snapshot {disk} {disk}/{n}")))
            });
        }
    });
    rustix::fs::sync();
    let ours = |host: &Host, name: &str| {
        host.ok(&format!("create {name} --from base"));
        first_block(
            host,
            name,
            Process::spawn(&mut host.command(&format!("serve {name} -q --socket {name}"))),
        )
    };
    let qcow2 = |host: &Host, name: &str| {
        let overlay = host.path(format!("{name}.qcow2"));
        contender::create_qcow2(&host.path("image"), "raw", &overlay);
        first_block(
            host,
            name,
            contender::spawn(
                &[],
                &qemu_command("threads", "qcow2"),
                &overlay,
                &host.path(name),
            ),
        )
    };
    let once = |at_once: usize,
                host: &Host,
                start: &(dyn Fn(&Host, &str) -> (Client, Process) + Sync)|
     -> Vec<f64> {
        let timed = || {
            let mut running = None;
            (
                time_ms(|| running = Some(start(host, &format!("d{}", fastrand::u64(..))))),
                running,
            )
        };
        let all: Vec<_> = thread::scope(|scope| {
            let starts: Vec<_> = (0..at_once).map(|_| scope.spawn(timed)).collect();
            starts
                .into_iter()
                .map(|start| start.join().expect("no start panics"))
                .collect()
        });
        all.iter().map(|started| started.0).collect()
    };
    let names = [
        "snapblk, 1 GiB",
        "snapblk, 1 TiB",
        "snapblk, among 10,000 snapshots",
        "qemu-img and qemu-storage-daemon",
    ];
    let mut rows = names.map(|name| (name.to_owned(), Vec::new()));
    for at_once in [1, 10] {
        let round = |_| {
            [
                once(at_once, &small, &ours),
                once(at_once, &large, &ours),
                once(at_once, &crowded, &ours),
                once(at_once, &small, &qcow2),
            ]
        };
        let rounds: Vec<_> = (0..200 / at_once).map(round).collect();
        for (at, row) in rows.iter_mut().enumerate() {
            let times: Samples = rounds.iter().flat_map(|round| round[at].clone()).collect();
            row.1.extend([times.median(), times.quantile(0.99)]);
        }
    }
    let title = format!(
        "Milliseconds from create to the first block, 200 times, beside {}",
        qemu_version()
    );
    report.table(
        &title,
        &["p50", "p99", "p50, ten at once", "p99, ten at once"],
        &rows,
    );
}

pub fn thousand(options: &Options, report: &mut Report) {
    const SIZE: usize = 256 * MIB;
    let host = Host::default();
    write_image(&host.path("image"), SIZE, SIZE);
    let mut model = std::fs::read(host.path("image")).expect("it was just written");
    for line in ["import image base", "push base", "create disk --from base"] {
        host.ok(line);
    }
    let server = host.serve("disk");
    let (mut client, mut rng) = (server.connect(), fastrand::Rng::with_seed(1));
    let (mut changed, mut uploaded, mut history) = (0, 0, Vec::new());
    for n in 0..1000 {
        let mut write = |_| {
            let bytes = noise(rng.u64(..), rng.usize(1..=4) * BLOCK);
            let offset = rng.usize(..(SIZE - bytes.len()) / BLOCK) * BLOCK;
            client.write(offset, &bytes);
            (offset, bytes)
        };
        history.push((0..16).map(&mut write).collect::<Vec<_>>());
        let taken = host.ok(&format!("snapshot disk s{n} --push"));
        (changed, uploaded) = (
            changed + number(&taken["changed_bytes"]),
            uploaded + number(&taken["push"]["uploaded_bytes"]),
        );
    }
    wait_until("the last merge", || host.layers("disk").len() <= 32);
    host.ok("flatten s999 flat");
    host.ok("create shallow --from flat");
    let flat = host.serve("shallow");
    let mut clients = [client, flat.connect()];
    clients
        .iter_mut()
        .for_each(|client| load::warm(client, SIZE, false));
    let [deep, shallow] = in_turns(options.rounds * 2 + 1, |_| {
        clients.each_mut().map(|client| {
            READ.run(client, SIZE, Duration::from_millis(500), usize::MAX)
                .per_second
        })
    });

    // Each checkpoint is pulled into another root, served from there, and read whole.
    let (other, mut exact) = (host.neighbour(), 0);
    other.ok("create disk --from base");
    let restored = other.serve("disk");
    for (n, writes) in history.iter().enumerate() {
        writes
            .iter()
            .for_each(|(offset, bytes)| model[*offset..][..bytes.len()].copy_from_slice(bytes));
        other.ok(&format!("revert disk s{n}"));
        exact += usize::from(restored.connect().holds(&model));
    }
    report.figures(
        "One 256 MiB disk after 1,000 pushed checkpoints of 16 scattered writes each",
        &[
            ("layers", host.layers("disk").len() as f64),
            ("4 KiB random reads a second", deep.median()),
            (
                "that ÷ the same disk as one layer",
                deep.median() / shallow.median(),
            ),
            ("changed, MiB", (changed / MIB) as f64),
            ("uploaded ÷ changed", uploaded as f64 / changed as f64),
            ("checkpoints that restore exactly", exact as f64),
        ],
    );
}
