//! One schedule: the steps and faults that a seed gives, and the checks at its end.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use fastrand::Rng;
use snapblk_cache::catalog::{Catalog, Kind, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer;
use tempfile::TempDir;

use super::base::{BASE_SECTORS, Base, FRAMES};
use super::device::Device;
use super::host::Host;
use super::promises::{BASE_STAMP, Promises, SECTORS, SECTORS_PER_BLOCK, SPAN, Stamp};
use super::requests::Request;
use super::storage::{self, Crash, FAULTS, Fate, Process, Step};
use super::worker::Worker;

/// Each step has a stamp of its own, so there can be at most 125.
const STEPS: u8 = 40;
/// The number of steps without faults in which every request must end.
const DRAIN_STEPS: u32 = 300;
const MAX_REQUEST_SECTORS: usize = 24;

#[derive(Clone, Copy, Debug)]
pub enum Faults {
    None,
    /// As the seed says.
    Seeded,
    One {
        after_calls: usize,
        fault: &'static [Fate],
    },
}

#[derive(Clone, Debug)]
enum Action {
    Guest(Request),
    AdvanceFlush,
    AdvanceWrites,
    /// The kernel begins or ceases to make writers wait.
    Congest(bool),
    AdvanceSnapshot,
    Deliver,
    Collect,
    /// These frames of the base are evicted.
    Evict(Vec<usize>),
    /// These frames of the base arrive, and then perhaps a checkpoint or a seal.
    Fetch {
        frames: Vec<usize>,
        syncs: bool,
    },
    Wait,
    Disconnect,
    Crash(Crash),
}

/// What schedules have met with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub calls: usize,
    pub kills: usize,
    pub power_cuts: usize,
    pub failed_syncs: usize,
    pub stalls: usize,
    pub snapshots: usize,
    pub evictions: usize,
}

impl Tally {
    /// The count of whatever has happened least often.
    pub fn rarest(&self) -> usize {
        let counts = [
            self.calls,
            self.kills,
            self.power_cuts,
            self.failed_syncs,
            self.stalls,
            self.snapshots,
            self.evictions,
        ];
        counts.into_iter().min().unwrap()
    }
}

/// A root in memory with a base and a disk's record, from which each schedule starts.
pub struct Simulator {
    root: Root,
    base: Base,
    disk: Record,
    /// The catalog's files, each with its contents at the start.
    catalog_files: Vec<(PathBuf, Vec<u8>)>,
    pub tally: Tally,
    /// Whether to print each step.
    pub is_traced: bool,
    _folder: TempDir,
}

impl Simulator {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("snapblk-simulation-")
            .tempdir_in("/dev/shm")
            .unwrap();
        let root = Root::open(&folder.path().canonicalize().unwrap()).unwrap();
        let base = Base::new(&root);
        let disk = create_disk_record(&root, &base);
        // The reserve is large, and each power cut would go through it.
        fs::remove_file(root.reserve()).unwrap();

        let log = root.catalog().with_extension("db-wal");
        let mut catalog_files = Vec::new();
        for path in [root.catalog(), log, root.journal()] {
            let contents = fs::read(&path).unwrap();
            catalog_files.push((path, contents));
        }

