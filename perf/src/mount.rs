//! What a disk costs as a FUSE file in each cache mode, beside the same disk over vhost-user.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::Advice;
use rustix::process::Signal;
use snapblk_tests::host::{Host, Server};
use snapblk_tests::process::signal;
use snapblk_tests::{BLOCK, MIB, noise};

use crate::Options;
use crate::host::{self, LongestWait};
use crate::load::{self, Load, Order, READ};
use crate::report::{Report, in_turns};

const SPAN: usize = 256 * MIB;
const TURN: Duration = Duration::from_secs(1);
const CACHE_MODES: [&str; 3] = ["none", "read", "writeback"];
const REPLACEMENTS: usize = 40;

const SMALL: Load = Load { depth: 1, ..READ };
const SEQUENTIAL: Load = Load {
    order: Order::Sequential,
    ..SMALL
};
const LARGE: Load = Load {
    bytes: 256 << 10,
    ..SEQUENTIAL
};

/// A disk that has overwritten all of its base, and is mounted on the file with its own name.
struct Mounted {
    disk: &'static str,
    file: File,
    server: Server,
}

pub fn measure(options: &Options, report: &mut Report) {
    let host = Host::with_disk(&noise(1, SPAN));
    let mounts = CACHE_MODES.map(|mode| Mounted::new(&host, mode));
    throughput(options, &host, &mounts, report);
    pauses(&host, &mounts[1], report);

    thread::sleep(Duration::from_secs(1));
    let title = "An open, idle mount: keeper and worker together";
    host::report_idle(title, mounts[1].server.keeper, report);
}

fn throughput(options: &Options, host: &Host, mounts: &[Mounted; 3], report: &mut Report) {
    let server = host.serve("disk");
    let mut client = server.connect();
    load::warm(&mut client, SPAN, true);

    let writing = |load| Load {
        writes: true,
        ..load
    };
    let flushing = Load {
        flushes: true,
        ..writing(SMALL)
    };
    let loads = [
        ("4 KiB random read", SMALL),
        ("4 KiB sequential read", SEQUENTIAL),
        ("256 KiB sequential read", LARGE),
        ("4 KiB random overwrite", writing(SMALL)),
        ("4 KiB sequential overwrite", writing(SEQUENTIAL)),
        ("256 KiB sequential overwrite", writing(LARGE)),
        ("4 KiB write and flush", flushing),
    ];

    let mut rows = Vec::new();
    for (title, load) in loads {
        let samples = in_turns(options.rounds, |_| {
            let [none, read, writeback] = mounts.each_ref().map(|mount| mount.rate(load));

            let started = Instant::now();
            let requests = load
                .run(&mut client, SPAN, TURN, SPAN / load.bytes)
                .requests;
            client.flush();
            let over_socket = requests as f64 / started.elapsed().as_secs_f64();
            [none, read, writeback, over_socket]
        });
        rows.push((title.into(), samples.map(|one| one.median()).into()));
    }
    report.table(
        "Requests a second, one at a time, with a final sync",
        &["none", "read", "writeback", "vhost-user"],
        &rows,
    );
}

fn pauses(host: &Host, mount: &Mounted, report: &mut Report) {
    let disk = mount.disk;
    let ways: [(&str, &dyn Fn()); 3] = [
        ("left alone", &|| ()),
        ("snapblk reload", &|| {
            drop(host.ok(&format!("reload {disk}")))
        }),
        ("kill -9 of the worker", &|| {
            signal(host.worker(disk), Signal::KILL)
        }),
    ];

    let mut rows = Vec::new();
    for (name, disturb) in ways {
        let write = |longest: &LongestWait| loop {
            let offset = fastrand::usize(..SPAN / BLOCK) * BLOCK;
            let sent = Instant::now();
            mount.write(&[1; BLOCK], offset);
            if !longest.note(sent, Instant::now()) {
                break;
            }
        };
        let waits = LongestWait::sample(write, REPLACEMENTS, |_| {
            disturb();
            thread::sleep(Duration::from_millis(150));
        });
        rows.push((name.into(), vec![waits.median(), waits.quantile(1.0)]));
    }
    mount.file.sync_data().expect("it syncs");
    report.table(
        &format!("The writer's pause when the worker is replaced, {REPLACEMENTS} times"),
        &["median ms", "longest ms"],
        &rows,
    );
}

impl Mounted {
    fn new(host: &Host, mode: &'static str) -> Self {
        host.ok(&format!("create {mode} --from base"));
        let server = host.mount(&format!("{mode} {mode} --cache {mode}"));
        let file = File::options().read(true).write(true).open(host.path(mode));
        let mounted = Self {
            disk: mode,
            file: file.expect("it is mounted"),
            server,
        };
        mounted.write(&noise(2, SPAN), 0);
        mounted.file.sync_data().expect("it syncs");
        mounted
    }

    fn write(&self, bytes: &[u8], offset: usize) {
        let written = self.file.write_all_at(bytes, offset as u64);
        written.expect("the write succeeds");
    }

    /// Makes buffered requests for a turn, as Firecracker does, and returns how many a second.
    ///
    /// The kernel starts with nothing of the file in its cache, and no place is visited twice.
    fn rate(&self, load: Load) -> f64 {
        let mut offsets = Vec::from_iter((0..SPAN).step_by(load.bytes));
        if load.order == Order::Random {
            fastrand::shuffle(&mut offsets);
        }
        let mut buffer = noise(1, load.bytes);
        rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed).expect("it takes advice");

        let started = Instant::now();
        let mut requests = 0;
        for offset in offsets {
            if load.writes {
                self.write(&buffer, offset);
            } else {
                let read = self.file.read_exact_at(&mut buffer, offset as u64);
                read.expect("the read succeeds");
            }
            if load.flushes {
                self.file.sync_data().expect("it syncs");
            }
            requests += 1;
            if started.elapsed() >= TURN {
                break;
            }
        }
        self.file.sync_data().expect("it syncs");
        f64::from(requests) / started.elapsed().as_secs_f64()
    }
}
