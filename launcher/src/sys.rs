//! The launcher's unsafe code: safe wrappers for the few system calls that have none.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;

use rustix::ioctl::{NoArg, Opcode, Setter};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Gid, Pid, Signal, Uid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

/// The first and the largest size of the buffer for a user's entry in the password database.
const MIN_USER_ENTRY_BYTES: usize = 1 << 10;
const MAX_USER_ENTRY_BYTES: usize = 1 << 20;

#[allow(clippy::cast_possible_truncation, reason = "it has 12 bytes")]
const PEER_BYTES: libc::socklen_t = size_of::<libc::ucred>() as libc::socklen_t;

const VSOCK_BACKLOG: i32 = 8;
#[allow(clippy::cast_possible_truncation, reason = "the address has 16 bytes")]
const VSOCK_ADDRESS_BYTES: libc::socklen_t = size_of::<libc::sockaddr_vm>() as libc::socklen_t;

/// Has the kernel send `signal` to the child when the thread that spawns it ends, for any reason.
///
/// The child also gets a process group of its own, so that a terminal's Ctrl-C does not reach it.
pub fn die_with_parent(command: &mut Command, signal: Signal) -> &mut Command {
    let parent = rustix::process::getpid();
    let hook = move || {
        rustix::process::set_parent_process_death_signal(Some(signal))?;
        // If the parent died before that call, the signal will never come.
        if rustix::process::getppid() != Some(parent) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        Ok(())
    };
    command.process_group(0);
    // SAFETY: the hook makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) }
}

/// Makes the child the leader of a new session.
///
/// With `has_terminal`, its standard input becomes the session's controlling terminal.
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

/// Makes the child run as this user, with this primary group and these supplementary ones.
pub fn run_as(command: &mut Command, user: u32, group: u32, groups: &[u32]) {
    let user = Uid::from_raw(user);
    let group = Gid::from_raw(group);
    let groups: Vec<Gid> = groups.iter().copied().map(Gid::from_raw).collect();
    let hook = move || {
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_res_gid(group, group, group)?;
        rustix::thread::set_thread_res_uid(user, user, user)?;
        Ok(())
    };
    // SAFETY: the hook makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) };
}

/// Sends any signal, even a real-time one, to a process group.
pub fn signal_group(group: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes two integers, and touches no memory of ours.
    if unsafe { libc::killpg(group.as_raw_pid(), signal) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Lets a child use the CPU, and the disk, only when nothing else wants them.
///
/// If the kernel refuses, the child runs at its normal priority.
pub fn make_idle(child: &Child) {
    // SAFETY: a `sched_param` holds only integers, so all zeroes is a valid one.
    let parameters: libc::sched_param = unsafe { std::mem::zeroed() };
    let pid = child.id().cast_signed();
    // SAFETY: `parameters` outlives the call, which only reads it.
    unsafe { libc::sched_setscheduler(pid, libc::SCHED_IDLE, &raw const parameters) };
}

/// Lets this process outlast the signals with which a service manager stops all processes at once.
pub fn outlast_stop_signals() -> io::Result<()> {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    Ok(())
}

/// Moves the calling thread, and no other, into a mount namespace and to the root folder of that.
pub fn enter_mount_namespace(namespace: &File) -> io::Result<()> {
    // SAFETY: the thread gets a root and a working folder of its own, and still shares descriptors.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
    let kind = Some(LinkNameSpaceType::Mount);
    Ok(rustix::thread::move_into_link_name_space(
        namespace.as_fd(),
        kind,
    )?)
}

/// The process that listens on the socket that a stream is connected to.
pub struct Peer {
    /// `None` if it lies outside our PID namespace.
    pub pid: Option<Pid>,
    pub user: (u32, u32),
}

pub fn peer_of(stream: &UnixStream) -> io::Result<Peer> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut length = PEER_BYTES;
    // SAFETY: `peer` has that length, and both outlive the call.
    let status = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &raw mut length,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Peer {
        pid: Pid::from_raw(peer.pid),
        user: (peer.uid, peer.gid),
    })
}

/// Takes the supplementary groups of a user, such as `kvm`.
///
/// If the user has no name, or its groups cannot be set, this process keeps those that it has.
pub fn join_groups_of(user: u32, group: u32) {
    if let Some(name) = user_name(user) {
        // SAFETY: `name` ends with a NUL, and outlives the call.
        unsafe { libc::initgroups(name.as_ptr(), group) };
    }
}

