//! The few calls that have no safe wrapper: hooks between fork and exec, a scheduling class, a user's groups, vsock, and a reseed.

#![allow(unsafe_code)]

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::Signal;

/// Makes the child a process group of its own, which a terminal's Ctrl-C does not reach, and has the
/// kernel send it `signal` when the calling thread ends, however that happens.
pub fn die_with_parent(command: &mut Command, signal: Signal) -> &mut Command {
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
    unsafe {
        libc::sched_setscheduler(
            child.id().cast_signed(),
            libc::SCHED_IDLE,
            &std::mem::zeroed(),
        )
    };
}

/// Takes the supplementary groups of a user, such as `kvm`, if the user has a name. No other thread has started yet.
pub fn join_groups_of(user: u32, group: u32) {
    // SAFETY: the entry stays valid until the next lookup of a user, and there is no other thread to make one.
    unsafe {
        libc::getpwuid(user)
            .as_ref()
            .map(|entry| libc::initgroups(entry.pw_name, group))
    };
}

/// From inside a guest, connects to a port of its host.
pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    vsock(libc::connect, libc::VMADDR_CID_HOST, port)
}

/// From inside a guest, listens on a port of its own.
pub fn listen_for_host(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock(libc::bind, libc::VMADDR_CID_ANY, port)?;
    Ok(rustix::net::listen(&socket, 8).map(|()| socket)?)
}

type AddressCall =
    unsafe extern "C" fn(libc::c_int, *const libc::sockaddr, libc::socklen_t) -> libc::c_int;

fn vsock(call: AddressCall, svm_cid: u32, svm_port: u32) -> io::Result<OwnedFd> {
    let socket = rustix::net::socket_with(
        AddressFamily::VSOCK,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let svm_family = AddressFamily::VSOCK.as_raw();
    let address = libc::sockaddr_vm {
        svm_family,
        svm_reserved1: 0,
        svm_port,
        svm_cid,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address).try_into().map_err(io::Error::other)?;
    // SAFETY: `address` is a whole vsock address of that length, and outlives the call, which only reads it.
    match unsafe { call(socket.as_raw_fd(), (&raw const address).cast(), length) } {
        0 => Ok(socket),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Mixes `seed` into the kernel's entropy, and has its generator take a new key at once.
pub fn reseed(seed: &[u8]) -> io::Result<()> {
    const RNDRESEEDCRNG: rustix::ioctl::Opcode = rustix::ioctl::opcode::none(b'R', 7);
    let mut random = std::fs::File::options().write(true).open("/dev/urandom")?;
    random.write_all(seed)?;
    // SAFETY: this request takes no argument.
    Ok(unsafe { rustix::ioctl::ioctl(&random, rustix::ioctl::NoArg::<RNDRESEEDCRNG>::new()) }?)
}
