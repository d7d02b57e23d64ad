//! One schedule: the steps and faults that a seed gives, and the checks at its end.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use fastrand::Rng;
use snapblk_cache::catalog::{Catalog, Kind, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{self, Layer};
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::extents::{Content, Extents};
use tempfile::TempDir;

use super::Step;
use super::device::Device;
use super::host::Host;
use super::promises::{Promises, SECTORS, SPAN, stamped};
use super::storage::{self, Crash, FAULTS, Fate, Process};
use super::worker::Request;

/// Each step has a stamp of its own, so there can be at most 125.
const STEPS: u8 = 40;
/// The base leaves the first and the last block of the span as holes.
const BASE_SECTORS: Range<usize> = 8..SECTORS - 8;

#[derive(Clone, Copy, Debug)]
pub enum Faults {
    /// As the seed says.
    Seeded,
    /// Only this one, after so many calls.
    One(usize, &'static [Fate]),
}

#[derive(Clone, Debug)]
enum Action {
    Guest(Request),
    AdvanceFlush,
    AdvanceSnapshot,
    Deliver,
    Collect,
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
}

/// A root in memory with a base and a disk's record, to which each schedule returns.
pub struct Stage {
    root: Root,
    disk: Record,
    catalog: Vec<(PathBuf, Vec<u8>)>,
    pub tally: Tally,
    /// Whether to print each step.
    pub is_traced: bool,
    _folder: TempDir,
}

impl Stage {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("snapblk-simulation-")
            .tempdir_in("/dev/shm")
            .unwrap();
        let root = Root::open(&folder.path().canonicalize().unwrap()).unwrap();
        drop(Catalog::open(&root).unwrap());
        let (base, mut extents) = (Layer::create(&root).unwrap(), Extents::default());
        let (data, blocks) = (
            base.create_data(SPAN.end).unwrap(),
            Extent::new(SPAN.start + 1, SPAN.blocks() - 2),
        );
        data.write_all_at(&stamped(BASE_SECTORS, 1), blocks.start.offset())
            .unwrap();
        extents.push(blocks, Content::Data);
        base.seal_new(&data, &extents).unwrap();
        let disk = Record::new(Kind::Disk, SPAN.end.offset(), None, vec![base.id()]);
        Catalog::open(&root)
            .unwrap()
            .edit(|edit| edit.add(&"disk".parse().unwrap(), &disk))
            .unwrap();
        fs::remove_file(root.reserve()).unwrap();
        let files = [
            root.catalog(),
            root.catalog().with_extension("db-wal"),
            root.journal(),
        ];
        let catalog = files
            .map(|path| (path.clone(), fs::read(path).unwrap()))
            .into();
        Self {
            root,
            disk,
            catalog,
            tally: Tally::default(),
            is_traced: false,
            _folder: folder,
        }
    }

    /// Panics if a promise is broken.
    pub fn play(&mut self, seed: u64, faults: Faults) {
        let mut random = Rng::with_seed(seed);
        let mut host = self.reset(random.fork());
        // Calm and eager schedules get deep into snapshots. In any, a recovery often meets a fault too.
        let (calm, is_eager) = (4 << random.u8(..4), random.bool());
        if let Faults::One(calls, fault) = faults {
            storage::with(|storage| storage.arm(calls, fault));
        }
        let mut has_crashed = false;
        for step in 0..STEPS {
            if matches!(faults, Faults::Seeded)
                && random.u8(..if has_crashed { 2 } else { calm }) == 0
            {
                // Syncs are few among the calls, and their failures are the hardest to get right.
                let first = if !has_crashed && random.bool() {
                    Fate::AwaitSync
                } else {
                    Fate::Pass
                };
                let (calls, fault) = (
                    random.usize(..if has_crashed { 28 } else { 16 }),
                    [&[first], random.choice(FAULTS).unwrap()].concat(),
                );
                self.trace(format_args!("after {calls} calls: {fault:?}"));
                storage::with(|storage| storage.arm(calls, &fault));
            }
            let action = choose(&mut random, step + 2, is_eager);
            self.trace(format_args!("{step}: {action:?}"));
            let stepped = act(&mut host, action, step.into(), &mut random);
            has_crashed = stepped.is_err();
            self.recover(&mut host, stepped);
            self.tally.stalls += usize::from(
                host.worker
                    .as_ref()
                    .is_some_and(|worker| worker.is_stalled()),
            );
        }
        storage::with(|storage| {
            storage.fates.clear();
            self.tally.calls += storage.calls;
            self.tally.failed_syncs += storage.failed_syncs;
        });
        self.finish(&mut host, &mut random);
    }

    /// With the faults over, every request must end. Then the disk must come back from a power cut.
    fn finish(&mut self, host: &mut Host, random: &mut Rng) {
        if random.bool() {
            for (round, action) in (0..24).zip([Action::Wait, Action::AdvanceFlush].iter().cycle())
            {
                let stepped = act(host, action.clone(), u32::from(STEPS) + round, random);
                self.recover(host, stepped);
            }
            assert!(
                host.worker.as_ref().is_none_or(|worker| worker.is_idle()),
                "a request never ends"
            );
        }
        host.submit(Request::Read(0..SECTORS)).unwrap();
        self.recover(host, Err(Crash::PowerCut));
        host.serve().unwrap();
        host.submit(Request::Read(0..SECTORS)).unwrap();
        self.tally.snapshots += host.check_snapshots();
    }

    fn recover(&mut self, host: &mut Host, mut stepped: Step) {
        while let Err(crash) = stepped {
            self.trace(format_args!("{crash:?}"));
            *if crash == Crash::PowerCut {
                &mut self.tally.power_cuts
            } else {
                &mut self.tally.kills
            } += 1;
            stepped = host.suffer(crash);
        }
    }

    fn reset(&self, random: Rng) -> Host {
        for layer in layer::all(&self.root).unwrap() {
            if !self.disk.layers.contains(&layer) {
                fs::remove_dir_all(self.root.layer(layer)).unwrap();
            }
        }
        fs::remove_dir_all(self.root.trash())
            .and_then(|()| fs::create_dir(self.root.trash()))
            .unwrap();
        self.catalog
            .iter()
            .for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        storage::install(Device::new(&self.root), random);
        let host = Host::new(self.root.clone(), self.disk.id, Promises::new(BASE_SECTORS));
        host.create_disk();
        host
    }

    fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{line}");
        }
    }
}

