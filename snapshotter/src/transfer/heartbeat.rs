//! The process that renews the leases of all of a root's servers in one store, with the same few requests for any number.
//!
//! It keeps nothing that matters. If it dies, its servers start another, and each writes a new epoch that names that.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use snapblk_cache::host::process::raise_open_file_limit;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::heartbeat_protocol::{FromHeartbeat, Join, Present, Written};
use snapblk_cache::model::id::HeartbeatId;
use snapblk_cache::model::lease::{Length, Member};
use snapblk_cache::{Code, Result};

use super::work::Work;
use crate::repository::heartbeats::{self, Beat, Findings};

/// How long a server that has connected may take to join.
const JOIN_TIMEOUT: Duration = Duration::from_secs(1);
/// However short the leases, a beat gets this long before another is tried.
const MIN_BEAT_TIMEOUT: Duration = Duration::from_secs(2);
/// A timeout of zero would mean none.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(1);

struct Server {
    channel: Channel,
    number: u64,
    length: Length,
}

struct Heartbeat<'a> {
    work: &'a Work<'a>,
    id: HeartbeatId,
    listener: UnixListener,
    servers: Vec<Server>,
    last_member: u64,
    last_beat: u64,
}

/// Beats until no server is left. The first has connected already.
pub fn run(work: &Work<'_>, listener: UnixListener) -> Result<()> {
    raise_open_file_limit();
    listener.set_nonblocking(true)?;
    let id = HeartbeatId::random();
    let heartbeat = Heartbeat {
        work,
        id,
        listener,
        servers: Vec::new(),
        last_member: 0,
        last_beat: 0,
    };
    // This closes the listener, so that the next server starts another heartbeat and need not wait for us.
    heartbeat.serve()?;
    heartbeats::delete(&*work.store()?, id)
}

impl Heartbeat<'_> {
    fn serve(mut self) -> io::Result<()> {
        loop {
            self.admit_servers();
            let Some(period) = self.period() else {
                return Ok(());
            };
            let began = Instant::now();
            self.call_roll(began + period / 2);
            if !self.servers.is_empty() {
                let findings = self.beat(period.max(MIN_BEAT_TIMEOUT));
                self.tell_servers(&findings);
            }
            self.wait(began + period)?;
        }
    }

    /// The shortest lease sets the pace for all.
    fn period(&self) -> Option<Duration> {
        let shortest = self.servers.iter().map(|server| server.length).min()?;
        Some(shortest.renewal_period())
    }

    fn admit_servers(&mut self) {
        while let Ok((stream, _)) = self.listener.accept() {
            let channel = Channel(stream);
            let joined = channel
                .0
                .set_read_timeout(Some(JOIN_TIMEOUT))
                .and_then(|()| channel.receive());
            if let Ok(Some(Join { length })) = joined {
                self.last_member += 1;
                self.servers.push(Server {
                    channel,
                    number: self.last_member,
                    length,
                });
            }
        }
    }

    /// Hangs up on each server that has not answered by the deadline, so that no frozen one keeps its lease.
    fn call_roll(&mut self, deadline: Instant) {
        self.servers
            .retain(|server| server.channel.send(&FromHeartbeat::Call).is_ok());
        self.servers.retain(|server| {
            let timeout = deadline.saturating_duration_since(Instant::now());
            let channel = &server.channel;
            let answer = channel
                .0
                .set_read_timeout(Some(timeout.max(SHORTEST_TIMEOUT)))
                .and_then(|()| channel.receive());
            matches!(answer, Ok(Some(Present)))
        });
    }

    /// A request that hangs is left behind, so that the next beat can try another connection.
    fn beat(&mut self, timeout: Duration) -> Result<Findings> {
        self.last_beat += 1;
        let beat = Beat {
            heartbeat: self.id,
            number: self.last_beat,
            members: self.servers.iter().map(|server| server.number).collect(),
            store_id: self.work.catalog.store_id(&self.work.store_url)?,
        };
        let store = self.work.store()?;
        let (sender, result) = mpsc::channel();
        let store_of_thread = Arc::clone(&store);
        thread::Builder::new().spawn(move || sender.send(beat.write(&*store_of_thread)))?;

        let findings = result.recv_timeout(timeout).unwrap_or_else(|_| {
            let message = format!("the store has not answered in {timeout:?}");
            Err(Code::Unavailable.error(message))
        });
        if findings.is_err() {
            // The credentials or the settings may have changed.
            self.work.stores.forget(&store);
        }
        findings
    }

    fn tell_servers(&self, findings: &Result<Findings>) {
        for server in &self.servers {
            let written = findings.as_ref().map(|findings| Written {
                member: Member {
                    heartbeat: self.id,
                    number: server.number,
                },
                is_contested: findings.contested.contains(&server.number),
                warning: findings.delete_error.as_ref().map(ToString::to_string),
            });
            // A server that has gone is noticed in the wait.
            let _ = server
                .channel
                .send(&FromHeartbeat::Beat(written.map_err(Clone::clone)));
        }
    }

    /// Returns once it is time for the next beat, a new server needs its first, or the last server has gone.
    fn wait(&mut self, due: Instant) -> io::Result<()> {
        while !self.servers.is_empty() {
            let time_left = due.saturating_duration_since(Instant::now());
            let timeout = Timespec::try_from(time_left).map_err(io::Error::other)?;
            let mut sockets = vec![PollFd::from_borrowed_fd(
                self.listener.as_fd(),
                PollFlags::IN,
            )];
            for server in &self.servers {
                sockets.push(PollFd::new(&server.channel, PollFlags::IN));
            }
            let ready =
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut sockets, Some(&timeout)))?;

            // A server says nothing unless it is called, so one that is readable has gone.
            let is_ready: Vec<bool> = sockets
                .iter()
                .map(|socket| !socket.revents().is_empty())
                .collect();
            let mut has_gone = is_ready[1..].iter();
            self.servers.retain(|_| has_gone.next() == Some(&false));
            if ready == 0 || is_ready[0] {
                break;
            }
        }
        Ok(())
    }
}
