//! Waits for the first of several sockets and signals, for the main loops of a keeper and a mount.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// The pause after a connection could not be accepted. It is still waiting, so without a pause the
/// loop would spin.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Descriptors to wait for, each with the event that it stands for.
pub struct WaitSet<'a, Event> {
    events: Vec<Event>,
    descriptors: Vec<PollFd<'a>>,
}

impl<'a, Event: Copy> WaitSet<'a, Event> {
    pub fn new() -> Self {
        Self {
            events: Vec::new(),
            descriptors: Vec::new(),
        }
    }

    /// Reports `event` when the descriptor has input, or its peer has hung up.
    pub fn on_input(&mut self, descriptor: BorrowedFd<'a>, event: Event) {
        self.add(descriptor, PollFlags::IN, event);
    }

    /// Reports `event` when the socket's peer has hung up, and ignores its input.
    pub fn on_hang_up(&mut self, socket: BorrowedFd<'a>, event: Event) {
        self.add(socket, PollFlags::RDHUP, event);
    }

    /// Returns the next event, or `None` once the deadline has passed. Of several events at once, it
    /// returns the one that was added first.
    pub fn wait(mut self, deadline: Option<Instant>) -> io::Result<Option<Event>> {
        loop {
            let time_left = deadline.map(|due| due.saturating_duration_since(Instant::now()));
            if time_left == Some(Duration::ZERO) {
                return Ok(None);
            }

            let timeout = time_left.and_then(|left| Timespec::try_from(left).ok());
            match rustix::event::poll(&mut self.descriptors, timeout.as_ref()) {
                Ok(_) => {}
                // Both errors pass, and a guest would not survive the end of its server.
                Err(Errno::INTR | Errno::NOMEM) => continue,
                Err(errno) => return Err(errno.into()),
            }

            for (descriptor, &event) in self.descriptors.iter().zip(&self.events) {
                if !descriptor.revents().is_empty() {
                    return Ok(Some(event));
                }
            }
        }
    }

    fn add(&mut self, descriptor: BorrowedFd<'a>, flags: PollFlags, event: Event) {
        self.events.push(event);
        self.descriptors
            .push(PollFd::from_borrowed_fd(descriptor, flags));
    }
}

/// A socket that receives one byte for each signal.
pub struct SignalPipe {
    reader: UnixStream,
}

impl SignalPipe {
    /// Catches these signals from now on.
    pub fn new(signals: &[i32]) -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        for &signal in signals {
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        Ok(Self { reader })
    }

    /// Takes one signal out of the pipe. It blocks if there is none.
    pub fn take_signal(&self) -> io::Result<()> {
        (&self.reader).read_exact(&mut [0])
    }
}

impl AsFd for SignalPipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
