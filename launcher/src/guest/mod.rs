//! The inside of a `run`: this same binary, as the guest's init.
//!
//! It tells the host that the guest is up, runs one command on the disk, and leaves the filesystem
//! clean before it reports the exit status.

mod command;
pub mod protocol;
mod system;

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use snapblk_cache::{Context, Result};

use self::protocol::{Frame, VSOCK_PORT};

/// The script that the kernel runs first.
pub const INIT_SCRIPT: &str = include_str!("init.sh");
/// The kernel parameter that makes the guest use vsock, and not a virtio serial port.
pub const USE_VSOCK: &str = "SNAPBLK_VSOCK";

/// The sending half of the connection, which several threads share.
#[derive(Clone)]
struct ToHost(Arc<Mutex<File>>);

impl ToHost {
    /// If the host has gone, the VM is about to.
    fn send(&self, frame: &Frame) {
        let _ = self.0.lock().map(|mut host| frame.write(&mut *host));
    }
}

/// Whether this process is a guest's init.
pub fn is_init() -> bool {
    std::process::id() == 1 && std::env::args_os().skip(1).eq(["guest-init"])
}

pub fn init() -> ! {
    match connect().and_then(|host| Ok((ToHost(Arc::new(Mutex::new(host.try_clone()?))), host))) {
        Ok((to_host, from_host)) => {
            to_host.send(&Frame::Hello);
            to_host.send(
                &serve(from_host, &to_host).map_or_else(|error| Frame::Failed(error.message), Frame::Exit),
            );
            // The host ends the VM once it has read that.
            loop {
                std::thread::park();
            }
        }
        Err(error) => {
            eprintln!(
                "snapblk: cannot reach the host ({error}); the kernel needs virtio vsock and console drivers"
            );
            let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
            std::process::exit(1)
        }
    }
}

fn connect() -> io::Result<File> {
    if std::env::var_os(USE_VSOCK).is_some() {
        return crate::sys::connect_to_host(VSOCK_PORT).map(File::from);
    }
    // The port appears a moment after its driver has loaded.
    for _ in 0..2000 {
        let port = std::fs::read_dir("/sys/class/virtio-ports")?.flatten().next();
        let opened = port.map(|port| {
            File::options().read(true).write(true).open(std::path::Path::new("/dev").join(port.file_name()))
        });
        if let Some(Ok(port)) = opened {
            return Ok(port);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn serve(mut from_host: File, to_host: &ToHost) -> Result<u8> {
    let mut window = (24, 80);
    let start = loop {
        match Frame::read(&mut from_host)? {
            Frame::Start(start) => break start,
            Frame::Resize(rows, columns) => window = (rows, columns),
            _ => {}
        }
    };
    let status = system::enter(&start).and_then(|()| command::run(&start, window, from_host, to_host));
    let left = system::leave().context(|| "cannot leave the filesystem clean");
    status.and_then(|status| left.map(|()| status))
}
