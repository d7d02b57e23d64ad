//! The fault model: what becomes of each file call that a simulated process makes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;

use fastrand::Rng;
use libc::{EIO, ENOSPC};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat};

use super::descriptors;
use super::device::{Device, Role};

/// The kernel keeps an unreported failure with each open of a file. This flag is kept there too, and
/// means nothing else for a regular file.
const UNREPORTED: OFlags = OFlags::NONBLOCK;

thread_local!(static STORAGE: RefCell<Option<Storage>> = const { RefCell::new(None) });

/// Part of a schedule, which a crash cuts short.
pub type Step = Result<(), Crash>;

/// What a call returns, or its errno.
type CallResult = Result<i64, i32>;

#[derive(Clone, Copy)]
pub enum Call<'a> {
    Read,
    /// With the offset that is written to.
    Write(BorrowedFd<'a>, u64),
    Resize(BorrowedFd<'a>),
    Sync(BorrowedFd<'a>),
    /// A rename or a removal.
    Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    Worker,
    /// Its worker dies with it.
    Keeper,
    Command,
    /// It fetches and evicts frames.
    Daemon,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    Kill(Process),
    PowerCut,
}

/// What becomes of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Pass,
    /// Calls pass until one is a sync, which gets the next fate.
    AwaitSync,
    Fail(i32),
    /// The process that makes the call is killed, before or after it takes effect.
    Kill {
        after: bool,
    },
    PowerCut {
        after: bool,
    },
}

/// Every kind of fault, as the fates of successive calls.
pub const FAULTS: [&[Fate]; 10] = [
    &[Fate::Kill { after: false }],
    &[Fate::Kill { after: true }],
    &[Fate::PowerCut { after: false }],
    &[Fate::PowerCut { after: true }],
    &[Fate::Fail(ENOSPC)],
    &[Fate::Fail(ENOSPC), Fate::Fail(ENOSPC), Fate::Fail(ENOSPC)],
    &[Fate::Fail(EIO)],
    &[Fate::Fail(EIO), Fate::Fail(EIO)],
    &[Fate::Fail(EIO), Fate::Kill { after: false }],
    &[
        Fate::Kill { after: true },
        Fate::Pass,
        Fate::Kill { after: false },
    ],
];

pub struct Storage {
    pub device: Device,
    random: Rng,
    /// The fates of the next calls.
    pub fates: VecDeque<Fate>,
    /// Whose calls these are. Those of the simulation itself go straight to the kernel.
    running: Option<Process>,
    /// Once this is set, no call of the running process has any effect.
    crash: Option<Crash>,
    /// Whether this boot has had a fault that may rightly be reported as an error.
    has_had_fault: bool,
    /// Whether this boot has had a failed sync that could not be latched at once.
    pub has_unlatched_failure: bool,
    sync_just_failed: bool,
    pub calls: usize,
    pub failed_syncs: usize,
}

/// Gives this thread's calls to a new storage.
pub fn install(device: Device, random: Rng) {
    STORAGE.set(Some(Storage {
        device,
        random,
        fates: VecDeque::new(),
        running: None,
        crash: None,
        has_had_fault: false,
        has_unlatched_failure: false,
        sync_just_failed: false,
        calls: 0,
        failed_syncs: 0,
    }));
}

pub fn with<T>(act: impl FnOnce(&mut Storage) -> T) -> T {
    STORAGE.with_borrow_mut(|storage| act(storage.as_mut().unwrap()))
}

/// Runs `act` if a simulated process is running on this thread.
pub fn if_simulated<T>(act: impl FnOnce(&mut Storage) -> T) -> Option<T> {
    let result = STORAGE.try_with(|storage| {
        // The storage is already borrowed during the calls that it makes itself.
        let mut storage = storage.try_borrow_mut().ok()?;
        match storage.as_mut() {
            Some(storage) if storage.running.is_some() => Some(act(storage)),
            _ => None,
        }
    });
    // A thread that is exiting has no storage any more.
    result.ok().flatten()
}

/// Runs `act` as part of `process`. If that crashes, what `act` returns is discarded.
pub fn run<T>(process: Process, act: impl FnOnce() -> T) -> Result<T, Crash> {
    let running = Running::start(process);
    let value = act();
    drop(running);

    match with(|storage| storage.crash.take()) {
        Some(crash) => Err(crash),
        None => Ok(value),
    }
}

/// While this lives, calls are a simulated process's. A panic ends that too, so that no fault strikes
/// the cleanup.
struct Running;

impl Running {
    fn start(process: Process) -> Self {
        with(|storage| storage.running = Some(process));
        Self
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        with(|storage| {
            storage.running = None;
            storage.sync_just_failed = false;
        });
    }
}

/// Whether the running process has crashed, and only runs on until [`run`] returns.
pub fn has_crashed() -> bool {
    with(|storage| storage.crash.is_some())
}

/// Passes over an error that a fault can explain. Any other is a bug.
#[track_caller]
pub fn tolerate<T>(result: Result<T, impl Display>) -> Option<T> {
    if let Err(error) = &result {
        assert_explained(error);
    }
    result.ok()
}

/// Panics unless this boot has had a fault that can explain the error.
#[track_caller]
pub fn assert_explained(error: impl Display) {
    let has_had_fault = with(|storage| storage.has_had_fault);
    assert!(has_had_fault, "with no fault to explain it: {error}");
}

impl Storage {
    /// Has the fault strike after so many more calls.
    pub fn arm(&mut self, calls: usize, fault: &[Fate]) {
        self.fates = std::iter::repeat_n(Fate::Pass, calls).collect();
        self.fates.extend(fault);
    }

    pub fn cut_power(&mut self) {
        self.device.cut_power(&mut self.random);
        self.has_had_fault = false;
        self.has_unlatched_failure = false;
    }

    /// Decides on a call, which `real` makes.
    pub fn handle(&mut self, call: Call<'_>, real: &dyn Fn() -> i64) -> CallResult {
        let (None, Some(process)) = (self.crash, self.running) else {
            return Err(EIO);
        };
        let fate = self.next_fate(call);
        self.calls += 1;

        // The call that follows a failed sync is the one that latches the failure.
        if self.sync_just_failed && fate != Fate::Pass {
            self.has_unlatched_failure = true;
        }
        self.sync_just_failed = false;

        let (crash, after) = match fate {
            Fate::Pass | Fate::AwaitSync => return self.perform(call, real),
            Fate::Fail(errno) => return self.fail(call, errno),
            Fate::Kill { after } => (Crash::Kill(process), after),
            Fate::PowerCut { after } => (Crash::PowerCut, after),
        };
        if after {
            // The process does not live to see the result.
            let _ = self.perform(call, real);
        }
        self.crash = Some(crash);
        Err(EIO)
    }

    fn next_fate(&mut self, call: Call<'_>) -> Fate {
        if self.fates.front() == Some(&Fate::AwaitSync) {
            if !matches!(call, Call::Sync(_)) {
                return Fate::Pass;
            }
            self.fates.pop_front();
        }
        self.fates.pop_front().unwrap_or(Fate::Pass)
    }

    fn perform(&mut self, call: Call<'_>, real: &dyn Fn() -> i64) -> CallResult {
        let file = match call {
            Call::Read | Call::Name => return with_errno(real()),
            Call::Sync(folder) if is_folder(folder) => {
                self.device.sync_folder(folder);
                return Ok(0);
            }
            Call::Sync(file) if fcntl_getfl(file).unwrap().contains(UNREPORTED) => {
                return self.report_failed_sync(file, EIO);
            }
            Call::Write(file, _) | Call::Resize(file) | Call::Sync(file) => file,
        };

        let tracked = self.device.file(file);
        if tracked.role == Role::Data {
            tracked.contents.observe(file);
        }
        let value = with_errno(real())?;
        match call {
            Call::Write(_, offset) => {
                let written = offset..offset + value.cast_unsigned();
                tracked.contents.wrote(file, written);
            }
            Call::Resize(_) => tracked.contents.observe(file),
            _ => tracked.contents.sync(),
        }
        Ok(value)
    }

    fn fail(&mut self, call: Call<'_>, errno: i32) -> CallResult {
        // A guest's write that finds the disk full must be held, so that explains no error.
        let is_workers_write =
            matches!(call, Call::Write(..)) && self.running == Some(Process::Worker);
        if !(is_workers_write && errno == ENOSPC) {
            self.has_had_fault = true;
        }

        match call {
            // Nothing latches the failures of folders and of the catalog, so theirs drop no writes.
            Call::Sync(file) if !is_folder(file) && !self.is_catalog(file) => {
                self.fail_sync(file, errno)
            }
            // The catalog counts on overwriting its log without room, as it can on ext4 and XFS.
            Call::Write(file, offset) if self.is_catalog(file) && is_within(file, offset) => {
                Err(EIO)
            }
            _ => Err(errno),
        }
    }

    /// Drops some of the file's dirty pages, and has each open of it report that once.
    fn fail_sync(&mut self, file: BorrowedFd<'_>, errno: i32) -> CallResult {
        let contents = &mut self.device.file(file).contents;
        contents.observe(file);
        contents.write_back_some(&mut self.random);

        descriptors::for_each_of(file, |open| fcntl_setfl(open, UNREPORTED).unwrap());
        self.failed_syncs += 1;
        self.report_failed_sync(file, errno)
    }

    /// Each open hears of a failed sync once. One that is made later never does.
    fn report_failed_sync(&mut self, file: BorrowedFd<'_>, errno: i32) -> CallResult {
        fcntl_setfl(file, OFlags::empty()).unwrap();
        self.sync_just_failed = true;
        Err(errno)
    }

    fn is_catalog(&mut self, file: BorrowedFd<'_>) -> bool {
        self.device.file(file).role == Role::Catalog
    }
}

fn with_errno(returned: i64) -> CallResult {
    if returned < 0 {
        return Err(io::Error::last_os_error().raw_os_error().unwrap());
    }
    Ok(returned)
}

fn is_folder(file: BorrowedFd<'_>) -> bool {
    FileType::from_raw_mode(fstat(file).unwrap().st_mode).is_dir()
}

fn is_within(file: BorrowedFd<'_>, offset: u64) -> bool {
    offset.cast_signed() < fstat(file).unwrap().st_size
}
