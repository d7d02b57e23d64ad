//! The thread that keeps a server's lease, and tells its worker until when it may write.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use snapblk_backend::LeaseDeadline;
use snapblk_cache::host::events;
use snapblk_cache::host::identity::uptime;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::event::EventCode;
use snapblk_cache::model::lease::{Length, Member};
use snapblk_cache::{Code, Error, Result};

use super::held::{Lease, Standing};
use super::membership::{Membership, News};
use crate::engine::host::Host;

/// A heartbeat that dies as soon as it starts is tried no more often than this.
const REJOIN_DELAY: Duration = Duration::from_millis(50);
/// A heartbeat that is just ending hangs up on whoever has joined it.
const MAX_FIRST_JOINS: usize = 5;
/// After this many the shortest lease has run out in any case, and a new heartbeat may have better credentials.
const MAX_FAILED_BEATS: usize = 4;

/// A server that a beat has listed, and that may therefore take a lease.
pub struct Joined {
    pub member: Member,
    length: Length,
    membership: Option<Membership>,
    sender: Sender<News>,
    news: Receiver<News>,
}

impl Joined {
    /// Joins the root's heartbeat for the host's store, and waits for its next beat.
    pub fn new(host: &Host, length: Length) -> Result<Self> {
        let mut has_failed = false;
        for _ in 0..MAX_FIRST_JOINS {
            let (sender, news) = mpsc::channel();
            let membership = Membership::join(host, length, sender.clone())?;
            match news.recv() {
                Ok(News::Beat(Err(_))) if !has_failed => {
                    // We have just reached the store ourselves.
                    membership.retire_heartbeat();
                    has_failed = true;
                }
                Ok(News::Beat(renewal)) => {
                    return Ok(Self {
                        member: renewal?.member,
                        length,
                        membership: Some(membership),
                        sender,
                        news,
                    });
                }
                Ok(News::Dropped | News::Stop) | Err(_) => {}
            }
        }
        Err(Code::Failed.error("the heartbeat that renews leases keeps hanging up; try again"))
    }
}

/// Renews a lease until this is dropped. The lease then runs out, unless it is released.
pub struct Renewer {
    sender: Sender<News>,
    thread: Option<JoinHandle<()>>,
    _lock: Lock,
}

impl Renewer {
    /// `lock` is the disk's [`super::lock`]. The thread calls `on_loss` if another host takes the lease.
    pub fn start(
        host: Host,
        lease: Lease,
        joined: Joined,
        lock: Lock,
        deadline: LeaseDeadline,
        on_loss: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        deadline.set(lease.deadline());
        let sender = joined.sender.clone();
        let renewing = Renewing {
            host,
            lease,
            joined,
            deadline,
            has_expired: false,
            is_failing: false,
            failed_beats: 0,
        };
        let thread = thread::Builder::new()
            .name("lease".into())
            .spawn(move || renewing.run(on_loss))?;
        Ok(Self {
            sender,
            thread: Some(thread),
            _lock: lock,
        })
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        // The thread has ended already if the lease is lost.
        let _ = self.sender.send(News::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Renewing {
    host: Host,
    lease: Lease,
    joined: Joined,
    deadline: LeaseDeadline,
    has_expired: bool,
    /// Whether the last renewal has failed, so that a run of failures is logged once.
    is_failing: bool,
    /// How many beats in a row the present heartbeat has failed to write.
    failed_beats: usize,
}

impl Renewing {
    fn run(mut self, on_loss: impl FnOnce()) {
        loop {
            let news = self.joined.news.recv_timeout(self.time_to_wait());
            self.note_expiry();
            let standing = match news {
                Ok(News::Stop) | Err(RecvTimeoutError::Disconnected) => return,
                Ok(News::Beat(renewal)) => {
                    self.count_beat(renewal.is_ok());
                    renewal.and_then(|renewal| self.lease.renew(&self.host, renewal))
                }
                Ok(News::Dropped) => {
                    self.joined.membership = None;
                    Ok(Standing::NotLost)
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.rejoin_if_dropped().map(|()| Standing::NotLost)
                }
            };
            match standing {
                Ok(Standing::NotLost) => self.deadline.set(self.lease.deadline()),
                Ok(Standing::Lost) => break,
                Err(error) => self.note_failure(&error),
            }
            self.note_expiry();
        }

        self.deadline.set_lost();
        self.report(
            EventCode::LeaseLost,
            "has been taken by another host, so writes wait for good; stop the VM",
        );
        on_loss();
    }

    fn count_beat(&mut self, is_written: bool) {
        if is_written {
            self.is_failing = false;
            self.failed_beats = 0;
            return;
        }
        self.failed_beats += 1;
        if self.failed_beats == MAX_FAILED_BEATS {
            self.failed_beats = 0;
            if let Some(membership) = &self.joined.membership {
                membership.retire_heartbeat();
            }
        }
    }

    fn time_to_wait(&self) -> Duration {
        if self.joined.membership.is_none() {
            REJOIN_DELAY
        } else if self.has_expired {
            Duration::MAX
        } else {
            self.lease.deadline().saturating_sub(uptime())
        }
    }

    fn rejoin_if_dropped(&mut self) -> Result<()> {
        let joined = &mut self.joined;
        if joined.membership.is_none() {
            let membership = Membership::join(&self.host, joined.length, joined.sender.clone())?;
            joined.membership = Some(membership);
        }
        Ok(())
    }

    fn note_failure(&mut self, error: &Error) {
        if !self.is_failing {
            tracing::warn!(
                "cannot renew the lease of \"{}\": {error}",
                self.lease.name()
            );
        }
        self.is_failing = true;
    }

    fn note_expiry(&mut self) {
        let has_expired = uptime() >= self.lease.deadline();
        match (self.has_expired, has_expired) {
            (false, true) => self.report(
                EventCode::LeaseExpired,
                "has run out, so writes wait until it is renewed",
            ),
            (true, false) => self.report(
                EventCode::LeaseRegained,
                "has been renewed, so writes go on",
            ),
            _ => {}
        }
        self.has_expired = has_expired;
    }

    fn report(&self, code: EventCode, what: &str) {
        let name = self.lease.name();
        let message = format!("the lease of \"{name}\" {what}");
        tracing::warn!("{message}");
        events::record(self.host.root(), code.about(name, message));
    }
}
