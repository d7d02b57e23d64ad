//! The owner's end of the control socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use snapblk_cache::Result;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::socket::Socket;

use super::protocol::Request;
use crate::throttle::Throttle;
use crate::wait::ACCEPT_RETRY_DELAY;

/// How long a command that has connected may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// The socket on which commands connect.
pub struct ControlSocket {
    socket: Socket,
    log: Throttle,
}

impl ControlSocket {
    pub fn bind(path: &Path) -> Result<Self> {
        Ok(Self {
            socket: Socket::bind(path)?,
            log: Throttle::default(),
        })
    }

    /// Accepts a command, and reads its request. Returns `None` if there is nothing to answer: a
    /// command that misbehaves must not stop the disk from being served.
    pub fn accept(&mut self) -> Option<(Client, Request)> {
        let stream = match self.socket.listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) => {
                self.log.warn(format_args!(
                    "cannot accept a command's connection: {error}"
                ));
                std::thread::sleep(ACCEPT_RETRY_DELAY);
                return None;
            }
        };

        // The timeout only guards against a command that hangs, so a request is read without it too.
        let _ = stream.set_read_timeout(Some(REQUEST_TIMEOUT));
        let client = Client {
            channel: Channel(stream),
        };

        match client.channel.receive() {
            Ok(Some(request)) => Some((client, request)),
            Ok(None) => None,
            Err(error) => {
                client.answer::<()>(&Err(error.into()));
                None
            }
        }
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.listener.as_fd()
    }
}

/// A command that waits for its answer.
pub struct Client {
    channel: Channel,
}

impl Client {
    /// Sends the answer, and ends the connection.
    pub fn answer<T: Serialize>(self, result: &Result<T>) {
        // A command that has gone needs no answer.
        let _ = self.try_answer(result);
    }

    /// Sends the answer, and keeps the connection.
    pub fn try_answer<T: Serialize>(&self, result: &Result<T>) -> io::Result<()> {
        self.channel.send(result)
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use rustix::net::Shutdown;

    use super::*;

    #[test]
    fn a_failed_accept_pauses_so_that_the_main_loop_cannot_spin() {
        let folder = tempfile::tempdir().unwrap();
        let mut control = ControlSocket::bind(&folder.path().join("socket")).unwrap();
        // As when descriptors run out, the socket now stays readable and every accept fails.
        rustix::net::shutdown(&control, Shutdown::Both).unwrap();

        let started = Instant::now();
        for _ in 0..4 {
            assert!(control.accept().is_none());
        }
        assert!(started.elapsed() >= 4 * ACCEPT_RETRY_DELAY);
    }
}
