//! The fault model: what becomes of each file call that a simulated process makes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use fastrand::Rng;
use libc::{EIO, ENOSPC};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat};

use super::calls;
use super::device::{Device, Role};

/// The kernel keeps an unreported failure with each open of a file. This flag is kept there too, and
/// means nothing else for a regular file.
const UNREPORTED: OFlags = OFlags::NONBLOCK;

thread_local!(static STORAGE: RefCell<Option<Storage>> = const { RefCell::new(None) });

#[derive(Clone, Copy)]
pub enum Call<'a> {
    Read,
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
    pub running: Option<Process>,
    /// Once set, no call of the running process has any effect.
    pub crash: Option<Crash>,
    /// Whether this boot has had a fault that may rightly be reported as an error.
    pub is_sick: bool,
    /// Whether this boot has had a failed sync that could not be latched at once.
    pub has_unlatched: bool,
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
        is_sick: false,
        has_unlatched: false,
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
    let simulated = |storage: &RefCell<Option<Storage>>| {
        storage
            .try_borrow_mut()
            .ok()?
            .as_mut()
            .filter(|storage| storage.running.is_some())
            .map(act)
    };
    STORAGE.try_with(simulated).ok().flatten()
}

/// Runs `act` as part of `process`. After a crash, what it returned never happened.
pub fn run<T>(process: Process, act: impl FnOnce() -> T) -> Result<T, Crash> {
    with(|storage| storage.running = Some(process));
    let value = act();
    with(|storage| {
        (storage.running, storage.sync_just_failed) = (None, false);
        storage.crash.take().map_or(Ok(value), Err)
    })
}

impl Storage {
    /// Has the fault strike after so many more calls.
    pub fn arm(&mut self, calls: usize, fault: &[Fate]) {
        self.fates = std::iter::repeat_n(Fate::Pass, calls)
            .chain(fault.iter().copied())
            .collect();
    }

    pub fn cut_power(&mut self) {
        self.device.cut_power(&mut self.random);
        (self.is_sick, self.has_unlatched) = (false, false);
    }

    /// Returns the call's result, or its errno.
    pub fn handle(&mut self, call: Call<'_>, real: &dyn Fn() -> i64) -> Result<i64, i32> {
        let (None, Some(process)) = (self.crash, self.running) else {
            return Err(EIO);
        };
        self.fates
            .pop_front_if(|fate| *fate == Fate::AwaitSync && matches!(call, Call::Sync(_)));
        let fate = self
            .fates
            .pop_front_if(|fate| *fate != Fate::AwaitSync)
            .unwrap_or(Fate::Pass);
        self.calls += 1;
        self.has_unlatched |= std::mem::take(&mut self.sync_just_failed) && fate != Fate::Pass;
        let (crash, after) = match fate {
            Fate::Pass | Fate::AwaitSync => return self.perform(call, real),
            Fate::Fail(errno) => return self.fail(call, errno),
            Fate::Kill { after } => (Crash::Kill(process), after),
            Fate::PowerCut { after } => (Crash::PowerCut, after),
        };
        if after {
            let _ = self.perform(call, real);
        }
        self.crash = Some(crash);
        Err(EIO)
    }

    fn perform(&mut self, call: Call<'_>, real: &dyn Fn() -> i64) -> Result<i64, i32> {
        let real = || match real() {
            ..0 => Err(std::io::Error::last_os_error().raw_os_error().unwrap()),
            value => Ok(value),
        };
        let file = match call {
            Call::Read | Call::Name => return real(),
            Call::Sync(folder) if is_folder(folder) => {
                return Ok((self.device.sync_folder(folder), 0).1);
            }
            Call::Sync(file) if fcntl_getfl(file).unwrap().contains(UNREPORTED) => {
                return self.report(file, EIO);
            }
            Call::Write(file, _) | Call::Resize(file) | Call::Sync(file) => file,
        };
        let (role, contents) = self.device.file(file);
        if role == Role::Data {
            contents.observe(file);
        }
        let value = real()?;
        match call {
            Call::Write(_, offset) => contents.wrote(file, offset..offset + value.cast_unsigned()),
            Call::Resize(_) => contents.observe(file),
            _ => contents.sync(),
        }
        Ok(value)
    }

    fn fail(&mut self, call: Call<'_>, errno: i32) -> Result<i64, i32> {
        let can_be_held = matches!(
            (call, self.running),
            (Call::Write(..), Some(Process::Worker))
        );
        self.is_sick |= !(can_be_held && errno == ENOSPC);
        match call {
            // Nothing latches the failures of folders and of the catalog, so theirs drop no writes.
            Call::Sync(file) if !is_folder(file) && self.device.file(file).0 != Role::Catalog => {
                let (_, contents) = self.device.file(file);
                contents.observe(file);
                contents.write_back_some(&mut self.random);
                calls::for_each_descriptor_of(file, |open| fcntl_setfl(open, UNREPORTED).unwrap());
                self.failed_syncs += 1;
                self.report(file, errno)
            }
            // The catalog counts on overwriting its log without room, as it can on ext4 and XFS.
            Call::Write(file, offset)
                if self.device.file(file).0 == Role::Catalog
                    && offset.cast_signed() < fstat(file).unwrap().st_size =>
            {
                Err(EIO)
            }
            _ => Err(errno),
        }
    }

    /// Each open hears of a failed sync once. One that is made later never does.
    fn report(&mut self, file: BorrowedFd<'_>, errno: i32) -> Result<i64, i32> {
        fcntl_setfl(file, OFlags::empty()).unwrap();
        self.sync_just_failed = true;
        Err(errno)
    }
}

fn is_folder(file: BorrowedFd<'_>) -> bool {
    FileType::from_raw_mode(fstat(file).unwrap().st_mode).is_dir()
}
