//! What a snapshot costs: its caller in time, and its guest in stalls.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::thread::{self, sleep};
use std::time::Duration;

use rustix::thread::{CpuSet, Pid};
use serde_json::json;
use snapblk_tests::client::Client;
use snapblk_tests::host::Host;
use snapblk_tests::process::{tool, wait_for, wait_until};
use snapblk_tests::{MIB, noise};

use crate::contender::{self, qemu_command, write_image};
use crate::host::longest_waits;
use crate::load::{Load, WRITE};
use crate::report::{Report, Samples, in_turns, time_ms};
use crate::{Options, plot};

const GIB: usize = 1024 * MIB;
/// The data on the disk before it is changed.
const BASE_BYTES: usize = 256 * MIB;
const COLUMNS: [&str; 3] = [
    "snapblk snapshot",
    "qcow2 external snapshot",
    "cp and sync of the raw disk",
];

pub fn measure(options: &Options, report: &mut Report) {
    targets(options, report);
    let by_change = [1, 10, 100, 1000]
        .map(|mib| (format!("{mib} MiB changed"), mib as f64, 2 * GIB, mib * MIB));
    let by_size =
        [1, 16, 256, 4096].map(|gib| (format!("{gib} GiB disk"), gib as f64, gib * GIB, 100 * MIB));
    for (points, name, axis) in [
        (
            by_change,
            "snapshot-by-change",
            "MiB changed on a 2 GiB disk",
        ),
        (
            by_size,
            "snapshot-by-size",
            "GiB of disk, with 100 MiB changed",
        ),
    ] {
        let rows = points
            .clone()
            .map(|(label, _, size, changed)| (label, beside_peers(options, size, changed)));
        report.table(
            &format!("Milliseconds to keep flushed changes, by {axis}"),
            &COLUMNS,
            &rows,
        );
        plot::lines(
            &report.plot_path(name),
            (axis, "milliseconds"),
            &points.map(|point| point.1),
            &COLUMNS,
            &rows,
        )
        .expect("the plot can be written");
    }
}

fn host_with_disk(size: usize) -> Host {
    let host = Host::default();
    write_image(&host.path("image"), size, BASE_BYTES);
    host.ok("import image base");
    host.ok("create disk --from base");
    rustix::fs::sync();
    host
}

fn change(client: &mut Client, bytes: usize, flush: bool) {
    let data = noise(fastrand::u64(..), MIB);
    (0..bytes)
        .step_by(MIB)
        .for_each(|offset| client.write(offset, &data));
    if flush {
        client.flush();
    }
}

/// Times the whole command. Hashing follows it, and is waited for so that it disturbs no other figure.
fn snapshot_ms(host: &Host, client: &mut Client, changed: usize, flush: bool) -> f64 {
    change(client, changed, flush);
    let name = format!("s{}", fastrand::u64(..));
    let time = time_ms(|| host.ok(&format!("snapshot disk {name}")));
    let layers = host.layers(&name);
    wait_until("the layer to be hashed", || {
        layers[layers.len() - 1].join("hash").exists()
    });
    time
}

fn copy_ms(host: &Host, file: &str) -> f64 {
    let time = time_ms(|| {
        tool(
            Command::new("cp")
                .args(["--reflink=never", file, "copy"])
                .current_dir(host.path("")),
        );
        File::open(host.path("copy"))
            .and_then(|copy| copy.sync_data())
            .expect("the disk works");
    });
    fs::remove_file(host.path("copy")).expect("it was just made");
    rustix::fs::sync();
    time
}

fn targets(options: &Options, report: &mut Report) {
    const CHANGED: usize = 100 * MIB;
    let (small, large) = (host_with_disk(GIB), host_with_disk(1024 * GIB));
    let servers = [small.serve("disk"), large.serve("disk")];
    let [mut on_small, mut on_large] = servers.each_ref().map(|server| server.connect());
    let times = in_turns(options.rounds * 2 + 1, |round| {
        let name = format!("changes-{round}");
        let file = File::create(small.path(&name))
            .and_then(|file| file.set_len(GIB as u64).map(|()| file))
            .expect("there is room");
        let data = noise(1, MIB);
        (0..CHANGED)
            .step_by(MIB)
            .try_for_each(|offset| file.write_all_at(&data, offset as u64))
            .expect("there is room");
        let sync = time_ms(|| file.sync_data().expect("the disk works"));
        let unflushed = snapshot_ms(&small, &mut on_small, CHANGED, false);
        let flushed = [(&small, &mut on_small), (&large, &mut on_large)]
            .map(|(host, client)| snapshot_ms(host, client, CHANGED, true));
        [
            flushed[0],
            flushed[1],
            copy_ms(&small, &name),
            unflushed,
            sync,
        ]
    });
    let [flushed, on_tib, copy, unflushed, sync] = times.map(|samples| samples.median());
    report.figures(
        "The whole snapshot command, on a served disk with 100 MiB of changes",
        &[
            ("flushed, on 1 GiB, ms", flushed),
            ("a synced copy of the 100 MiB, ms", copy),
            ("the copy ÷ the snapshot", copy / flushed),
            ("flushed, on 1 TiB ÷ on 1 GiB", on_tib / flushed),
            ("unflushed, ms", unflushed),
            ("fdatasync of 100 MiB, ms", sync),
            ("unflushed ÷ fdatasync", unflushed / sync),
        ],
    );
}