        Self {
            root,
            base,
            disk,
            catalog_files,
            tally: Tally::default(),
            is_traced: false,
            _folder: folder,
        }
    }

    /// Panics if a promise is broken.
    pub fn play(&mut self, seed: u64, faults: Faults) {
        let mut random = Rng::with_seed(seed);
        let mut host = self.reset(random.fork());
        // Schedules that have few faults, and are eager for snapshots, get deep into them.
        let steps_per_fault = 4 << random.u8(..4);
        let is_eager = random.bool();
        let is_crowded = random.u8(..3) == 0;
        let is_cache_full = random.u8(..3) == 0;
        if let Faults::One { after_calls, fault } = faults {
            storage::with(|storage| storage.arm(after_calls, fault));
        }

        let mut is_recovering = false;
        for step in 0..STEPS {
            // In every schedule, a recovery often meets a fault too.
            let odds = if is_recovering { 2 } else { steps_per_fault };
            if matches!(faults, Faults::Seeded) && random.u8(..odds) == 0 {
                self.arm_random_fault(&mut random, is_recovering);
            }

            let stamp = BASE_STAMP + 1 + step;
            let action = if is_crowded && random.u8(..5) < 2 {
                choose_write_thread_action(&mut random)
            } else if is_cache_full && random.bool() {
                choose_cache_action(&mut random)
            } else {
                choose_action(&mut random, stamp, is_eager)
            };
            self.trace(format_args!("{step}: {action:?}"));
            let result = act(&mut host, action, step.into(), &mut random);
            is_recovering = result.is_err();
            self.recover(&mut host, result);

            if host.worker.as_mut().is_some_and(Worker::is_stalled) {
                self.tally.stalls += 1;
            }
        }

        storage::with(|storage| {
            storage.fates.clear();
            self.tally.calls += storage.calls;
            self.tally.failed_syncs += storage.failed_syncs;
        });
        self.tally.evictions += host.evictions;
        if random.bool() {
            self.check_requests_end(&mut host, &mut random);
        }
        self.check_across_power_cut(&mut host);
    }

    fn arm_random_fault(&self, random: &mut Rng, is_recovering: bool) {
        // Syncs are few among the calls, and their failures are the hardest to get right.
        let first = if !is_recovering && random.bool() {
            Fate::AwaitSync
        } else {
            Fate::Pass
        };
        // A recovery makes more calls than another step.
        let most_calls = if is_recovering { 28 } else { 16 };
        let calls = random.usize(..most_calls);
        let fault = [&[first], random.choice(FAULTS).unwrap()].concat();

        self.trace(format_args!("after {calls} calls: {fault:?}"));
        storage::with(|storage| storage.arm(calls, &fault));
    }

    /// With the faults over, every request must end.
    fn check_requests_end(&mut self, host: &mut Host, random: &mut Rng) {
        self.end_any_pause(host, random);
        self.fetch_all(host);
        let actions = [Action::Wait, Action::AdvanceWrites, Action::AdvanceFlush];
        for (step, action) in (0..DRAIN_STEPS).zip(actions.into_iter().cycle()) {
            if host.worker.as_ref().is_some_and(Worker::is_idle) {
                return;
            }
            let result = act(host, action, u32::from(STEPS) + step, random);
            self.recover(host, result);
        }
        assert!(
            host.worker.as_ref().is_none_or(Worker::is_idle),
            "a request never ends"
        );
    }

    /// Lets a command hang until its pause has run out, and gives the worker every load up to then.
    fn end_any_pause(&mut self, host: &mut Host, random: &mut Rng) {
        let actions = [
            Action::Wait,
            Action::Deliver,
            Action::AdvanceWrites,
            Action::AdvanceFlush,
        ];
        for (step, action) in (0..DRAIN_STEPS).zip(actions.into_iter().cycle()) {
            let result = act(host, action, u32::from(STEPS) + step, random);
            self.recover(host, result);
            if !host.has_loads_to_deliver() {
                return;
            }
        }
        panic!("a load is never answered");
    }

    /// The disk and its snapshots must keep their promises, both before and after a power cut.
    fn check_across_power_cut(&mut self, host: &mut Host) {
        host.submit(Request::Read(0..SECTORS)).unwrap();
        self.recover(host, Err(Crash::PowerCut));

        self.fetch_all(host);
        host.serve().unwrap();
        host.submit(Request::Read(0..SECTORS)).unwrap();
        self.tally.snapshots += host.check_snapshots();
    }

    /// Brings the frames that the base knows to be missing.
    fn fetch_all(&mut self, host: &mut Host) {
        let all = Vec::from_iter(0..FRAMES);
        while let Err(crash) = host.base.fetch(&all, false) {
            self.recover(host, Err(crash));
        }
    }

    /// Deals with a step's crash, and with each crash that the recovery meets in turn.
    fn recover(&mut self, host: &mut Host, mut result: Step) {
        while let Err(crash) = result {
            self.trace(format_args!("{crash:?}"));
            match crash {
                Crash::PowerCut => self.tally.power_cuts += 1,
                Crash::Kill(_) => self.tally.kills += 1,
            }
            result = host.suffer(crash);
        }
    }

    /// Undoes the last schedule, and returns a host on which nothing runs.
    fn reset(&self, random: Rng) -> Host {
        for layer in layer::all(&self.root).unwrap() {
            if !self.disk.layers.contains(&layer) {
                fs::remove_dir_all(self.root.layer(layer)).unwrap();
            }
        }
        fs::remove_dir_all(self.root.trash()).unwrap();
        fs::create_dir(self.root.trash()).unwrap();
        for (path, contents) in &self.catalog_files {
            fs::write(path, contents).unwrap();
        }

        self.base.reset();
        storage::install(Device::new(&self.root, self.base.id), random);
        let promises = Promises::new(BASE_SECTORS);
        let host = Host::new(self.root.clone(), self.base.clone(), self.disk.id, promises);
        host.create_disk();
        host
    }

    fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{line}");
        }
    }
}

