//! Runs one command in a forked process, which can be killed at any step and has its own clock.
//!
//! To do that, the test binary replaces a few of the C library's functions. Outside such a process,
//! the replacements only pass their calls on to the kernel.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicI64, Ordering};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::faults::{self, Conditions};
use crate::engine::snapshotter;

const EXIT_KILLED: c_int = 9;
const EXIT_PANICKED: c_int = 101;
/// A command that takes this long is waiting for something that will never come.
const TIMEOUT_SECONDS: u32 = 120;

/// How far this process's clock is ahead of the real one.
static CLOCK_OFFSET_SECONDS: AtomicI64 = AtomicI64::new(0);

/// The forked process's end of the pipe to the simulation.
pub struct Sender {
    pipe: PipeWriter,
}

impl Sender {
    pub fn send(&mut self, message: &impl Serialize) {
        let mut line = serde_json::to_string(message).unwrap();
        line.push('\n');
        self.pipe.write_all(line.as_bytes()).unwrap();
    }
}

/// Runs `work` in a forked process. Returns all that it sent before it ended or was killed.
pub fn run<T: DeserializeOwned>(conditions: Conditions, work: impl FnOnce(&mut Sender)) -> Vec<T> {
    let (reader, writer) = io::pipe().unwrap();
    let child = fork(conditions.clock_offset_seconds, || {
        faults::install(conditions);
        work(&mut Sender { pipe: writer });
    });

    let mut messages = Vec::new();
    for line in BufReader::new(reader).lines() {
        messages.push(serde_json::from_str(&line.unwrap()).unwrap());
    }

    let waited = waitpid(Some(child), WaitOptions::empty()).unwrap();
    let (_pid, status) = waited.unwrap();
    assert!(
        matches!(status.exit_status(), Some(0 | EXIT_KILLED)),
        "a command has crashed or hung: {status:?}"
    );
    messages
}

/// A process that runs until this is dropped.
pub struct Child(Pid);

impl Drop for Child {
    fn drop(&mut self) {
        kill_process(self.0, Signal::KILL).unwrap();
        waitpid(Some(self.0), WaitOptions::empty()).unwrap();
    }
}

/// Runs `work` in a forked process, which has no descriptor of ours but `socket` and the standard ones.
pub fn spawn(
    socket: UnixStream,
    clock_offset_seconds: i64,
    work: impl FnOnce(UnixStream),
) -> Child {
    Child(fork(clock_offset_seconds, || {
        let kept = socket.as_raw_fd().cast_unsigned();
        // SAFETY: the descriptors belong to frames and threads of the harness, which never run here.
        unsafe {
            libc::syscall(libc::SYS_close_range, 3, kept - 1, 0);
            libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
        }
        work(socket);
    }))
}

fn fork(clock_offset_seconds: i64, work: impl FnOnce()) -> Pid {
    // SAFETY: the child uses no lock that another thread can hold, since only children open
    // catalogs, and the C library keeps its allocator usable across a fork. The child never returns
    // into the test harness.
    match Pid::from_raw(unsafe { libc::fork() }) {
        Some(child) => child,
        None => run_child(clock_offset_seconds, work),
    }
}

fn run_child(clock_offset_seconds: i64, work: impl FnOnce()) -> ! {
    // SAFETY: the call touches no memory.
    unsafe { libc::alarm(TIMEOUT_SECONDS) };
    // The harness would capture a panic's message in this process's memory, where it would be lost.
    panic::set_hook(Box::new(|panic| {
        // If this fails, the exit status still reports the panic.
        let _ = writeln!(io::stderr(), "{panic}");
    }));
    CLOCK_OFFSET_SECONDS.store(clock_offset_seconds, Ordering::SeqCst);
    snapshotter::in_process::enable();

    match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(()) => exit(0),
        Err(_) => exit(EXIT_PANICKED),
    }
}

/// Ends this process as `kill -9` would.
pub fn die() -> ! {
    exit(EXIT_KILLED)
}

fn exit(status: c_int) -> ! {
    // SAFETY: the call touches no memory, and runs no destructor.
    unsafe { libc::_exit(status) }
}

fn die_if_due() {
    let is_due = faults::count_call();
    if is_due {
        die();
    }
}

/// What a function of the C library returns, given the result of its system call.
fn c_result(result: i64) -> c_int {
    if result == 0 { 0 } else { -1 }
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    die_if_due();
    // SAFETY: the call touches no memory.
    c_result(unsafe { libc::syscall(libc::SYS_fsync, file) })
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    die_if_due();
    // SAFETY: the call touches no memory.
    c_result(unsafe { libc::syscall(libc::SYS_fdatasync, file) })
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
    if result == 0 && clock == libc::CLOCK_REALTIME {
        let offset = CLOCK_OFFSET_SECONDS.load(Ordering::SeqCst);
        // SAFETY: the kernel has just written a time there.
        unsafe { (*time).tv_sec += offset };
    }
    c_result(result)
}
