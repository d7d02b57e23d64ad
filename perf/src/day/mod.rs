//! A day in a fleet: thousands of short sandbox lives on three hosts, with small caches, kills and a store that throttles.

mod life;
mod store;

use std::collections::VecDeque;
use std::fs;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use fastrand::Rng;
use snapblk_tests::host::{Host, files_in, number};
use snapblk_tests::process::wait_until;
use snapblk_tests::{MIB, noise};

use self::life::{Daemon, Life, Sandbox};
use self::store::BusyStore;
use crate::Options;
use crate::full_cache::set_budget;
use crate::report::{Report, Samples};

const HOSTS: usize = 3;
const IMAGES: usize = 50;
const IMAGE_BYTES: usize = 16 * MIB;
/// Of each MiB of an image, this much does not compress.
const RANDOM_BYTES: usize = MIB / 3;
const CACHE_BYTES: usize = IMAGES * IMAGE_BYTES / 3;
/// One new sandbox in this many is persistent, and has a second life on whichever host is free next.
const PERSISTENT_ODDS: u32 = 10;

struct Fleet {
    images: Vec<Vec<u8>>,
    /// The number of the next life.
    next_life: AtomicUsize,
    /// The persistent sandboxes that wait for their second life.
    stopped: Mutex<VecDeque<Sandbox>>,
}

pub fn measure(options: &Options, report: &mut Report) {
    let store = BusyStore::start();
    let fleet = Fleet {
        images: (0..IMAGES)
            .map(|number| push_image(&store.admin, number))
            .collect(),
        next_life: AtomicUsize::new(0),
        stopped: Mutex::default(),
    };
    let hosts = [(); HOSTS].map(|()| store.new_host());
    for host in &hosts {
        set_budget(host, CACHE_BYTES);
    }

    let started = Instant::now();
    let lives: Vec<Life> = thread::scope(|scope| {
        let threads = hosts
            .each_ref()
            .map(|host| scope.spawn(|| fleet.run_on(host, options.lives)));
        let lives = threads.map(|thread| thread.join().expect("each sandbox matches its mirror"));
        lives.into_iter().flatten().collect()
    });
    let minutes = started.elapsed().as_secs_f64() / 60.0;

    report_first_blocks(report, &store, &lives);
    let total = |key| {
        hosts
            .iter()
            .map(|host| number(&host.ok("cache ls")[key]) as f64)
            .sum::<f64>()
    };
    let kills = lives.iter().filter(|life| life.was_killed).count();
    let mut figures = vec![
        ("lives", lives.len() as f64),
        ("lives with a kill", kills as f64),
        ("minutes", minutes),
        (
            "hits, % of starts",
            100.0 * total("hits") / (total("hits") + total("misses")),
        ),
        (
            "hits, % of bytes",
            100.0 * total("hit_bytes") / (total("hit_bytes") + total("miss_bytes")),
        ),
        ("MiB evicted", total("evicted_bytes") / MIB as f64),
    ];
    figures.extend(store.figures());
    report.figures("The day's totals", &figures);

    check_nothing_is_left(&store, &hosts);
}

impl Fleet {
    /// Runs one life after another, until the fleet has had them all.
    fn run_on(&self, host: &Host, all_lives: usize) -> Vec<Life> {
        let mut lives = Vec::new();
        let mut daemon = Daemon::default();
        loop {
            let number = self.next_life.fetch_add(1, Relaxed);
            if number >= all_lives {
                return lives;
            }
            let mut random = Rng::with_seed(number as u64);
            let resumed = self.stopped.lock().expect("nobody panics").pop_front();
            let mut sandbox = resumed.unwrap_or_else(|| {
                let image = choose_image(&mut random);
                let is_persistent = random.u32(..PERSISTENT_ODDS) == 0;
                Sandbox::new(number, image, self.images[image].clone(), is_persistent)
            });

            lives.push(sandbox.live(host, &mut daemon, &mut random));
            if sandbox.has_another_life() {
                self.stopped
                    .lock()
                    .expect("nobody panics")
                    .push_back(sandbox);
            }
        }
    }
}

fn push_image(host: &Host, number: usize) -> Vec<u8> {
    let mut image = vec![1; IMAGE_BYTES];
    let random = noise(number as u64, IMAGE_BYTES);
    for (piece, random) in image.chunks_mut(MIB).zip(random.chunks(MIB)) {
        piece[..RANDOM_BYTES].copy_from_slice(&random[..RANDOM_BYTES]);
    }
    let name = life::image_name(number);
    host.import(&name, &image);
    host.ok(&format!("push {name}"));
    host.ok(&format!("rm {name}"));
    image
}

/// Zipf's law: the image of rank n is chosen an nth as often as the first.
fn choose_image(random: &mut Rng) -> usize {
    let weight = |image: usize| 1.0 / (image + 1) as f64;
    let mut rest = random.f64() * (0..IMAGES).map(weight).sum::<f64>();
    for image in 0..IMAGES {
        rest -= weight(image);
        if rest < 0.0 {
            return image;
        }
    }
    IMAGES - 1
}

fn report_first_blocks(report: &mut Report, store: &BusyStore, lives: &[Life]) {
    let ms: Samples = lives.iter().map(|life| life.first_block_ms).collect();
    let quantiles = [0.5, 0.75, 0.95, 0.99].map(|share| ms.quantile(share));
    report.table(
        "From create to the first block",
        &["p50", "p75", "p95", "p99"],
        &[
            ("ms".into(), quantiles.into()),
            (
                "round trips".into(),
                quantiles.map(|ms| store.round_trips(ms)).into(),
            ),
        ],
    );
}

/// Removes every name, collects the garbage, and panics if any data or hold remains.
fn check_nothing_is_left(store: &BusyStore, hosts: &[Host]) {
    for host in hosts {
        assert!(host.names("--unpushed").is_empty());
        host.ok("rm --prefix fleet/");
        // A daemon keeps its layers open for a moment after their last disk has gone.
        wait_until("the host to be empty", || {
            host.ok("gc");
            let mut layers = fs::read_dir(host.root.join("layers")).expect("it is a root");
            layers.next().is_none()
        });
    }

    store.admin.ok("rm --prefix fleet/ --remote");
    for _pass in ["mark", "delete"] {
        store.admin.ok("gc --remote --grace 0s");
    }
    assert!(store.admin.names("--remote").is_empty());
    for kind in ["layers", "holds", "marks", "hints"] {
        let left = files_in(store.folder_of(kind));
        assert!(left.is_empty(), "the store still has {left:?}");
    }
}
