//! Lazy restore, from a real MinIO behind a slow link.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use snapblk_tests::host::{Host, files_in, number, text};
use snapblk_tests::minio::curl;
use snapblk_tests::process::{descendants, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, guest};

use crate::contender::proc_mib;
use crate::distant::{Distant, finish, start};
use crate::report::{Report, Samples, in_turns, time_ms};
use crate::{Options, plot};

const GIB: usize = 1 << 30;
const PYTHON: &str = "python3 -c 'import json, sqlite3, ssl, subprocess'";

pub fn first_block(options: &Options, report: &mut Report) {
    let distant = Distant::new();
    let shapes = [("one", 1, 1), ("ten", 10, 1), ("deep", 1, 32)];
    shapes
        .iter()
        .for_each(|&(name, gib, layers)| distant.push(name, gib * GIB, layers, 1024));
    let mut turn = |_| {
        shapes.map(|(name, ..)| {
            let (host, mut started) = (distant.cold(), None);
            let ms = time_ms(|| started = Some(start(&host, &format!("--from {name}"), "")));
            finish(host, started.expect("it was started").1);
            ms
        })
    };
    // The filesystem is still freeing the space of the source's layers.
    (0..2).for_each(|round| _ = turn(round));
    let times = in_turns(options.rounds * 3, &mut turn);
    let row = |((_, gib, layers), ms): (&(&str, usize, usize), &Samples)| {
        (
            format!("{gib} GiB in {layers}"),
            vec![ms.median(), ms.spread(), distant.round_trips(ms.median())],
        )
    };
    let rows = Vec::from_iter(shapes.iter().zip(&times).map(row));
    report.table(
        "From create in an empty root to the first block, by data and layers",
        &["ms", "spread %", "round trips"],
        &rows,
    );
}

pub fn fill(options: &Options, report: &mut Report) {
    let distant = Distant::new();
    distant.push("base", 2 * GIB, 1, MIB / 3);
    let (mut waits, mut fills) = (Vec::new(), Vec::new());
    for _ in 0..options.rounds {
        let host = distant.cold();
        let (mut client, server) = start(&host, "--from base", "");
        let filling = host.layers("base")[0].join("filled");
        let frames = 2 * GIB / (256 << 10);
        let is_filling = || fs::read(&filling).is_ok_and(|map| map[4096..][..frames].contains(&0));
        fills.push(time_ms(|| {
            while is_filling() {
                waits.push(time_ms(|| {
                    client.read(fastrand::usize(..2 * GIB / BLOCK) * BLOCK, BLOCK)
                }));
            }
        }));
        finish(host, server);
    }
    // A read that took less than a third of a round trip found its frame here or nearly so.
    let misses = Samples::from_iter(
        waits
            .into_iter()
            .map(|ms| distant.round_trips(ms))
            .filter(|&trips| trips > 0.33),
    );
    let pace = 2048e3 / Samples(fills).median();
    let figures = [
        ("misses", misses.0.len() as f64),
        ("median", misses.median()),
        ("p90", misses.quantile(0.9)),
        ("p99", misses.quantile(0.99)),
        ("MiB/s of the fill", pace),
    ];
    report.figures("Round trips that a miss takes during a full fill", &figures);

    let (host, before) = (distant.cold(), distant.link.down.load(Relaxed));
    let servers = Vec::from_iter((0..200).map(|n| {
        host.ok(&format!("create disk-{n} --from base"));
        let server = host.serve(&format!(
            "disk-{n} --prefetch {}",
            if n < 199 { "none" } else { "all" }
        ));
        (server.connect(), server)
    }));
    let daemon = descendants(servers[0].1.keeper).into_iter().find(|pid| {
        fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|name| name.starts_with("snapblk-snap"))
    });
    std::thread::scope(|scope| {
        for (mut client, server) in servers {
            scope.spawn(move || {
                (
                    (0..20).for_each(|_| {
                        _ = client.read(fastrand::usize(..2 * GIB / BLOCK) * BLOCK, BLOCK)
                    }),
                    server,
                )
                    .0
            });
        }
    });
    let peak = daemon
        .and_then(|pid| proc_mib(pid, "status", "VmHWM:"))
        .expect("the first server started the daemon");
    host.wait_until_sealed("base");
    let stored = number(&host.ok("inspect base")["stack"][0]["stored_bytes"]) as f64;
    let downloaded = (distant.link.down.load(Relaxed) - before) as f64;
    report.figures(
        "200 cold disks that read at once",
        &[
            ("the daemon's peak MiB", peak),
            ("downloaded ÷ stored", downloaded / stored),
        ],
    );
}