pub fn stalls(report: &mut Report) {
    let rows = [
        stall_rows(false),
        thread::spawn(|| stall_rows(true))
            .join()
            .expect("no load panics"),
    ]
    .concat();
    report.table(
        "The longest wait of any 4 KiB write, in each of 100 windows",
        &["median ms", "p90 ms", "p99 ms"],
        &rows,
    );
}

fn pin(thread: Option<Pid>, cpu: usize) {
    let mut set = CpuSet::new();
    set.set(cpu);
    rustix::thread::sched_setaffinity(thread, &set).expect("there are two CPUs");
}

/// With `pinned`, the client and the queue thread share one CPU, and everything else has another.
/// That leaves the waits that a snapshot causes by itself, and not by taking a CPU.
fn stall_rows(pinned: bool) -> [(String, Vec<f64>); 2] {
    const PAUSE: Duration = Duration::from_millis(30);
    let move_to = |cpu| pinned.then(|| pin(None, cpu));
    move_to(0);
    let host = host_with_disk(GIB);
    let server = host.serve(if pinned { "disk --poll 0" } else { "disk" });
    let (mut client, mut with, mut without) =
        (server.connect(), Samples::default(), Samples::default());
    for task in fs::read_dir(format!("/proc/{}/task", host.worker("disk")))
        .expect("it runs")
        .flatten()
    {
        if pinned
            && fs::read_to_string(task.path().join("comm"))
                .is_ok_and(|name| name.starts_with("vring"))
        {
            pin(
                task.file_name()
                    .to_str()
                    .and_then(|id| Pid::from_raw(id.parse().ok()?)),
                1,
            );
        }
    }
    let mut waits = |disturb: &mut dyn FnMut(usize)| {
        // The load's thread starts on the CPU that this one has at that moment.
        move_to(1);
        let disturb = |n| (move_to(0), disturb(n)).1;
        longest_waits(
            &mut client,
            Load { depth: 1, ..WRITE },
            16 * MIB,
            10,
            disturb,
        )
        .0
    };
    // The two kinds of window are equally long, and take turns ten at a time. Merging and hashing go on
    // after a command, so each turn ends by waiting for them.
    for turn in 0..10 {
        let length = time_ms(|| {
            with.0.extend(waits(&mut |n| {
                (host.ok(&format!("snapshot disk s{turn}-{n}")), sleep(PAUSE)).1
            }))
        }) / 10.0;
        let is_done = |below: &[PathBuf]| {
            below.len() < 32 && below.iter().all(|layer| layer.join("hash").exists())
        };
        wait_until("merges and hashes", || {
            host.layers("disk")
                .split_last()
                .is_some_and(|(_, below)| is_done(below))
        });
        without
            .0
            .extend(waits(&mut |_| sleep(Duration::from_secs_f64(length / 1e3))));
    }
    let cpus = if pinned {
        "the load on a CPU of its own"
    } else {
        "CPUs shared"
    };
    [("with a snapshot", with), ("without", without)].map(|(name, waits)| {
        (
            format!("{name}, {cpus}"),
            vec![waits.median(), waits.quantile(0.9), waits.quantile(0.99)],
        )
    })
}

fn beside_peers(options: &Options, size: usize, changed: usize) -> Vec<f64> {
    let host = host_with_disk(size);
    let server = host.serve("disk");
    let mut ours = server.connect();

    contender::create_qcow2(&host.path("image"), "raw", &host.path("top-0"));
    let monitor = format!(
        " --chardev socket,id=m,path={},server=on,wait=off --monitor chardev=m",
        host.path("qmp").display()
    );
    let _qemu = contender::spawn(
        &[],
        &(qemu_command("threads", "qcow2") + &monitor),
        &host.path("top-0"),
        &host.path("qemu"),
    );
    let (mut theirs, qmp) = (
        Client::connect(&host.path("qemu")),
        wait_for("QMP", || UnixStream::connect(host.path("qmp")).ok()),
    );
    let mut answers = BufReader::new(&qmp)
        .lines()
        .map_while(Result::ok)
        .filter(|line| line.starts_with("{\"return\"") || line.starts_with("{\"error\""));
    let mut execute = |command: &str, arguments| {
        writeln!(
            &qmp,
            "{}",
            json!({ "execute": command, "arguments": arguments })
        )
        .expect("QEMU listens");
        assert!(
            answers
                .next()
                .inspect(|answer| assert!(answer.contains("return"), "{answer}"))
                .is_some()
        );
    };
    execute("qmp_capabilities", json!({}));

    write_image(&host.path("raw"), size, BASE_BYTES.max(changed));
    let times = in_turns(options.rounds, |round| {
        change(&mut theirs, changed, true);
        let (old, new) = (
            host.path(format!("top-{round}")),
            host.path(format!("top-{}", round + 1)),
        );
        let node = |round| {
            if round == 0 {
                "d".into()
            } else {
                format!("n{round}")
            }
        };
        let qcow2 = time_ms(|| {
            tool(
                Command::new("qemu-img")
                    .args(["create", "-q", "-u", "-f", "qcow2", "-F", "qcow2", "-b"])
                    .args([&old, &new])
                    .arg(size.to_string()),
            );
            execute(
                "blockdev-add",
                json!({ "driver": "qcow2", "node-name": node(round + 1), "backing": null, "file": { "driver": "file", "filename": new } }),
            );
            execute(
                "blockdev-snapshot",
                json!({ "node": node(round), "overlay": node(round + 1) }),
            );
        });
        [
            snapshot_ms(&host, &mut ours, changed, true),
            qcow2,
            copy_ms(&host, "raw"),
        ]
    });
    times.iter().map(|samples| samples.median()).collect()
}
