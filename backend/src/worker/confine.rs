//! Confines a worker to the descriptors that it was given.
//!
//! The worker is the only process that a guest can talk to. Landlock takes away every path, and
//! seccomp every system call but those that serving needs. Either alone would keep a worker from
//! another disk. The operations of io_uring bypass seccomp, so the ring is restricted where it is
//! made.

use std::collections::BTreeMap;
use std::io;

use landlock::{
    ABI, Access, AccessFs, AccessNet, RestrictionStatus, Ruleset, RulesetAttr, RulesetError,
    RulesetStatus, Scope,
};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

/// The calls that are allowed with any arguments. Each acts only on the process itself, or on a
/// descriptor that it has already.
const ALLOWED: &[i64] = {
    use libc::*;
    &[
        // Layers.
        SYS_pread64,
        SYS_pwrite64,
        SYS_preadv2,
        SYS_pwritev2,
        SYS_fdatasync,
        SYS_fallocate,
        SYS_lseek,
        SYS_fstat,
        FADVISE,
        SYS_io_uring_enter,
        SYS_io_uring_register,
        // Sockets and events.
        SYS_read,
        SYS_write,
        SYS_writev,
        SYS_close,
        SYS_accept4,
        SYS_shutdown,
        SYS_recvmsg,
        SYS_sendmsg,
        SYS_recvfrom,
        SYS_sendto,
        SYS_ppoll,
        SYS_epoll_ctl,
        SYS_epoll_pwait,
        SYS_eventfd2,
        SYS_timerfd_settime,
        // Memory.
        SYS_brk,
        SYS_munmap,
        SYS_mremap,
        SYS_madvise,
        // Threads, signals and time.
        SYS_futex,
        SYS_set_robust_list,
        SYS_rseq,
        SYS_sched_yield,
        SYS_sched_getaffinity,
        SYS_sigaltstack,
        SYS_rt_sigaction,
        SYS_rt_sigprocmask,
        SYS_rt_sigreturn,
        SYS_restart_syscall,
        SYS_getpid,
        SYS_gettid,
        SYS_getrandom,
        SYS_getrusage,
        SYS_clock_gettime,
        SYS_clock_nanosleep,
        SYS_exit,
        SYS_exit_group,
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait,
        #[cfg(target_arch = "x86_64")]
        SYS_poll,
    ]
};

#[cfg(target_arch = "x86_64")]
const FADVISE: i64 = libc::SYS_fadvise64;
/// Its number in the table that every newer architecture shares.
#[cfg(not(target_arch = "x86_64"))]
const FADVISE: i64 = 223;

/// Takes every path, TCP port and other process from this thread, and from those that it starts.
pub fn drop_paths() -> io::Result<()> {
    let status = apply_landlock().map_err(io::Error::other)?;
    if status.ruleset == RulesetStatus::NotEnforced {
        return Err(io::Error::other("this kernel does not have it turned on"));
    }
    Ok(())
}

/// Applies a ruleset that covers every kind of access, and has no rule that allows any. An older
/// kernel enforces the part that it knows.
fn apply_landlock() -> Result<RestrictionStatus, RulesetError> {
    Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))?
        .handle_access(AccessNet::from_all(ABI::V6))?
        .scope(Scope::from_all(ABI::V6))?
        .create()?
        .restrict_self()
}

/// Takes every system call that serving does not need from every thread.
///
/// Such a call does not kill the process. It fails as on a kernel that lacks it, so that a newer C
/// library falls back to an older call.
pub fn drop_calls() -> io::Result<()> {
    let filter = seccomp_filter().map_err(io::Error::other)?;
    seccompiler::apply_filter_all_threads(&filter).map_err(io::Error::other)
}

