//! The socket for VMMs, and the connections to it that are not being served.
//!
//! A connection counts as a VMM's only once it has sent something, so a health check neither starts nor ends a session.
//! While a VMM is attached, any other connection is closed, since its VMM would hang if it got no answer.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::RecvFlags;
use snapblk_cache::ipc::socket::Socket;

/// Beyond this many silent connections, the oldest is closed.
const MAX_SILENT: usize = 16;
/// A VMM may connect just before its predecessor has gone, so it is refused only after this long.
const HANDOVER_TIME: Duration = Duration::from_millis(500);

pub struct Acceptor {
    socket: Socket,
    /// The connections that have sent nothing yet, oldest first.
    silent: VecDeque<UnixStream>,
    backlog: Backlog,
}

/// The connections that wait behind the attached VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backlog {
    Empty,
    WaitingUntil(Instant),
    /// Each is closed in its turn. The keeper looks at its VMM first each time, so none is closed once that has left.
    Overdue,
}

impl Acceptor {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            silent: VecDeque::new(),
            backlog: Backlog::Empty,
        }
    }

    pub fn path(&self) -> Option<&Path> {
        self.socket.path()
    }

    /// What to watch for a new connection, unless one is known to wait.
    pub fn listener(&self) -> Option<BorrowedFd<'_>> {
        let listener = self.socket.listener.as_fd();
        self.deadline().is_none().then_some(listener)
    }

    /// What to watch for a first message, in the order that [`Self::take_if_vmm`] counts in.
    pub fn silent_connections(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.silent.iter().map(AsFd::as_fd)
    }

    pub fn accept(&mut self) -> io::Result<()> {
        let (connection, _) = self.socket.listener.accept()?;
        if self.silent.len() == MAX_SILENT {
            self.silent.pop_front();
        }
        self.silent.push_back(connection);
        Ok(())
    }

    /// Takes a silent connection that has become readable. Returns `None` if it has only ended.
    pub fn take_if_vmm(&mut self, position: usize) -> Option<UnixStream> {
        let connection = self.silent.remove(position)?;
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        let (bytes, _) = rustix::net::recv(&connection, &mut [0; 1], flags).ok()?;
        if bytes == 0 {
            return None;
        }
        self.silent.clear();
        Some(connection)
    }

    /// Deals with a connection that waits behind the attached VMM.
    pub fn refuse(&mut self, now: Instant) -> io::Result<()> {
        if self.backlog != Backlog::Overdue {
            self.backlog = Backlog::WaitingUntil(now + HANDOVER_TIME);
            return Ok(());
        }
        self.socket.listener.accept()?;
        tracing::debug!("closed a second connection, since a VMM is attached");

        let mut listener = [PollFd::new(&self.socket.listener, PollFlags::IN)];
        let no_wait = Timespec::default();
        if rustix::event::poll(&mut listener, Some(&no_wait))? == 0 {
            self.backlog = Backlog::Empty;
        }
        Ok(())
    }

    /// Call this when the VMM has left, so that the connection which waits is served.
    pub fn stop_refusing(&mut self) {
        self.backlog = Backlog::Empty;
    }

    /// When [`Self::note_time`] must next be called.
    pub fn deadline(&self) -> Option<Instant> {
        match self.backlog {
            Backlog::WaitingUntil(deadline) => Some(deadline),
            Backlog::Empty | Backlog::Overdue => None,
        }
    }

    pub fn note_time(&mut self, now: Instant) {
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.backlog = Backlog::Overdue;
        }
    }
}