/// Records a disk that has only its base.
fn create_disk_record(root: &Root, base: &Base) -> Record {
    // A new catalog is refused in a root that already has layers.
    drop(Catalog::open(root).unwrap());
    base.reset();

    let disk = Record::new(Kind::Disk, SPAN.end.offset(), None, vec![base.id]);
    let name = "disk".parse().unwrap();
    let catalog = Catalog::open(root).unwrap();
    let added = catalog.edit(|edit| {
        edit.add(&name, &disk)?;
        edit.add_origin(&base.origin())
    });
    added.unwrap();
    disk
}

/// Half of all requests are for whole blocks.
fn choose_sectors(random: &mut Rng) -> Range<usize> {
    let unit = if random.bool() { SECTORS_PER_BLOCK } else { 1 };
    let start = random.usize(..SECTORS / unit) * unit;
    let length = random.usize(1..=MAX_REQUEST_SECTORS / unit) * unit;
    start..SECTORS.min(start + length)
}

fn choose_write_thread_action(random: &mut Rng) -> Action {
    match random.u8(..16) {
        0 => Action::Congest(false),
        1..5 => Action::Congest(true),
        _ => Action::AdvanceWrites,
    }
}

/// Reads are among these, since a block that has been read is the one that a worker would take for granted.
fn choose_cache_action(random: &mut Rng) -> Action {
    let frames = Vec::from_iter((0..FRAMES).filter(|_| random.bool()));
    match random.u8(..3) {
        0 => Action::Evict(frames),
        1 => Action::Fetch {
            frames,
            syncs: random.bool(),
        },
        _ => Action::Guest(Request::Read(choose_sectors(random))),
    }
}

fn choose_action(random: &mut Rng, stamp: Stamp, is_eager: bool) -> Action {
    let sectors = choose_sectors(random);
    let percentile = random.u8(..100);
    if is_eager && random.u8(..3) == 0 {
        return Action::AdvanceSnapshot;
    }

    match percentile {
        0..20 => Action::Guest(Request::Write(sectors, stamp)),
        20..24 => Action::Guest(Request::Write(sectors, 0)),
        24..27 => Action::Guest(Request::WriteZeroes(sectors)),
        27..30 => Action::Guest(Request::Discard(sectors)),
        30..35 => Action::Guest(Request::Read(sectors)),
        35..45 => Action::Guest(Request::Flush),
        45..74 => Action::AdvanceFlush,
        74..79 => Action::AdvanceWrites,
        79..83 => Action::Collect,
        83..86 => Action::AdvanceSnapshot,
        86..90 => Action::Deliver,
        90..93 => Action::Wait,
        93..96 => Action::Disconnect,
        96 | 97 => Action::Crash(Crash::Kill(Process::Worker)),
        98 => Action::Crash(Crash::Kill(Process::Keeper)),
        _ => Action::Crash(Crash::PowerCut),
    }
}

fn act(host: &mut Host, action: Action, step: u32, random: &mut Rng) -> Step {
    // Snapshots also go on while no VMM is attached.
    if !matches!(action, Action::AdvanceSnapshot) {
        host.serve()?;
    }

    match action {
        Action::Guest(request) => host.submit(request),
        Action::AdvanceFlush => advance_flush(host, random),
        Action::AdvanceWrites => advance_writes(host),
        Action::Congest(is_congested) => {
            if let Some(worker) = &mut host.worker {
                worker.set_congested(is_congested);
            }
            Ok(())
        }
        Action::AdvanceSnapshot => advance_snapshot(host, random),
        Action::Deliver => host.deliver(),
        Action::Collect => host.collect(),
        Action::Evict(frames) => host.evict(&frames),
        Action::Fetch { frames, syncs } => host.base.fetch(&frames, syncs),
        // Each step stands for one second.
        Action::Wait => host.wait(step + 1),
        Action::Disconnect => host.disconnect(),
        Action::Crash(crash) => Err(crash),
    }
}

fn advance_flush(host: &mut Host, random: &mut Rng) -> Step {
    match &mut host.worker {
        Some(worker) => worker.advance_flush(random, &mut host.promises),
        None => Ok(()),
    }
}

fn advance_writes(host: &mut Host) -> Step {
    match &mut host.worker {
        Some(worker) => worker.advance_writes(&mut host.promises),
        None => Ok(()),
    }
}

/// A snapshot cannot go on while the worker flushes for a load, so this may run that flush instead.
fn advance_snapshot(host: &mut Host, random: &mut Rng) -> Step {
    let worker = host.worker.as_ref();
    let is_confirming = worker.is_some_and(|worker| !worker.can_take_load());
    if is_confirming && random.bool() {
        for _stage in ["write", "end"] {
            advance_writes(host)?;
        }
        for _stage in ["capture", "sync", "end"] {
            advance_flush(host, random)?;
        }
        return Ok(());
    }
    host.advance_snapshot(random.bool())
}