fn choose(random: &mut Rng, stamp: u8, is_eager: bool) -> Action {
    let unit = if random.bool() { 8 } else { 1 };
    let start = random.usize(..SECTORS / unit) * unit;
    let sectors = start..SECTORS.min(start + random.usize(1..=24 / unit) * unit);
    match random.u8(..100) {
        _ if is_eager && random.u8(..3) == 0 => Action::AdvanceSnapshot,
        0..20 => Action::Guest(Request::Write(sectors, stamp)),
        20..24 => Action::Guest(Request::Write(sectors, 0)),
        24..27 => Action::Guest(Request::WriteZeroes(sectors)),
        27..30 => Action::Guest(Request::Discard(sectors)),
        30..35 => Action::Guest(Request::Read(sectors)),
        35..45 => Action::Guest(Request::Flush),
        45..79 => Action::AdvanceFlush,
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
    match (action, &mut host.worker) {
        (Action::Guest(request), _) => host.submit(request),
        (Action::AdvanceFlush, Some(worker)) => worker.advance_flush(random, &mut host.promises),
        (Action::Wait, Some(worker)) => worker.wait(step + 1, &mut host.promises),
        (Action::AdvanceFlush | Action::Wait, None) => Ok(()),
        (Action::AdvanceSnapshot, Some(worker)) if !worker.can_swap() && random.bool() => {
            (0..3).try_for_each(|_| worker.advance_flush(random, &mut host.promises))
        }
        (Action::AdvanceSnapshot, _) => host.advance_snapshot(),
        (Action::Collect, _) => host.collect(),
        (Action::Deliver, _) => host.deliver(),
        (Action::Disconnect, _) => host.disconnect(),
        (Action::Crash(crash), _) => Err(crash),
    }
}
