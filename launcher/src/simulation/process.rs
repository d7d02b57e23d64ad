//! Runs one command in a forked process, which can be killed at any step and has a clock of its own.
//!
//! A few of the C library's calls are replaced in the test binary. Outside such a process, they go to the kernel.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::fs;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use rustix::process::{Pid, WaitOptions, waitpid};
use serde::Serialize;
use serde::de::DeserializeOwned;
use snapblk_snapshotter::simulation::{self, Fate};

use crate::engine::snapshotter;

/// An object that has this mode is archived. Writing it again gives it the usual one.
pub const ARCHIVED_MODE: u32 = 0o700;
const KILLED: c_int = 9;
const PANICKED: c_int = 101;
/// A command that takes this long waits for something that will never come.
const PATIENCE_SECONDS: u32 = 120;

/// What goes wrong during one command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// It is killed in place of this sync, rename or deletion.
    Kill(u32),
    /// The store is unreachable from this request on.
    Outage(u32),
    /// This request takes effect, and its answer is lost.
    LostReply(u32),
    /// Another host collects the store's garbage, without grace, just before this request.
    Collection(u32),
}

/// The surroundings of one process.
pub struct Conditions {
    pub store: PathBuf,
    pub trouble: Option<Trouble>,
    pub clock_offset_seconds: i64,
    /// What another host does for [`Trouble::Collection`].
    pub collect: Box<dyn Fn() + Send + Sync>,
}

static CONDITIONS: OnceLock<Conditions> = OnceLock::new();
static CALLS: AtomicU32 = AtomicU32::new(0);
static REQUESTS: AtomicU32 = AtomicU32::new(0);
static IS_COLLECTING: AtomicBool = AtomicBool::new(false);

/// How a process tells the simulation how far it has come.
pub struct Reporter(PipeWriter);

impl Reporter {
    pub fn say(&mut self, report: &impl Serialize) {
        self.0
            .write_all(format!("{}\n", serde_json::to_string(report).unwrap()).as_bytes())
            .unwrap();
    }
}

/// Returns all that the process has said before it ended or was killed.
pub fn run<T: DeserializeOwned>(conditions: Conditions, act: impl FnOnce(&mut Reporter)) -> Vec<T> {
    let (reader, writer) = io::pipe().unwrap();
    // SAFETY: the child uses no lock that another thread can hold: only children open catalogs, and the C library
    // keeps its allocator usable across a fork. It never returns into the test harness.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: the call touches no memory.
        unsafe { libc::alarm(PATIENCE_SECONDS) };
        // The harness would keep a panic's message in this process's memory.
        std::panic::set_hook(Box::new(|panic| _ = writeln!(io::stderr(), "{panic}")));
        CONDITIONS.get_or_init(|| conditions);
        snapshotter::in_process::enable();
        simulation::FATE.get_or_init(|| fate);
        let ended = catch_unwind(AssertUnwindSafe(|| act(&mut Reporter(writer))));
        exit(if ended.is_ok() { 0 } else { PANICKED });
    }
    drop(writer);
    let said = BufReader::new(reader)
        .lines()
        .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
        .collect();
    let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty())
        .unwrap()
        .unwrap();
    assert!(
        matches!(status.exit_status(), Some(0 | KILLED)),
        "a command has crashed or hung: {status:?}"
    );
    said
}

/// Ends this process as `kill -9` would.
pub fn die() -> ! {
    exit(KILLED)
}

fn exit(status: c_int) -> ! {
    // SAFETY: the call touches no memory, and runs no destructor.
    unsafe { libc::_exit(status) }
}

fn fate(key: &str) -> Fate {
    let conditions = CONDITIONS.get().unwrap();
    if !IS_COLLECTING.load(Ordering::SeqCst) {
        let request = REQUESTS.fetch_add(1, Ordering::SeqCst);
        match conditions.trouble {
            Some(Trouble::Outage(first)) if request >= first => return Fate::Refused,
            Some(Trouble::LostReply(lost)) if request == lost => return Fate::Unanswered,
            Some(Trouble::Collection(next)) if request == next => {
                IS_COLLECTING.store(true, Ordering::SeqCst);
                (conditions.collect)();
                IS_COLLECTING.store(false, Ordering::SeqCst);
            }
            _ => {}
        }
    }
    if is_archived(&conditions.store.join(key)) {
        Fate::Archived
    } else {
        Fate::Answered
    }
}

pub fn is_archived(object: &std::path::Path) -> bool {
    fs::metadata(object)
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o777 == ARCHIVED_MODE)
}

fn die_if_due() {
    if let Some(Conditions {
        trouble: Some(Trouble::Kill(call)),
        ..
    }) = CONDITIONS.get()
        && CALLS.fetch_add(1, Ordering::SeqCst) == *call
    {
        die();
    }
}

fn status(result: i64) -> c_int {
    if result == 0 { 0 } else { -1 }
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    die_if_due();
    // SAFETY: the call touches no memory.
    status(unsafe { libc::syscall(libc::SYS_fsync, file) })
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    die_if_due();
    // SAFETY: the call touches no memory.
    status(unsafe { libc::syscall(libc::SYS_fdatasync, file) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    die_if_due();
    // SAFETY: the caller's paths are passed on unchanged.
    unsafe { libc::renameat(libc::AT_FDCWD, from, libc::AT_FDCWD, to) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unlink(path: *const c_char) -> c_int {
    die_if_due();
    // SAFETY: the caller's path is passed on unchanged.
    unsafe { libc::unlinkat(libc::AT_FDCWD, path, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    // SAFETY: the caller's pointer is passed on unchanged.
    let result = unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) };
    if let Some(conditions) = CONDITIONS
        .get()
        .filter(|_| clock == libc::CLOCK_REALTIME && result == 0)
    {
        // SAFETY: the kernel has just written a time there.
        unsafe { (*time).tv_sec += conditions.clock_offset_seconds };
    }
    status(result)
}
