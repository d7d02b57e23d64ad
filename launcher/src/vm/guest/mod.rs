//! The init of a VM that `run` has booted, which is this same binary.
//!
//! It tells the host that the guest is up, runs a command on the disk, and leaves the filesystem
//! clean before it reports the exit status. A resume may bring another command, which then takes
//! the place of the first. Meanwhile it does the tasks of other commands, such as `exec`.

mod children;
mod command;
mod connection;
mod container;
pub mod copy;
mod exec;
mod freeze;
mod growth;
mod hosts;
mod output;
pub mod protocol;
pub mod sender;
mod session;
pub mod streams;
mod system;
mod tasks;
mod user;
mod volumes;

use std::convert::Infallible;
use std::io;

use rustix::system::RebootCommand;

use self::protocol::Frame;
use self::sender::FrameSender;
use self::session::Session;

/// The script that the kernel runs first. It ends by running this binary as `guest-init`.
pub const INIT_SCRIPT: &str = include_str!("init.sh");

/// Whether this process is a guest's init.
pub fn is_init() -> bool {
    std::process::id() == 1 && std::env::args_os().skip(1).eq(["guest-init"])
}

/// Serves the host, which ends the VM once it has read the command's exit status.
pub fn init() -> ! {
    let Err(error) = serve_host();
    eprintln!(
        "snapblk: cannot reach the host ({error}); \
         the kernel needs virtio vsock and console drivers"
    );
    // The VMM exits when its guest reboots. If this fails, init's exit makes the kernel panic,
    // which reboots too.
    let _ = rustix::system::reboot(RebootCommand::Restart);
    std::process::exit(1)
}

fn serve_host() -> io::Result<Infallible> {
    let (mut host, listener) = connection::connect()?;
    Frame::Hello.write(&mut host)?;

    let session = Session::new();
    loop {
        match Frame::read(&mut host) {
            Ok(Frame::Greet(greeting) | Frame::GreetWithLimits(greeting)) => {
                session.greet(&greeting, &FrameSender::new(host.try_clone()?));
            }
            // This goes unanswered, so that the host reads the exit status and takes no snapshot.
            Ok(Frame::Park) if session.is_ending() => {}
            Ok(Frame::Park) | Err(_) => {
                session.park();
                drop(host);
                host = listener.accept();
            }
            Ok(frame) => session.handle(frame),
        }
    }
}
