//! Requests a second, from one client to each backend in turn.

use std::process::Command;
use std::time::Duration;

use snapblk_tests::MIB;
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;

use crate::contender::{Contender, cpu_seconds, evict, qemu_command, qemu_version, write_image};
use crate::load::{self, Load, Order, READ, WRITE};
use crate::report::{Report, Samples, in_turns, time_ms};
use crate::{Options, plot};

const TIME: Duration = Duration::from_secs(1);

/// What the disk holds when the clock starts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Empty,
    /// Data that is not in memory.
    Cold,
    /// Data that the client has just read, or for a load of writes, written.
    Warm,
}

const WORKLOADS: [(&str, &str, State, Load); 7] = [
    (
        "read-4k-qd64",
        "4 KiB random read, depth 64",
        State::Warm,
        READ,
    ),
    (
        "overwrite-4k-qd64",
        "4 KiB random overwrite, depth 64",
        State::Warm,
        WRITE,
    ),
    (
        "read-4k-qd1",
        "4 KiB random read, depth 1",
        State::Warm,
        Load { depth: 1, ..READ },
    ),
    (
        "first-write-4k-qd64",
        "4 KiB first write, depth 64",
        State::Empty,
        Load {
            order: Order::Once,
            ..WRITE
        },
    ),
    (
        "overwrite-1m-qd8",
        "1 MiB sequential overwrite, depth 8",
        State::Warm,
        Load {
            order: Order::Sequential,
            bytes: MIB,
            depth: 8,
            ..WRITE
        },
    ),
    (
        "write-flush-qd1",
        "4 KiB write and flush, depth 1",
        State::Warm,
        Load {
            depth: 1,
            flushes: true,
            ..WRITE
        },
    ),
    (
        "cold-read-4k-qd64",
        "4 KiB cold random read, depth 64",
        State::Cold,
        READ,
    ),
];

pub fn against_peers(options: &Options, report: &mut Report) {
    let mut contenders = vec![("snapblk".to_owned(), Contender::Ours(String::new()))];
    let program = std::env::current_exe().expect("a program has a path");
    for way in ["mapping", "calls"] {
        let command = format!(
            "{} --floor {way} --image {{image}} --socket {{socket}}",
            program.display()
        );
        contenders.push((format!("the floor, by {way}"), Contender::Raw(command)));
    }
    if !options.no_qemu {
        println!("\nThe peer is {}.", qemu_version());
        contenders.extend([
            (
                "QEMU raw, threads".into(),
                Contender::Raw(qemu_command("threads", "raw")),
            ),
            (
                "QEMU raw, io_uring".into(),
                Contender::Raw(qemu_command("io_uring", "raw")),
            ),
            (
                "QEMU qcow2, io_uring".into(),
                Contender::Qcow2(qemu_command("io_uring", "qcow2")),
            ),
        ]);
    }
    contenders.extend(
        options
            .baseline
            .clone()
            .map(|folder| ("baseline".into(), Contender::Build(folder))),
    );
    let peers = options
        .peers
        .iter()
        .map(|peer| peer.split_once('=').expect("a peer is NAME=COMMAND"));
    contenders.extend(peers.map(|(name, command)| (name.into(), Contender::Raw(command.into()))));
    compare(options, report, &contenders, "requests");
}

pub fn against_ourselves(options: &Options, report: &mut Report) {
    let ways = [
        "",
        "--without mapped",
        "--without fixed-buffers",
        "--without ring",
        "--poll 0",
        "--unconfined",
    ];
    let contenders = ways.map(|way| {
        (
            if way.is_empty() { "default" } else { way }.to_owned(),
            Contender::Ours(way.into()),
        )
    });
    compare(options, report, &contenders, "ways");
}