pub fn boot(options: &Options, report: &mut Report) {
    let (distant, stored) = Distant::with_debian(options);
    let run = |host: &Host, flags: &str| {
        time_ms(|| guest::run(host, &format!("disk --from debian {flags}"), PYTHON))
    };
    let settle = |host: Host| {
        host.ok("rm disk");
        drop(host);
        // Its daemon leaves once it finds the root gone.
        std::thread::sleep(Duration::from_millis(500));
    };
    run(&distant.source, "");
    let id = distant.source.ok("inspect debian")["id"].take();
    wait_until("the hints to be shared", || {
        !files_in(
            distant
                .minio
                .folder
                .path()
                .join("data/snapshots/team/hints"),
        )
        .is_empty()
    });
    let reads = reads_in(&distant.source.root.join("hints").join(text(&id)));
    let [warm, cold, hinted, share, on_demand] = in_turns(options.rounds, |_| {
        distant.source.ok("rm disk");
        let warm = run(&distant.source, "");
        let [(cold, _), (hinted, bytes), (on_demand, _)] =
            ["all", "hints", "none"].map(|prefetch| {
                let (host, before) = (distant.cold(), distant.link.down.load(Relaxed));
                let measured = (
                    run(&host, &format!("--prefetch {prefetch}")),
                    distant.link.down.load(Relaxed) - before,
                );
                settle(host);
                measured
            });
        [warm, cold, hinted, bytes as f64 / stored * 100.0, on_demand]
    });
    let row = |name: &str, ms: &Samples, base: &Samples| {
        (
            name.to_owned(),
            vec![ms.median(), ms.spread(), ms.median() / base.median()],
        )
    };
    let rows = [
        ("warm", &warm),
        ("cold", &cold),
        ("cold, --prefetch hints", &hinted),
        ("cold, --prefetch none", &on_demand),
    ];
    report.table(
        "Booting Debian and running Python, in a guest that may be emulated",
        &["ms", "spread %", "÷ warm"],
        &rows.map(|(name, ms)| row(name, ms, &warm)),
    );
    report.figures(
        "What that boot needs",
        &[
            ("% of the stored bytes", share.median()),
            ("runs of blocks", reads.len() as f64),
        ],
    );

    let [hinted, on_demand] = in_turns(options.rounds, |_| {
        ["all", "none"].map(|prefetch| {
            let (host, mut server) = (distant.cold(), None);
            let ms = time_ms(|| {
                let (mut client, started) =
                    start(&host, "--from debian", &format!("--prefetch {prefetch}"));
                reads
                    .iter()
                    .for_each(|&(offset, length)| _ = client.read(offset, length));
                server = Some(started);
            });
            finish(host, server.expect("it was started"));
            ms
        })
    });
    let rows = [
        row("with hints", &hinted, &hinted),
        row("on demand alone", &on_demand, &hinted),
    ];
    report.table(
        "That boot's reads from our own client, from create on",
        &["ms", "spread %", "÷ with hints"],
        &rows,
    );
}

/// The offset and the length of each run in a file of hints.
fn reads_in(hints: &Path) -> Vec<(usize, usize)> {
    let bytes = fs::read(hints).expect("the boot left hints");
    let words = Vec::from_iter(
        bytes[64..bytes.len() - 32]
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_le_bytes(word) as usize * BLOCK),
    );
    words.chunks(2).map(|run| (run[0], run[1])).collect()
}

