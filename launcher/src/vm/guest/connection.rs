//! The guest's end of the connection to the host, which a suspend breaks and a resume makes anew.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use rustix::net::SocketFlags;

use super::USE_VSOCK;
use super::protocol::{Frame, VSOCK_PORT};

#[derive(Default)]
struct State {
    /// `None` from a suspend until the next greeting.
    host: Option<File>,
    /// The number of the command that the host listens to.
    command: u32,
}

/// The sending half, as one command's threads share it.
#[derive(Clone, Default)]
pub struct ToHost {
    shared: Arc<(Mutex<State>, Condvar)>,
    command: u32,
}

impl ToHost {
    /// Waits while there is no host. Once a later command has started, the frame is dropped.
    pub fn send(&self, frame: &Frame) {
        let mut state = self.state();
        while state.command == self.command {
            match &mut state.host {
                Some(host) => match frame.write(host) {
                    Ok(()) => return,
                    Err(_) => state.host = None,
                },
                None => state = self.shared.1.wait(state).expect("no sender panics"),
            }
        }
    }

    /// Turns the host's ear to a new command, for which this handle then speaks.
    pub fn turn_to_next_command(&mut self) {
        self.command += 1;
        self.state().command = self.command;
        self.shared.1.notify_all();
    }

    /// Sends `first` on a new connection, and then lets everyone else go on.
    pub fn open(&self, mut host: File, first: &Frame) {
        self.state().host = first.write(&mut host).is_ok().then_some(host);
        self.shared.1.notify_all();
    }

    /// Ends the connection between two frames, so that none is lost.
    pub fn park(&self) {
        self.state()
            .host
            .take()
            .map(|mut host| Frame::Parked.write(&mut host));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.0.lock().expect("no sender panics")
    }
}

/// Where each connection after the first arrives.
pub struct Listener(Option<OwnedFd>);

impl Listener {
    /// Never returns if the VM cannot be suspended: then the host has gone, and the VM is about to.
    pub fn accept(&self) -> File {
        loop {
            match self
                .0
                .as_ref()
                .map(|socket| rustix::net::accept_with(socket, SocketFlags::CLOEXEC))
            {
                Some(Ok(host)) => return host.into(),
                _ => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }
}

/// Makes the first connection.
pub fn connect() -> io::Result<(File, Listener)> {
    if std::env::var_os(USE_VSOCK).is_some() {
        let listener = Listener(Some(crate::sys::listen_for_host(VSOCK_PORT)?));
        return Ok((crate::sys::connect_to_host(VSOCK_PORT)?.into(), listener));
    }
    // The port appears a moment after its driver has loaded.
    for _ in 0..2000 {
        let port = std::fs::read_dir("/sys/class/virtio-ports")?
            .flatten()
            .next();
        let opened = port.map(|port| {
            File::options()
                .read(true)
                .write(true)
                .open(std::path::Path::new("/dev").join(port.file_name()))
        });
        if let Some(Ok(port)) = opened {
            return Ok((port, Listener(None)));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Err(io::ErrorKind::TimedOut.into())
}
