//! Connects to the guest's init through Firecracker's vsock device.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

use snapblk_cache::ipc::socket;

use crate::vm::guest::protocol::VSOCK_PORT;

const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// `vsock` is the host's end of the device. This keeps trying for as long as Firecracker lives.
pub fn connect_to_guest(vsock: &Path) -> io::Result<UnixStream> {
    loop {
        let Some(stream) = socket::connect(vsock)? else {
            return Err(io::ErrorKind::NotConnected.into());
        };
        if request_guest_port(&stream).is_ok_and(|answer| answer.starts_with("OK ")) {
            return Ok(stream);
        }
        thread::sleep(CONNECT_RETRY_INTERVAL);
    }
}

/// Asks Firecracker to forward a connection to the port of the guest's init. Returns its answer.
fn request_guest_port(mut stream: &UnixStream) -> io::Result<String> {
    stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes())?;
    // The guest says nothing until it is greeted, so the buffer takes no more than this line.
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer)?;
    Ok(answer)
}
