//! The owner's end of the control socket.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use serde::Serialize;
use snapblk_cache::Result;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::socket::Socket;

use super::protocol::Request;
use crate::throttle::Throttle;
use crate::wait::ACCEPT_RETRY_DELAY;

/// How long a command that has connected may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// What `epoll` calls the listener, and the connection that is being watched.
const LISTENER: u64 = 0;
const WATCHED: u64 = 1;

/// What has come in from a command.
pub enum Incoming {
    /// A command has connected.
    New(Client, Request),
    /// The command that was being watched has sent another request, or has gone.
    Watched(Client, Option<Request>),
}

/// The socket on which commands connect, and one connection that is watched for a second request.
///
/// One descriptor stands for both, so that a front end need not know of the second.
pub struct ControlSocket {
    socket: Socket,
    watched: Option<Client>,
    epoll: OwnedFd,
    log: Throttle,
}

impl ControlSocket {
    pub fn bind(path: &Path) -> Result<Self> {
        let socket = Socket::bind(path)?;
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let key = EventData::new_u64(LISTENER);
        epoll::add(&epoll, &socket.listener, key, EventFlags::IN)?;
        Ok(Self {
            socket,
            watched: None,
            epoll,
            log: Throttle::default(),
        })
    }

    /// Takes the next request. Returns `None` if there is nothing to answer: a command that
    /// misbehaves must not stop the disk from being served.
    pub fn receive(&mut self) -> Option<Incoming> {
        let mut space = [MaybeUninit::uninit(); 2];
        let no_wait = Timespec::default();
        // After a failure the descriptor is still readable, so the caller comes back.
        let (ready, _) = epoll::wait(&self.epoll, &mut space, Some(&no_wait)).ok()?;
        if ready.is_empty() {
            return None;
        }

        if ready.iter().any(|event| { event.data }.u64() == WATCHED) {
            let client = self.take_watched()?;
            let request = client.channel.receive().unwrap_or(None);
            return Some(Incoming::Watched(client, request));
        }
        let (client, request) = self.accept()?;
        Some(Incoming::New(client, request))
    }

    /// Watches this command's connection, and ends any other that was being watched.
    pub fn watch(&mut self, client: Client) -> io::Result<()> {
        self.take_watched();
        let key = EventData::new_u64(WATCHED);
        epoll::add(&self.epoll, &client, key, EventFlags::IN)?;
        self.watched = Some(client);
        Ok(())
    }

    pub fn watched(&self) -> Option<&Client> {
        self.watched.as_ref()
    }

    pub fn take_watched(&mut self) -> Option<Client> {
        let client = self.watched.take()?;
        // This fails only for a descriptor that was never added.
        let _ = epoll::delete(&self.epoll, &client);
        Some(client)
    }

    fn accept(&mut self) -> Option<(Client, Request)> {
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
        self.epoll.as_fd()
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
        rustix::net::shutdown(&control.socket.listener, Shutdown::Both).unwrap();

        let started = Instant::now();
        for _ in 0..4 {
            assert!(control.receive().is_none());
        }
        assert!(started.elapsed() >= 4 * ACCEPT_RETRY_DELAY);
    }
}
