//! How long a snapshot takes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use snapblk_tests::client::Client;
use snapblk_tests::host::Host;
use snapblk_tests::process::{tool, wait_until};
use snapblk_tests::{MIB, noise};

use crate::contender::write_image;
use crate::qcow2::Qcow2Chain;
use crate::report::{Report, in_turns, time_ms};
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

fn beside_peers(options: &Options, size: usize, changed: usize) -> Vec<f64> {
    let host = host_with_disk(size);
    let server = host.serve("disk");
    let mut ours = server.connect();

    let mut chain = Qcow2Chain::serve(&host.path("image"), "threads");
    let mut theirs = chain.connect();

    write_image(&host.path("raw"), size, BASE_BYTES.max(changed));
    let times = in_turns(options.rounds, |_| {
        change(&mut theirs, changed, true);
        let qcow2 = time_ms(|| chain.snapshot());
        [
            snapshot_ms(&host, &mut ours, changed, true),
            qcow2,
            copy_ms(&host, "raw"),
        ]
    });
    times.iter().map(|samples| samples.median()).collect()
}