fn seccomp_filter() -> Result<BpfProgram, BackendError> {
    // A call is allowed if any of its rules matches, or if it has an empty list of rules.
    let mut calls = BTreeMap::new();
    for &call in ALLOWED {
        calls.insert(call, Vec::new());
    }

    // The worker can make no memory executable, and can start threads but no process.
    calls.insert(libc::SYS_mmap, argument_lacks(2, libc::PROT_EXEC)?);
    calls.insert(libc::SYS_mprotect, argument_lacks(2, libc::PROT_EXEC)?);
    calls.insert(libc::SYS_clone, argument_has(0, libc::CLONE_THREAD)?);

    // The C library and Rust ask for a descriptor's length through calls that also take a path.
    calls.insert(libc::SYS_statx, argument_has(2, libc::AT_EMPTY_PATH)?);
    calls.insert(libc::SYS_newfstatat, argument_has(3, libc::AT_EMPTY_PATH)?);

    // It can duplicate descriptors, name its threads, and signal itself.
    let fcntl_commands = [libc::F_DUPFD_CLOEXEC, libc::F_GETFD, libc::F_SETFD];
    let own_pid = std::process::id().cast_signed();
    calls.insert(libc::SYS_fcntl, argument_is_in(1, &fcntl_commands)?);
    calls.insert(libc::SYS_prctl, argument_is_in(0, &[libc::PR_SET_NAME])?);
    calls.insert(libc::SYS_tgkill, argument_is_in(0, &[own_pid])?);

    let on_mismatch = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let architecture = TargetArch::try_from(std::env::consts::ARCH)?;
    let filter = SeccompFilter::new(calls, on_mismatch, SeccompAction::Allow, architecture)?;
    BpfProgram::try_from(filter)
}

/// Allows a call if its argument at `index` has `flag` set.
fn argument_has(index: u8, flag: i32) -> Result<Vec<SeccompRule>, BackendError> {
    let masked = SeccompCmpOp::MaskedEq(flag.cast_unsigned().into());
    Ok(vec![rule(index, masked, flag)?])
}

/// Allows a call if its argument at `index` has `flag` clear.
fn argument_lacks(index: u8, flag: i32) -> Result<Vec<SeccompRule>, BackendError> {
    let masked = SeccompCmpOp::MaskedEq(flag.cast_unsigned().into());
    Ok(vec![rule(index, masked, 0)?])
}

/// Allows a call if its argument at `index` is one of `values`.
fn argument_is_in(index: u8, values: &[i32]) -> Result<Vec<SeccompRule>, BackendError> {
    values
        .iter()
        .map(|&value| rule(index, SeccompCmpOp::Eq, value))
        .collect()
}

fn rule(index: u8, comparison: SeccompCmpOp, value: i32) -> Result<SeccompRule, BackendError> {
    let value = value.cast_unsigned().into();
    let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value)?;
    SeccompRule::new(vec![condition])
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::FileExt;
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::path::Path;
    use std::process::Command;

    use super::*;

    const FOLDER: &str = "SNAPBLK_TEST_CONFINED_IN";

    /// Confinement cannot be undone, so the test runs again in a process of its own, and does `attempt` there.
    fn in_own_process(test: &str, attempt: impl FnOnce(&Path)) {
        if let Some(folder) = std::env::var_os(FOLDER) {
            attempt(folder.as_ref());
            std::process::exit(42);
        }
        let folder = tempfile::tempdir().unwrap();
        ["shared", "other"]
            .iter()
            .for_each(|name| fs::write(folder.path().join(name), name).unwrap());
        let _listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again
            .args([test, "--nocapture"])
            .env(FOLDER, folder.path())
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(42), "{output:?}");
        assert_eq!(fs::read(folder.path().join("shared")).unwrap(), b"shared");
    }

    fn reaches_no_file(folder: &Path, confine: fn() -> io::Result<()>) {
        let shared = File::open(folder.join("shared")).unwrap();
        confine().unwrap();
        shared.read_exact_at(&mut [0; 6], 0).unwrap();
        assert!(shared.write_at(b"x", 0).is_err());
        assert!(
            File::options()
                .write(true)
                .open(format!("/proc/self/fd/{}", shared.as_raw_fd()))
                .is_err()
        );
        assert!(
            File::open(folder.join("other")).is_err()
                && fs::remove_file(folder.join("other")).is_err()
        );
        assert!(
            File::create(folder.join("new")).is_err() && Command::new("true").status().is_err()
        );
    }

    #[test]
    fn under_seccomp_a_worker_opens_no_other_disk_writes_no_shared_layer_and_has_no_network() {
        in_own_process("under_seccomp", |folder| {
            let parent = rustix::process::getppid().unwrap();
            reaches_no_file(folder, drop_calls);
            assert!(
                UnixStream::connect(folder.join("socket")).is_err()
                    && std::net::TcpListener::bind("127.0.0.1:0").is_err()
            );
            assert!(
                rustix::process::test_kill_process(parent).is_err()
                    && io_uring::IoUring::new(1).is_err()
            );
            assert_eq!(std::thread::spawn(|| 1).join().unwrap(), 1);
        });
    }

    #[test]
    fn under_landlock_alone_it_opens_no_file_either() {
        crate::probe::landlock().expect("this test needs a kernel with Landlock");
        in_own_process("under_landlock", |folder| {
            reaches_no_file(folder, drop_paths)
        });
    }
}
