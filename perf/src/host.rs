//! What disks cost their host: when idle, when there are many, and while their worker is replaced.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, Signal};
use snapblk_tests::client::Client;
use snapblk_tests::host::Host;
use snapblk_tests::process::{descendants, signal};
use snapblk_tests::{BLOCK, MIB};

use crate::Options;
use crate::contender::{cpu_seconds, proc_mib, write_image};
use crate::load::{self, Load, READ, WRITE};
use crate::report::{Report, Samples, in_turns};

const BASE_BYTES: usize = 256 * MIB;

pub fn measure(options: &Options, report: &mut Report) {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most,
            maximum: most,
        },
    )
    .expect("the hard limit may be reached");
    let host = Host::default();
    write_image(&host.path("image"), BASE_BYTES, BASE_BYTES);
    host.ok("import image base");
    idle(&host, report);
    pauses(&host, report);
    density(&host, options, report);
}

/// A figure of `smaps_rollup`, added up over a keeper and its worker.
fn memory_mib(keeper: u32, key: &str) -> f64 {
    descendants(keeper)
        .into_iter()
        .chain([keeper])
        .filter_map(|pid| proc_mib(pid, "smaps_rollup", key))
        .sum()
}

fn idle(host: &Host, report: &mut Report) {
    host.ok("create idle --from base --size 1T");
    let server = host.serve("idle");
    let mut client = server.connect();
    client.read(0, MIB);
    (0..64).for_each(|part| client.write(part << 34, &[1; BLOCK]));
    client.flush();
    thread::sleep(Duration::from_secs(1));
    let title = "An attached, idle 1 TiB disk: keeper and worker together";
    report_idle(title, server.keeper, report);
}

/// Watches a keeper and its worker for five seconds.
pub fn report_idle(title: &str, keeper: u32, report: &mut Report) {
    let cpu_before = cpu_seconds(keeper);
    let switches_before = context_switches(keeper);
    thread::sleep(Duration::from_secs(5));
    report.figures(
        title,
        &[
            ("CPU ms in 5 s", (cpu_seconds(keeper) - cpu_before) * 1e3),
            (
                "wake-ups in 5 s",
                context_switches(keeper) - switches_before,
            ),
            ("private memory, MiB", memory_mib(keeper, "Private_Dirty:")),
        ],
    );
}

/// Added up over all threads of a keeper and its worker.
fn context_switches(keeper: u32) -> f64 {
    let mut total = 0.0;
    for pid in descendants(keeper).into_iter().chain([keeper]) {
        let threads = fs::read_dir(format!("/proc/{pid}/task"));
        for thread in threads.expect("it runs").flatten() {
            let status = fs::read_to_string(thread.path().join("status")).unwrap_or_default();
            for line in status.lines() {
                if let Some((_, count)) = line.split_once("ctxt_switches:") {
                    total += count.trim().parse::<f64>().expect("it is a number");
                }
            }
        }
    }
    total
}

/// The longest that any request of a load has taken since a disturbance began.
pub struct LongestWait {
    /// That wait, and when the last request was done.
    latest: Mutex<(Duration, Instant)>,
    is_over: AtomicBool,
}

impl LongestWait {
    /// Keeps `load` running, and returns the longest wait during each call of `disturb`, in ms.
    pub fn sample(
        load: impl FnOnce(&Self) + Send,
        count: usize,
        mut disturb: impl FnMut(usize),
    ) -> Samples {
        let longest = Self {
            latest: Mutex::new((Duration::ZERO, Instant::now())),
            is_over: AtomicBool::new(false),
        };
        thread::scope(|scope| {
            scope.spawn(|| load(&longest));
            let waits = (0..count).map(|n| longest.during(|| disturb(n))).collect();
            longest.is_over.store(true, Ordering::Relaxed);
            waits
        })
    }

