//! What a disk costs as a FUSE file, beside the same disk over vhost-user.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use snapblk_tests::host::Host;
use snapblk_tests::{BLOCK, MIB, noise};

use crate::Options;
use crate::load::{self, Load, Order, READ};
use crate::report::{Report, Samples, in_turns};

const SPAN: usize = 256 * MIB;
const TURN: Duration = Duration::from_secs(1);

pub fn measure(options: &Options, report: &mut Report) {
    let host = Host::with_disk(&noise(1, SPAN));
    host.ok("create other --from base");
    let (server, mount) = (host.serve("disk"), host.mount("other file"));
    let mut client = server.connect();
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_DIRECT)
        .open(host.path("file"));
    let file = file.expect("it is mounted");
    let (small, large) = (
        Load { depth: 1, ..READ },
        Load {
            order: Order::Sequential,
            bytes: MIB,
            depth: 1,
            ..READ
        },
    );
    let loads = [
        ("1 MiB sequential read", large),
        ("4 KiB random read", small),
        (
            "1 MiB sequential overwrite",
            Load {
                writes: true,
                ..large
            },
        ),
        (
            "4 KiB random overwrite",
            Load {
                writes: true,
                ..small
            },
        ),
        (
            "4 KiB write and flush",
            Load {
                writes: true,
                flushes: true,
                ..small
            },
        ),
    ];
    let row = |title: &str, [ours, theirs]: [Samples; 2]| {
        let ratios = Samples::from_iter(
            ours.0
                .iter()
                .zip(&theirs.0)
                .map(|(ours, theirs)| ours / theirs),
        );
        (
            title.to_owned(),
            vec![
                ours.median(),
                theirs.median(),
                ratios.median(),
                ratios.spread(),
            ],
        )
    };
    let mut rows = Vec::from(loads.map(|(title, load)| {
        let turn = |_| {
            load::warm(&mut client, SPAN, load.writes);
            let over_socket = load.run(&mut client, SPAN, TURN, usize::MAX).per_second;
            client.flush();
            pace(
                &file,
                Load {
                    writes: load.writes,
                    ..large
                },
                2 * SPAN / MIB,
            );
            let in_file = pace(&file, load, usize::MAX);
            file.sync_data().expect("it syncs");
            [in_file, over_socket]
        };
        row(title, in_turns(options.rounds, turn))
    }));
    let first_writes = in_turns(options.rounds, |round| {
        ["disk", "other"]
            .iter()
            .for_each(|disk| drop(host.ok(&format!("snapshot {disk} {disk}-{round}"))));
        let load = Load {
            writes: true,
            ..large
        };
        let over_socket = load.run(&mut client, SPAN, TURN, SPAN / MIB).per_second;
        client.flush();
        [pace(&file, load, SPAN / MIB), over_socket]
    });
    rows.insert(2, row("1 MiB sequential first write", first_writes));
    report.table(
        "Requests a second at depth 1, with O_DIRECT",
        &["mount", "vhost-user", "ratio", "spread %"],
        &rows,
    );
    drop(file);
    mount.stop();
}

/// Makes one request after another for a turn, or `most` of them, and returns how many a second.
fn pace(file: &File, load: Load, most: usize) -> f64 {
    let mut buffer = MmapMut::map_anon(load.bytes.max(BLOCK)).expect("there is memory");
    buffer.copy_from_slice(&noise(1, load.bytes));
    let places = SPAN / load.bytes;
    let request = |done: usize| {
        let offset = (if load.order == Order::Random {
            fastrand::usize(..places)
        } else {
            done % places
        } * load.bytes) as u64;
        let moved = if load.writes {
            file.write_all_at(&buffer, offset)
        } else {
            file.read_exact_at(&mut buffer, offset)
        };
        moved
            .and_then(|()| {
                if load.flushes {
                    file.sync_data()
                } else {
                    Ok(())
                }
            })
            .expect("the request succeeds");
    };
    let started = Instant::now();
    let done = (0..most)
        .take_while(|_| started.elapsed() < TURN)
        .map(request)
        .count();
    done as f64 / started.elapsed().as_secs_f64()
}
