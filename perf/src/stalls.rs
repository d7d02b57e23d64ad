//! How long a snapshot holds up its guest's first writes, in a shallow stack and in a deep, fragmented one.

use std::fs::{self, File};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, Pid};
use snapblk_tests::host::Host;
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB};

use crate::host::longest_waits;
use crate::load::{Load, Order, WRITE};
use crate::report::{Report, Samples, time_ms};

/// More than the load can write in a turn.
const DISK_BYTES: usize = 16 * 1024 * MIB;
const FIRST_WRITES: Load = Load {
    order: Order::Sequential,
    depth: 1,
    ..WRITE
};
const TURNS: usize = 6;
/// Enough for the disk to begin merging its layers.
const WINDOWS_PER_TURN: usize = 40;
/// What a snapshot leaves to the background gets this long within its window.
const PAUSE: Duration = Duration::from_millis(10);

const DEEP_LAYERS: usize = 32;
const DEEP_EXTENTS: usize = 200_000;

const OTHERS_CPU: usize = 0;
const LOAD_CPU: usize = 1;

#[derive(Clone, Copy)]
struct Case {
    title: &'static str,
    /// The snapshot that the disk starts from.
    base: &'static str,
    /// Whether the client and the queue thread share one CPU, and everything else has the other.
    is_pinned: bool,
}

const CASES: [Case; 3] = [
    Case {
        title: "pinned, shallow",
        base: "shallow",
        is_pinned: true,
    },
    Case {
        title: "pinned, deep",
        base: "deep",
        is_pinned: true,
    },
    Case {
        title: "CPUs shared, deep",
        base: "deep",
        is_pinned: false,
    },
];

impl Case {
    fn pin(self, thread: Option<Pid>, cpu: usize) {
        if self.is_pinned {
            let mut set = CpuSet::new();
            set.set(cpu);
            rustix::thread::sched_setaffinity(thread, &set).expect("there are two CPUs");
        }
    }
}

pub fn measure(report: &mut Report) {
    let host = Host::default();
    host.ok(&format!("create writer --size {DISK_BYTES}"));
    host.ok("snapshot writer shallow");
    add_deep_stack(&host);

    let mut rows = Vec::new();
    for case in CASES {
        // A thread of its own, since it may be pinned.
        let waits = thread::scope(|scope| scope.spawn(|| compare(&host, case)).join());
        let titles = ["with a snapshot", "with only a sync", "with neither"];
        for (title, waits) in titles.iter().zip(waits.expect("no load panics")) {
            let figures = [0.5, 0.9, 0.99].map(|share| waits.quantile(share));
            rows.push((format!("{}, {title}", case.title), figures.into()));
        }
    }
    report.table(
        &format!(
            "The longest wait of any 4 KiB first write, in each of {} windows",
            TURNS * WINDOWS_PER_TURN
        ),
        &["median ms", "p90 ms", "p99 ms"],
        &rows,
    );
}

/// Makes the snapshot `deep`, in which no block has a neighbour.
fn add_deep_stack(host: &Host) {
    for layer in 0..DEEP_LAYERS {
        let server = host.serve("writer");
        let mut client = server.connect();
        for extent in (layer..DEEP_EXTENTS).step_by(DEEP_LAYERS) {
            client.write(extent * 2 * BLOCK, &[1; BLOCK]);
        }
        drop(client);
        server.stop();
        host.ok(&format!("snapshot writer step-{layer}"));
    }
    host.ok("snapshot writer deep");
    assert_eq!(host.layers("deep").len(), DEEP_LAYERS);
}

/// The longest waits in windows with a snapshot, and in equally long ones without. The windows in which this
/// process syncs the overlay show what a sync of the very file that is being written costs.
fn compare(host: &Host, case: Case) -> [Samples; 3] {
    case.pin(None, OTHERS_CPU);
    let mut waits = <[Samples; 3]>::default();
    let [with_snapshot, with_sync, with_neither] = &mut waits;
    for _ in 0..TURNS {
        let mut total_ms = 0.0;
        with_snapshot.0.extend(turn(host, case, |number, _| {
            total_ms += time_ms(|| {
                host.ok(&format!("snapshot load/disk load/step-{number}"));
                sleep(PAUSE);
            });
        }));
        let window = Duration::from_secs_f64(total_ms / 1e3 / WINDOWS_PER_TURN as f64);

        with_sync.0.extend(turn(host, case, |_, overlay| {
            let started = Instant::now();
            overlay.sync_data().expect("the disk works");
            sleep(window.saturating_sub(started.elapsed()));
        }));
        with_neither
            .0
            .extend(turn(host, case, |_, _| sleep(window)));
    }
    waits
}

/// Loads a new disk. `during_window` gets the number of the window, and the data of the first overlay.
fn turn(host: &Host, case: Case, mut during_window: impl FnMut(usize, &File)) -> Vec<f64> {
    host.ok(&format!("create load/disk --from {}", case.base));
    rustix::fs::sync();
    let server = host.serve("load/disk --poll 0");
    let mut client = server.connect();
    client.read(0, BLOCK);
    let top = host.layers("load/disk").pop().expect("a disk has a layer");
    let overlay = File::open(top.join("data")).expect("it has data");
    case.pin(Some(queue_thread(host.worker("load/disk"))), LOAD_CPU);

    // The load's thread starts on the CPU that this one has at that moment.
    case.pin(None, LOAD_CPU);
    let window = |number| {
        case.pin(None, OTHERS_CPU);
        during_window(number, &overlay);
    };
    let waits = longest_waits(
        &mut client,
        FIRST_WRITES,
        DISK_BYTES,
        WINDOWS_PER_TURN,
        window,
    );

    drop(client);
    server.stop();
    let mut layers = host.layers("load/disk");
    layers.pop();
    wait_until("the layers to be hashed", || {
        layers.iter().all(|layer| layer.join("hash").exists())
    });
    host.ok("rm --prefix load/");
    waits.0
}

fn queue_thread(worker: u32) -> Pid {
    let threads = fs::read_dir(format!("/proc/{worker}/task")).expect("the worker runs");
    let is_queue_thread = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name.starts_with("vring"))
    };
    let thread = threads.flatten().find(is_queue_thread);
    let name = thread.expect("it has a queue thread").file_name();
    let id = name.to_string_lossy().parse().expect("it is a number");
    Pid::from_raw(id).expect("it is positive")
}
