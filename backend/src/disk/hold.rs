//! Requests that wait for free space or for the store, until their deadline.

use std::time::{Duration, Instant};

use super::{Ticket, Wakeup};

const RETRY_PERIOD: Duration = Duration::from_millis(20);
/// A stall is over once nothing has been held for this long.
const QUIET: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct Holds {
    deadline: Duration,
    held: Vec<Ticket>,
    /// During a stall: its reason, and when to look at it again.
    stall: Option<(String, Instant)>,
}

impl Holds {
    pub fn new(deadline: Duration) -> Self {
        Self { deadline, held: Vec::new(), stall: None }
    }

    /// Holds a request for a later retry. Returns false if its deadline has passed.
    pub fn hold(&mut self, mut ticket: Ticket, reason: &str) -> bool {
        let now = Instant::now();
        if now - *ticket.held_since.get_or_insert(now) >= self.deadline {
            return false;
        }
        if self.stall.is_none() {
            tracing::warn!("holding requests for up to {:?}: {reason}", self.deadline);
        }
        if self.held.is_empty() {
            self.stall = Some((reason.into(), now + RETRY_PERIOD));
        }
        self.held.push(Ticket { fetches: 0, ..ticket });
        true
    }

    #[inline]
    pub fn poll(&mut self, now: Instant, wakeups: &mut Vec<Wakeup>) {
        let Some((_, due)) = self.stall.as_mut().filter(|stall| stall.1 <= now) else { return };
        if self.held.is_empty() {
            tracing::info!("no request is held any more");
            self.stall = None;
        } else {
            *due = now + QUIET;
            wakeups.extend(self.held.drain(..).map(Wakeup::Retry));
        }
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.stall.as_ref().map(|stall| stall.1)
    }

    pub fn reason(&self) -> Option<&str> {
        self.stall.as_ref().map(|stall| stall.0.as_str())
    }
}
