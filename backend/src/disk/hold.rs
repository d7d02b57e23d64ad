//! Holds the requests that wait for free space, for the store or for a lease, until their deadline.
//!
//! A *stall* is a time in which requests are held for a reason that an operator should know of. A
//! short wait for the store is normal during a lazy restore, and is not one.

use std::time::{Duration, Instant};
use std::{fmt, io};

use snapblk_cache::model::error::is_out_of_space;
use snapblk_cache::model::id::LayerId;

use super::request::{Ticket, Wakeup};
use crate::lease::Lapse;

/// Nothing tells us of free space or of a renewal.
const POLL_PERIOD: Duration = Duration::from_millis(20);
/// The daemon says when a frame has arrived. This retry covers the loss of that message, or of our
/// request for the frame.
const FRAME_RETRY_PERIOD: Duration = Duration::from_millis(250);
/// A wait for a frame is a stall only once it has lasted this long.
const LONG_MISS: Duration = Duration::from_secs(2);
/// A stall is over once nothing has been held for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(250);

/// Why a request is held.
pub enum Cause<'a> {
    /// The host's disk is full, or the overlay has reached its cap.
    NoSpace(&'a io::Error),
    NoLease(Lapse),
    MissingFrame {
        layer: LayerId,
        /// What keeps the daemon from fetching frames, if it has said.
        daemon_error: Option<&'a str>,
    },
}

impl Cause<'_> {
    fn retry_period(&self) -> Duration {
        match self {
            Self::NoSpace(_) | Self::NoLease(_) => POLL_PERIOD,
            Self::MissingFrame { .. } => FRAME_RETRY_PERIOD,
        }
    }

    fn is_stall(&self, waited: Duration) -> bool {
        match self {
            Self::NoSpace(_) | Self::NoLease(_) => true,
            Self::MissingFrame { daemon_error, .. } => {
                daemon_error.is_some() || waited >= LONG_MISS
            }
        }
    }
}

impl fmt::Display for Cause<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSpace(error) if is_out_of_space(error) => {
                write!(f, "the host's disk is full: {error}")
            }
            Self::NoSpace(error) => error.fmt(f),
            Self::NoLease(lapse) => lapse.fmt(f),
            Self::MissingFrame {
                layer,
                daemon_error,
            } => {
                write!(f, "blocks of layer {layer} have not arrived from the store")?;
                if let Some(error) = daemon_error {
                    write!(f, ": {error}")?;
                }
                Ok(())
            }
        }
    }
}

#[derive(Debug)]
struct Stall {
    reason: String,
    /// When a request was last held for such a reason.
    last_seen: Instant,
}

/// The requests that are held, and the stall that they may add up to.
#[derive(Debug)]
pub struct HeldRequests {
    /// How long a request may be held, over all its attempts.
    timeout: Duration,
    tickets: Vec<Ticket>,
    /// When to retry the requests, and to see whether the stall is over.
    next_retry: Option<Instant>,
    stall: Option<Stall>,
}

impl HeldRequests {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            tickets: Vec::new(),
            next_retry: None,
            stall: None,
        }
    }

    /// Holds a request for a later retry. Returns false if its deadline has passed.
    pub fn hold(&mut self, ticket: Ticket, cause: &Cause<'_>) -> bool {
        let now = Instant::now();
        let held_since = ticket.held_since.unwrap_or(now);
        let waited = now - held_since;
        if waited >= self.timeout {
            return false;
        }

        if cause.is_stall(waited) {
            if self.stall.is_none() {
                tracing::warn!("holding requests for up to {:?}: {cause}", self.timeout);
            }
            self.stall = Some(Stall {
                reason: cause.to_string(),
                last_seen: now,
            });
        }

        let retry = now + cause.retry_period().min(self.timeout - waited);
        if self.next_retry.is_none_or(|planned| retry < planned) {
            self.next_retry = Some(retry);
        }
        // A write starts again from its beginning, since its last part may be the one that has failed.
        self.tickets.push(Ticket {
            held_since: Some(held_since),
            ..Ticket::new(ticket.tag)
        });
        true
    }

    /// Makes every held request try again.
    pub fn wake_all(&mut self, wakeups: &mut Vec<Wakeup>) {
        wakeups.extend(self.tickets.drain(..).map(Wakeup::Retry));
    }

    /// Whether it is time for [`Self::retry`].
    #[inline]
    pub fn is_retry_due(&self, now: Instant) -> bool {
        self.next_retry.is_some_and(|retry| retry <= now)
    }

    /// Ends the stall if it is over, and makes every held request try again.
    pub fn retry(&mut self, now: Instant, wakeups: &mut Vec<Wakeup>) {
        if self.is_stall_over(now) {
            self.stall = None;
            tracing::info!("no request is held any more");
        }
        self.next_retry = if self.stall.is_some() {
            Some(now + QUIET_PERIOD)
        } else {
            None
        };
        self.wake_all(wakeups);
    }

    fn is_stall_over(&self, now: Instant) -> bool {
        let Some(stall) = &self.stall else {
            return false;
        };
        // Requests that are still held are about to retry, and will renew the stall if they are
        // part of it. So while there are any, only a much longer silence ends it.
        let silence = if self.tickets.is_empty() {
            QUIET_PERIOD
        } else {
            LONG_MISS
        };
        now - stall.last_seen >= silence
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.next_retry
    }

    /// The reason for the stall, during one.
    pub fn stall_reason(&self) -> Option<&str> {
        let stall = self.stall.as_ref()?;
        Some(&stall.reason)
    }
}