fn user_name(user: u32) -> Option<CString> {
    let mut strings = vec![0; MIN_USER_ENTRY_BYTES];
    loop {
        let mut entry = MaybeUninit::<libc::passwd>::uninit();
        let mut found = std::ptr::null_mut();
        // SAFETY: all three pointers are to memory of ours that outlives the call, and the length
        // is that of `strings`.
        let error = unsafe {
            libc::getpwuid_r(
                user,
                entry.as_mut_ptr(),
                strings.as_mut_ptr(),
                strings.len(),
                &raw mut found,
            )
        };
        if error == libc::ERANGE && strings.len() < MAX_USER_ENTRY_BYTES {
            strings.resize(strings.len() * 2, 0);
            continue;
        }
        if error != 0 || found.is_null() {
            return None;
        }
        // SAFETY: the call has filled `entry`, whose name is a C string within `strings`.
        let name = unsafe { CStr::from_ptr(entry.assume_init().pw_name) };
        return Some(name.to_owned());
    }
}

/// From inside a guest, connects to a vsock port of its host.
pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock_socket()?;
    let address = vsock_address(libc::VMADDR_CID_HOST, port);
    let pointer = (&raw const address).cast();
    // SAFETY: `address` has that length, and outlives the call, which only reads it.
    if unsafe { libc::connect(socket.as_raw_fd(), pointer, VSOCK_ADDRESS_BYTES) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(socket)
}

/// From inside a guest, listens on a vsock port of its own.
pub fn listen_for_host(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock_socket()?;
    let address = vsock_address(libc::VMADDR_CID_ANY, port);
    let pointer = (&raw const address).cast();
    // SAFETY: `address` has that length, and outlives the call, which only reads it.
    if unsafe { libc::bind(socket.as_raw_fd(), pointer, VSOCK_ADDRESS_BYTES) } != 0 {
        return Err(io::Error::last_os_error());
    }
    rustix::net::listen(&socket, VSOCK_BACKLOG)?;
    Ok(socket)
}

fn vsock_socket() -> rustix::io::Result<OwnedFd> {
    rustix::net::socket_with(
        AddressFamily::VSOCK,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )
}

fn vsock_address(context_id: u32, port: u32) -> libc::sockaddr_vm {
    libc::sockaddr_vm {
        svm_family: AddressFamily::VSOCK.as_raw(),
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: context_id,
        svm_zero: [0; 4],
    }
}

/// Mixes `seed` into the kernel's entropy, and has its generator take a new key at once.
pub fn reseed(seed: &[u8]) -> io::Result<()> {
    const RNDRESEEDCRNG: Opcode = rustix::ioctl::opcode::none(b'R', 7);

    let mut random = File::options().write(true).open("/dev/urandom")?;
    random.write_all(seed)?;
    // SAFETY: this request takes no argument, and touches no memory of ours.
    unsafe { rustix::ioctl::ioctl(&random, NoArg::<RNDRESEEDCRNG>::new()) }?;
    Ok(())
}

/// Grows a mounted ext4 filesystem to this many of its blocks. `folder` is any folder in it.
pub fn grow_ext4(folder: &File, blocks: u64) -> io::Result<()> {
    const EXT4_IOC_RESIZE_FS: Opcode = rustix::ioctl::opcode::write::<u64>(b'f', 16);

    // SAFETY: this request reads one 64-bit number, and writes no memory of ours.
    unsafe { rustix::ioctl::ioctl(folder, Setter::<EXT4_IOC_RESIZE_FS, u64>::new(blocks)) }?;
    Ok(())
}

/// Writes out the filesystem that has `file`, leaves it clean, and makes all writes to it wait.
pub fn freeze_filesystem(file: &File) -> rustix::io::Result<()> {
    const FIFREEZE: Opcode = rustix::ioctl::opcode::read_write::<libc::c_int>(b'X', 119);
    // SAFETY: despite its number, this request ignores its argument, and touches no memory of ours.
    unsafe { rustix::ioctl::ioctl(file, NoArg::<FIFREEZE>::new()) }
}

pub fn thaw_filesystem(file: &File) -> rustix::io::Result<()> {
    const FITHAW: Opcode = rustix::ioctl::opcode::read_write::<libc::c_int>(b'X', 120);
    // SAFETY: despite its number, this request ignores its argument, and touches no memory of ours.
    unsafe { rustix::ioctl::ioctl(file, NoArg::<FITHAW>::new()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_its_id_unless_it_has_no_entry() {
        assert_eq!(user_name(0).as_deref(), Some(c"root"));
        assert_eq!(user_name(u32::MAX - 2), None);
    }
}
