//! Requests that wait for free space or for the store, until their deadline.

use std::time::{Duration, Instant};
use std::{fmt, io};

use snapblk_cache::model::error::is_out_of_space;
use snapblk_cache::model::id::LayerId;

use super::{Ticket, Wakeup};

const SPACE_RETRY_PERIOD: Duration = Duration::from_millis(20);
/// The daemon says when a frame has arrived. This is for when that news, or the request for it, is lost.
const FRAME_RETRY_PERIOD: Duration = Duration::from_millis(250);
/// A wait for a frame is a stall only once it has lasted this long.
const LONG_MISS: Duration = Duration::from_secs(2);
/// A stall is over once nothing has been held for this long.
const QUIET: Duration = Duration::from_millis(250);

/// Why a request is held.
pub enum Cause<'a> {
    Full(&'a io::Error),
    /// With what keeps the daemon from fetching frames, if it has said.
    Missing(LayerId, Option<&'a str>),
}

impl fmt::Display for Cause<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full(error) if is_out_of_space(error) => {
                write!(f, "the host's disk is full: {error}")
            }
            Self::Full(error) => error.fmt(f),
            Self::Missing(layer, trouble) => {
                write!(f, "blocks of layer {layer} have not arrived from the store")?;
                trouble.map_or(Ok(()), |trouble| write!(f, ": {trouble}"))
            }
        }
    }
}

#[derive(Debug)]
pub struct Holds {
    deadline: Duration,
    held: Vec<Ticket>,
    /// When to look at the held requests, or at the stall, again.
    due: Option<Instant>,
    /// During a stall: its reason, and when a request was last held for long.
    stall: Option<(String, Instant)>,
}

impl Holds {
    pub fn new(deadline: Duration) -> Self {
        Self {
            deadline,
            held: Vec::new(),
            due: None,
            stall: None,
        }
    }

    /// Holds a request for a later retry. Returns false if its deadline has passed.
    pub fn hold(&mut self, mut ticket: Ticket, cause: &Cause<'_>) -> bool {
        let now = Instant::now();
        let waited = now - *ticket.held_since.get_or_insert(now);
        if waited >= self.deadline {
            return false;
        }
        let (period, is_stall) = match cause {
            Cause::Full(_) => (SPACE_RETRY_PERIOD, true),
            Cause::Missing(_, trouble) => {
                (FRAME_RETRY_PERIOD, trouble.is_some() || waited >= LONG_MISS)
            }
        };
        if is_stall {
            if self.stall.is_none() {
                tracing::warn!("holding requests for up to {:?}: {cause}", self.deadline);
            }
            self.stall = Some((cause.to_string(), now));
        }
        let due = now + period.min(self.deadline - waited);
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        self.held.push(Ticket {
            fetches: 0,
            ..ticket
        });
        true
    }

    /// Has every held request try again.
    pub fn wake(&mut self, wakeups: &mut Vec<Wakeup>) {
        wakeups.extend(self.held.drain(..).map(Wakeup::Retry));
    }

    /// Does that if it is time, and says whether it was.
    #[inline]
    pub fn poll(&mut self, now: Instant, wakeups: &mut Vec<Wakeup>) -> bool {
        let is_due = self.due.is_some_and(|due| due <= now);
        if is_due {
            // Those that are still held are about to say so, unless we were away for long.
            let patience = if self.held.is_empty() {
                QUIET
            } else {
                LONG_MISS
            };
            if self
                .stall
                .take_if(|stall| now - stall.1 >= patience)
                .is_some()
            {
                tracing::info!("no request is held any more");
            }
            self.due = self.stall.is_some().then(|| now + QUIET);
            self.wake(wakeups);
        }
        is_due
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.due
    }

    pub fn reason(&self) -> Option<&str> {
        self.stall.as_ref().map(|stall| stall.0.as_str())
    }
}
