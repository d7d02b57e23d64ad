//! The inside of a `run`: this same binary, as the guest's init.
//!
//! It tells the host that the guest is up, runs a command on the disk, and leaves the filesystem clean before
//! it reports the exit status. A resume may bring another command, which takes the place of the first.

mod command;
mod connection;
pub mod protocol;
mod session;
mod system;

use std::fs::File;
use std::io;

use self::connection::Listener;
use self::protocol::Frame;
use self::session::Session;

/// The script that the kernel runs first.
pub const INIT_SCRIPT: &str = include_str!("init.sh");
/// The kernel parameter that makes the guest use vsock, and not a virtio serial port.
pub const USE_VSOCK: &str = "SNAPBLK_VSOCK";

/// Whether this process is a guest's init.
pub fn is_init() -> bool {
    std::process::id() == 1 && std::env::args_os().skip(1).eq(["guest-init"])
}

pub fn init() -> ! {
    let Err(error) = connection::connect().and_then(|(host, listener)| serve(host, &listener));
    eprintln!(
        "snapblk: cannot reach the host ({error}); the kernel needs virtio vsock and console drivers"
    );
    let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    std::process::exit(1)
}

/// The host ends the VM once it has read the exit status.
fn serve(mut host: File, listener: &Listener) -> io::Result<std::convert::Infallible> {
    Frame::Hello.write(&mut host)?;
    let session = Session::default();
    loop {
        match Frame::read(&mut host) {
            Ok(Frame::Greet(greeting)) => session.greet(&greeting, host.try_clone()?),
            Ok(Frame::Park) if session.is_ending() => {}
            Ok(Frame::Park) | Err(_) => {
                session.park();
                drop(host);
                host = listener.accept();
            }
            Ok(frame) => session.obey(frame),
        }
    }
}
