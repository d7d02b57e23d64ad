//! Keeps the writes that arrive while several disks are being snapshotted at one instant.
//!
//! These have no deadline here. Only the disk's owner ends a pause, since it must know whether a write
//! got in before the swap.

use super::request::{Ticket, Wakeup};

#[derive(Debug)]
pub struct WritePause {
    is_on: bool,
    /// Oldest first.
    tickets: Vec<Ticket>,
}

impl WritePause {
    pub fn new(is_on: bool) -> Self {
        Self {
            is_on,
            tickets: Vec::new(),
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn begin(&mut self) {
        self.is_on = true;
    }

    pub fn park(&mut self, ticket: Ticket) {
        self.tickets.push(ticket);
    }

    /// Makes every write that has waited try again.
    pub fn end(&mut self, wakeups: &mut Vec<Wakeup>) {
        self.is_on = false;
        wakeups.extend(self.tickets.drain(..).map(Wakeup::Retry));
    }
}
