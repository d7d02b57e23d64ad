//! Waits for the next thing that the keeper must deal with.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::Keeper;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// SIGTERM or SIGINT.
    Stop,
    /// SIGHUP.
    Upgrade,
    VmmMessage,
    /// The VMM has hung up while its last message is unanswered.
    VmmGone,
    WorkerAnswer,
    WorkerNotice,
    VacancyEnded,
    Client,
    Connection,
    /// It is time to try something again.
    Deadline,
}

/// Sockets that get a byte for each signal.
pub struct Signals {
    stop: UnixStream,
    upgrade: UnixStream,
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        let pipe = |signals: &[i32]| {
            let (reader, writer) = UnixStream::pair()?;
            signals.iter().try_for_each(|&signal| {
                signal_hook::low_level::pipe::register(signal, writer.try_clone()?).map(drop)
            })?;
            io::Result::Ok(reader)
        };
        Ok(Self {
            stop: pipe(&[SIGTERM, SIGINT])?,
            upgrade: pipe(&[SIGHUP])?,
        })
    }
}

impl Keeper {
    /// Of several at once, the first in the order of [`Event`].
    pub(super) fn next_event(&self) -> io::Result<Event> {
        let mut sources = vec![
            (Event::Stop, self.signals.stop.as_fd()),
            (Event::Upgrade, self.signals.upgrade.as_fd()),
        ];
        if let Some(attachment) = &self.attachment {
            let session = &attachment.session;
            sources.push((
                if session.is_waiting() {
                    Event::VmmGone
                } else {
                    Event::VmmMessage
                },
                session.vmm(),
            ));
            sources.extend(
                session
                    .awaited()
                    .map(|socket| (Event::WorkerAnswer, socket)),
            );
        }
        sources.extend(
            self.worker()
                .map(|worker| (Event::WorkerNotice, worker.channel.as_fd())),
        );
        sources.extend(
            self.vacancy
                .iter()
                .map(|client| (Event::VacancyEnded, client.as_fd())),
        );
        sources.push((Event::Client, self.control.listener.as_fd()));
        if self.attachment.is_none() && self.vacancy.is_none() {
            sources.push((Event::Connection, self.socket.listener.as_fd()));
        }
        let interest = |event| {
            if event == Event::VmmGone {
                PollFlags::RDHUP
            } else {
                PollFlags::IN
            }
        };
        let mut polled: Vec<_> = sources
            .iter()
            .map(|(event, socket)| PollFd::new(socket, interest(*event)))
            .collect();
        loop {
            let wait = self
                .deadline()
                .map(|due| due.saturating_duration_since(Instant::now()));
            if wait == Some(Duration::ZERO) {
                return Ok(Event::Deadline);
            }
            let timeout = wait.and_then(|wait| Timespec::try_from(wait).ok());
            match rustix::event::poll(&mut polled, timeout.as_ref()) {
                Ok(_) => {}
                // Neither lasts, and the guest does not outlive the keeper.
                Err(Errno::INTR | Errno::NOMEM) => continue,
                Err(errno) => return Err(errno.into()),
            }
            let Some(ready) = polled
                .iter()
                .position(|socket| !socket.revents().is_empty())
            else {
                continue;
            };
            match sources[ready].0 {
                Event::Stop => (&self.signals.stop).read_exact(&mut [0])?,
                Event::Upgrade => (&self.signals.upgrade).read_exact(&mut [0])?,
                _ => {}
            }
            return Ok(sources[ready].0);
        }
    }
}
