//! The few calls that have no safe wrapper: hooks between fork and exec, a scheduling class, a user's groups, and a vsock connection.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::Signal;

/// Makes the child a process group of its own, which a terminal's Ctrl-C does not reach, and has the
/// kernel send it `signal` when the calling thread ends, however that happens.
pub fn follow_us(command: &mut Command, signal: Signal) -> &mut Command {
    let parent = rustix::process::getpid();
    let hook = move || {
        rustix::process::set_parent_process_death_signal(Some(signal))?;
        if rustix::process::getppid() == Some(parent) {
            Ok(())
        } else {
            Err(io::ErrorKind::Interrupted.into())
        }
    };
    // SAFETY: the hook makes two system calls, and neither allocates nor locks.
    unsafe { command.process_group(0).pre_exec(hook) }
}

/// Makes the child a session of its own, with its standard input as the controlling terminal if it is one.
pub fn lead_session(command: &mut Command, has_terminal: bool) -> &mut Command {
    let hook = move || {
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: the hook makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) }
}

/// Lets a child run only when nothing else wants the CPU. Its reads then wait for an idle disk too.
pub fn make_idle(child: &Child) {
    // SAFETY: all zeroes is a valid `sched_param`, and the call only reads it.
    unsafe { libc::sched_setscheduler(child.id().cast_signed(), libc::SCHED_IDLE, &std::mem::zeroed()) };
}

/// Takes the supplementary groups of a user, such as `kvm`, if the user has a name. No other thread has started yet.
pub fn join_groups_of(user: u32, group: u32) {
    // SAFETY: the entry stays valid until the next lookup of a user, and there is no other thread to make one.
    unsafe { libc::getpwuid(user).as_ref().map(|entry| libc::initgroups(entry.pw_name, group)) };
}

/// From inside a guest, connects to a port of its host.
pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = libc::sockaddr_vm {
        svm_family: AddressFamily::VSOCK.as_raw(),
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address).try_into().map_err(io::Error::other)?;
    // SAFETY: `address` is a whole vsock address of that length, and outlives the call.
    match unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), length) } {
        0 => Ok(socket),
        _ => Err(io::Error::last_os_error()),
    }
}
