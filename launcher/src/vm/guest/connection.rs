//! The guest's end of the connection to the host. A suspend breaks it, and a resume makes a new one.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustix::net::SocketFlags;

use super::protocol::{Frame, OUTPUT_WINDOW, USE_VSOCK, VSOCK_PORT};
use super::sender::FrameSender;
use crate::sys;

const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A serial port appears a moment after its driver has loaded. These allow it ten seconds.
const SERIAL_PORT_ATTEMPTS: u32 = 2000;
const SERIAL_PORT_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Sends frames to the host on behalf of one command. Each of that command's threads has a clone.
#[derive(Clone, Default)]
pub struct HostWriter {
    shared: Arc<Shared>,
    /// The number of the command that this handle belongs to.
    command: u32,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// `None` from a suspend until the next greeting.
    host: Option<FrameSender>,
    /// How many more frames of output the host has room for, if it counts them. One that does can
    /// always read the connection, so a slow console holds up no stream.
    output_credits: Option<usize>,
    /// The number of the only command whose frames are sent.
    current_command: u32,
}

impl HostWriter {
    /// Waits while there is no connection. Once a later command has started, the frame is dropped.
    pub fn send(&self, frame: &Frame) {
        let is_output = matches!(frame, Frame::Output(_) | Frame::Errors(_));
        let mut state = self.state();
        while state.current_command == self.command {
            let must_wait = is_output && state.output_credits == Some(0);
            let Some(host) = state.host.as_ref().filter(|_| !must_wait) else {
                state = self.shared.changed.wait(state).expect("no sender panics");
                continue;
            };
            if host.send(frame) {
                if is_output && let Some(credits) = &mut state.output_credits {
                    *credits -= 1;
                }
                return;
            }
            state.host = None;
        }
    }

    /// Lets one more frame of output be sent.
    pub fn output_taken(&self) {
        if let Some(credits) = &mut self.state().output_credits {
            *credits += 1;
        }
        self.shared.changed.notify_all();
    }

    /// Makes this handle that of a new command. From now on, its earlier clones send nothing.
    pub fn switch_to_next_command(&mut self) {
        self.command += 1;
        self.state().current_command = self.command;
        self.shared.changed.notify_all();
    }

    /// Lets the waiting senders go on, on a connection whose greeting has been answered.
    pub fn reconnect(&self, host: FrameSender, counts_output: bool) {
        let mut state = self.state();
        state.host = Some(host);
        state.output_credits = counts_output.then_some(OUTPUT_WINDOW);
        self.shared.changed.notify_all();
    }

    /// Ends the connection between two frames, so that none is lost.
    pub fn park(&self) {
        let mut state = self.state();
        if let Some(host) = state.host.take() {
            host.end_with(&Frame::Parked);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().expect("no sender panics")
    }
}

/// Where each connection after the first arrives.
pub struct Listener {
    /// `None` on a serial port, which has only one connection.
    vsock: Option<OwnedFd>,
}

impl Listener {
    /// On a serial port this never returns: the host has gone, and the VM is about to end.
    pub fn accept(&self) -> File {
        loop {
            if let Some(socket) = &self.vsock
                && let Ok(host) = rustix::net::accept_with(socket, SocketFlags::CLOEXEC)
            {
                return host.into();
            }
            thread::sleep(ACCEPT_RETRY_INTERVAL);
        }
    }
}

/// Makes the first connection: over vsock under Firecracker, and a virtio serial port under QEMU.
pub fn connect() -> io::Result<(File, Listener)> {
    // The kernel passes a parameter that it does not know to init, as a variable.
    if std::env::var_os(USE_VSOCK).is_none() {
        return Ok((open_serial_port()?, Listener { vsock: None }));
    }
    let listener = Listener {
        vsock: Some(sys::listen_for_host(VSOCK_PORT)?),
    };
    let host = sys::connect_to_host(VSOCK_PORT)?;
    Ok((host.into(), listener))
}

fn open_serial_port() -> io::Result<File> {
    for _ in 0..SERIAL_PORT_ATTEMPTS {
        let first_port = fs::read_dir("/sys/class/virtio-ports")?.flatten().next();
        if let Some(port) = first_port {
            let device = Path::new("/dev").join(port.file_name());
            if let Ok(host) = File::options().read(true).write(true).open(device) {
                return Ok(host);
            }
        }
        thread::sleep(SERIAL_PORT_POLL_INTERVAL);
    }
    Err(io::ErrorKind::TimedOut.into())
}