fn compare(
    options: &Options,
    report: &mut Report,
    contenders: &[(String, Contender)],
    plot_name: &str,
) {
    let mut groups = Vec::new();
    for &(key, title, state, load) in &WORKLOADS {
        if !options.only.is_empty() && !options.only.iter().any(|only| only == key) {
            continue;
        }
        let round = |_| {
            contenders
                .iter()
                .map(|(_, contender)| measure(options, contender, state, load))
                .collect()
        };
        let rounds: Vec<Vec<[f64; 3]>> = (0..options.rounds).map(round).collect();
        let samples = |contender: usize, figure: usize| {
            rounds
                .iter()
                .map(|round| round[contender][figure])
                .collect::<Samples>()
        };
        let row = |(at, (name, _)): (usize, &(String, _))| {
            let speed = samples(at, 0);
            (
                name.clone(),
                vec![
                    speed.median(),
                    speed.spread(),
                    samples(at, 1).median(),
                    samples(at, 2).median(),
                    samples(0, 0).median() / speed.median(),
                ],
            )
        };
        let rows: Vec<_> = contenders.iter().enumerate().map(row).collect();
        report.table(
            title,
            &[
                "requests/s",
                "spread %",
                "p99 µs",
                "CPU µs/request",
                "first row ÷ this",
            ],
            &rows,
        );
        groups.push((
            title.into(),
            rows.into_iter()
                .map(|(name, figures)| (name, figures[0]))
                .collect(),
        ));
    }
    plot::bars(
        &report.plot_path(plot_name),
        "Requests a second (more is better)",
        &groups,
    )
    .expect("the plot can be written");
}

/// Requests a second, their p99 latency, and the backend's CPU time for each.
fn measure(options: &Options, contender: &Contender, state: State, load: Load) -> [f64; 3] {
    let span = options.span_mib * MIB;
    let mut attached = contender.attach(
        span,
        if state == State::Empty { 0 } else { span },
        options.memory_mib,
    );
    if state == State::Warm {
        load::warm(&mut attached.client, span, load.writes);
    }
    // A quarter of the blocks, so that most reads are still cold at the end.
    let most = if state == State::Cold {
        span / load.bytes / 4
    } else {
        usize::MAX
    };
    let before = cpu_seconds(attached.process.id());
    let outcome = load.run(&mut attached.client, span, TIME, most);
    [
        outcome.per_second,
        outcome.p99_us,
        (cpu_seconds(attached.process.id()) - before) * 1e6 / outcome.requests as f64,
    ]
}

pub fn cold_walk(options: &Options, report: &mut Report) {
    const SIZE: usize = 512 * MIB;
    let host = Host::default();
    write_image(&host.path("image"), SIZE, SIZE);
    host.ok("import image base");
    host.ok("create disk --from base");
    let data = host.layers("base")[0].join("data");
    let cold = |work: &mut dyn FnMut()| {
        evict(&host.root.join("layers"));
        (SIZE / MIB) as f64 * 1e3 / time_ms(work)
    };
    let walk = |arguments: &str, depth| {
        let server = host.serve(&format!("disk {arguments}"));
        let (mut client, load) = (
            server.connect(),
            Load {
                order: Order::Sequential,
                depth,
                ..READ
            },
        );
        cold(&mut || _ = load.drive(&mut client, SIZE, SIZE / load.bytes, |_, _| true))
    };
    let dd = || {
        cold(&mut || {
            _ = tool(
                Command::new("dd")
                    .args(["bs=1M", "of=/dev/null"])
                    .stdin(std::fs::File::open(&data).expect("it is there")),
            )
        })
    };
    let speeds = in_turns(options.rounds, |_| {
        [
            dd(),
            walk("", 64),
            walk("--without readahead", 64),
            walk("--without ring", 64),
            walk("", 1),
            walk("--without readahead", 1),
        ]
    });
    let names = [
        "dd bs=1M",
        "depth 64",
        "depth 64, --without readahead",
        "depth 64, --without ring",
        "depth 1",
        "depth 1, --without readahead",
    ];
    let rows: Vec<_> = names
        .iter()
        .zip(&speeds)
        .map(|(&name, speed)| {
            (
                name.into(),
                vec![
                    speed.median(),
                    speed.spread(),
                    speed.median() / speeds[0].median(),
                ],
            )
        })
        .collect();
    report.table(
        "A cold walk through 512 MiB of base in 4 KiB reads",
        &["MiB/s", "spread %", "÷ dd"],
        &rows,
    );
}