pub fn ways(options: &Options, report: &mut Report) {
    let (distant, _) = Distant::with_debian(options);
    let source = &distant.source;
    tool(
        Command::new("zstd")
            .args(["-q", "-T0", "-o"])
            .arg(source.path("debian.zst"))
            .arg(options.debian()),
    );
    curl(
        source,
        &["--upload-file", "debian.zst", &distant.url("debian.zst")],
    );
    source.ok("push debian --store copy");
    let [object, manifest] =
        ["copy/layers", "copy/names"].map(|folder| files_in(source.path(folder)).remove(0));
    curl(
        source,
        &[
            "--upload-file",
            &object.to_string_lossy(),
            &distant.url("debian.vhs"),
        ],
    );
    let length = |path: &Path| fs::metadata(path).expect("it was just made").len();
    let unzstd = |host: &Host| {
        tool(
            Command::new("zstd")
                .args(["-dq", "debian.zst"])
                .current_dir(host.path("")),
        )
    };
    let in_copy = |host: &Host, file: &Path| {
        host.path(file.strip_prefix(source.path("")).expect("it is in there"))
    };
    let names = [
        "sequential",
        "parallel ranges",
        "and parallel decompression",
        "and streaming: pull",
        "lazy",
        "cache hit",
    ];
    let times = in_turns(options.rounds, |_| {
        std::array::from_fn::<_, 6, _>(|way| {
            let (host, mut server) = (distant.cold(), None);
            if way == 2 {
                [&object, &manifest].iter().for_each(|file| {
                    fs::create_dir_all(in_copy(&host, file).with_file_name(""))
                        .expect("there is room")
                });
                fs::copy(&manifest, in_copy(&host, &manifest)).expect("there is room");
            } else if way == 5 {
                host.ok("pull debian");
                host.wait_until_sealed("debian");
            }
            let ms = time_ms(|| match way {
                0 => drop((
                    curl(
                        &host,
                        &["--output", "debian.zst", &distant.url("debian.zst")],
                    ),
                    unzstd(&host),
                )),
                1 => drop((
                    in_ranges(
                        &host,
                        &distant.url("debian.zst"),
                        length(&source.path("debian.zst")),
                        &host.path("debian.zst"),
                    ),
                    unzstd(&host),
                )),
                2 => drop((
                    in_ranges(
                        &host,
                        &distant.url("debian.vhs"),
                        length(&object),
                        &in_copy(&host, &object),
                    ),
                    host.ok("pull debian --store copy"),
                )),
                3 => drop(host.ok("pull debian")),
                _ => server = Some(start(&host, "--from debian", "").1),
            });
            match server {
                Some(server) => finish(host, server),
                None if way >= 2 => host.wait_until_sealed("debian"),
                None => {}
            }
            ms
        })
    });
    let title = "Milliseconds until Debian can be read, over 30 ms and 90 MB/s a connection";
    let row = |(name, ms): (&&str, &Samples)| {
        (
            (*name).to_owned(),
            vec![ms.median(), ms.spread(), times[0].median() / ms.median()],
        )
    };
    let rows = Vec::from_iter(names.iter().zip(&times).map(row));
    report.table(title, &["ms", "spread %", "sequential ÷ this"], &rows);
    let bars = rows
        .into_iter()
        .rev()
        .map(|(name, figures)| (name, figures[0]))
        .collect();
    plot::bars(
        &report.plot_path("restore"),
        title,
        &[("less is better".into(), bars)],
    )
    .expect("the plot can be written");
}

/// Downloads a file over twelve connections.
fn in_ranges(host: &Host, url: &str, length: u64, target: &Path) {
    let (step, mut whole) = (
        length.div_ceil(12),
        fs::File::create(target).expect("there is room"),
    );
    std::thread::scope(|scope| {
        let fetch = |part: u64| {
            let range = format!("{}-{}", part * step, (part + 1) * step - 1);
            scope.spawn(move || {
                curl(
                    host,
                    &["--range", &range, "--output", &format!("part-{part}"), url],
                )
            })
        };
        for (part, fetched) in Vec::from_iter((0..12).map(fetch)).into_iter().enumerate() {
            fetched.join().expect("curl works");
            fs::File::open(host.path(format!("part-{part}")))
                .and_then(|mut part| std::io::copy(&mut part, &mut whole))
                .expect("there is room");
        }
    });
}