    /// The load calls this for each request, and goes on while it returns true.
    pub fn note(&self, sent: Instant, done: Instant) -> bool {
        let (longest, last_done) = &mut *self.lock();
        *longest = (done - sent).max(*longest);
        *last_done = done;
        !self.is_over.load(Ordering::Relaxed)
    }

    fn during(&self, disturb: impl FnOnce()) -> f64 {
        self.lock().0 = Duration::ZERO;
        disturb();
        // A request that is still held up belongs to this disturbance.
        let ended = Instant::now();
        while self.lock().1 < ended {
            thread::sleep(Duration::from_millis(1));
        }
        self.lock().0.as_secs_f64() * 1e3
    }

    fn lock(&self) -> MutexGuard<'_, (Duration, Instant)> {
        self.latest.lock().expect("nobody panics")
    }
}

/// [`LongestWait::sample`], for a load over vhost-user.
pub fn longest_waits(
    client: &mut Client,
    load: Load,
    span: usize,
    count: usize,
    disturb: impl FnMut(usize),
) -> Samples {
    let drive = |longest: &LongestWait| {
        load.drive(client, span, usize::MAX, |sent, done| {
            longest.note(sent, done)
        });
    };
    LongestWait::sample(drive, count, disturb)
}

fn pauses(host: &Host, report: &mut Report) {
    host.ok("create busy --from base");
    let server = host.serve("busy");
    let mut client = server.connect();
    load::warm(&mut client, BASE_BYTES, true);
    let ways: [(&str, &dyn Fn()); 3] = [
        ("left alone", &|| ()),
        ("SIGHUP", &|| server.process.signal(Signal::HUP)),
        ("kill -9 of the worker", &|| {
            signal(descendants(server.keeper)[0], Signal::KILL)
        }),
    ];
    let rows = ways.map(|(name, disturb)| {
        let waits = longest_waits(&mut client, WRITE, BASE_BYTES, 40, |_| {
            (disturb(), thread::sleep(Duration::from_millis(150))).1
        });
        (name.to_owned(), vec![waits.median(), waits.quantile(1.0)])
    });
    report.table(
        "The guest's pause when its worker is replaced under writes, 40 times",
        &["median ms", "longest ms"],
        &rows,
    );
}

fn density(host: &Host, options: &Options, report: &mut Report) {
    let attach = |n| {
        host.ok(&format!("create disk-{n} --from base"));
        let server = host.serve(&format!("disk-{n}"));
        let mut client = server.connect();
        load::warm(&mut client, BASE_BYTES, false);
        (client, server)
    };
    let mut disks: Vec<_> = (0..200).map(attach).collect();
    let total = |key| {
        disks
            .iter()
            .map(|(_, server)| memory_mib(server.keeper, key))
            .sum::<f64>()
    };
    let (mapped, file, private) = (total("Rss:"), total("Pss_File:"), total("Pss_Anon:"));
    let mut busy = |count| -> Samples {
        thread::scope(|scope| {
            let runs = disks[..count].iter_mut().map(|(client, _)| {
                scope.spawn(|| READ.run(client, BASE_BYTES, Duration::from_secs(2), usize::MAX))
            });
            runs.collect::<Vec<_>>()
                .into_iter()
                .map(|run| run.join().expect("no load panics").per_second)
                .collect()
        })
    };
    let [one, sixteen, slowest] = in_turns(options.rounds, |_| {
        let (one, many) = (busy(1), busy(16));
        let total: f64 = many.0.iter().sum();
        [one.median(), total, many.quantile(0.0) / (total / 16.0)]
    });
    report.figures(
        "200 disks that have each read all of one 256 MiB base",
        &[
            ("mapped, added up over all of them, MiB", mapped),
            ("file pages really held, MiB", file),
            ("private memory a disk, MiB", private / 200.0),
            ("4 KiB reads a second, one disk busy", one.median()),
            ("4 KiB reads a second, 16 disks busy", sixteen.median()),
            ("16 ÷ one", sixteen.median() / one.median()),
            ("the slowest of the 16 ÷ their mean", slowest.median()),
        ],
    );
}
