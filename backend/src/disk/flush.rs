//! Runs flushes one at a time. Each serves all the requests that were waiting when it started.

use std::io;
use std::sync::Arc;

use snapblk_cache::layer::overlay::Capture;
use snapblk_cache::model::id::LayerId;

use super::request::{Outcome, Scope, Ticket};
use super::stack::Stack;

/// The slow part of a flush. It borrows nothing from the disk, so requests can go on beside it.
#[derive(Debug)]
pub struct Flush {
    overlays: Vec<CapturedOverlay>,
    tickets: Vec<Ticket>,
    is_slow: bool,
}

/// An overlay is named by its ID here, because a swap during the flush can change its position.
#[derive(Debug)]
struct CapturedOverlay {
    id: LayerId,
    capture: Capture,
}

/// A flush that has been run, on its way back to the disk.
#[derive(Debug)]
pub struct Flushed {
    flush: Flush,
    result: io::Result<()>,
}

impl Flush {
    /// Whether it has anything to sync.
    pub fn is_slow(&self) -> bool {
        self.is_slow
    }

    /// Makes the overlays durable, which means waiting for the host's disk.
    pub fn run(self) -> Flushed {
        let result = self.commit();
        Flushed {
            flush: self,
            result,
        }
    }

    fn commit(&self) -> io::Result<()> {
        for overlay in &self.overlays {
            overlay.capture.commit()?;
        }
        Ok(())
    }
}

/// A flush that has been asked for, and not started.
#[derive(Debug)]
struct PendingFlush {
    tickets: Vec<Ticket>,
    /// The widest scope that anyone has asked for.
    scope: Scope,
}

/// Groups requests into flushes.
#[derive(Debug, Default)]
pub struct Flusher {
    /// A request cannot join the running flush, whose capture may lack the latest writes.
    pending: Option<PendingFlush>,
    is_running: bool,
}

impl Flusher {
    /// Asks for a flush. Without a ticket, no request waits for it.
    pub fn request(&mut self, ticket: Option<Ticket>, scope: Scope) {
        let pending = self.pending.get_or_insert(PendingFlush {
            tickets: Vec::new(),
            scope,
        });
        pending.scope = pending.scope.max(scope);
        if let Some(ticket) = ticket {
            pending.tickets.push(ticket);
        }
    }

    /// Starts the next flush, if one was asked for and none is running.
    #[inline]
    pub fn start(&mut self, stack: &mut Stack) -> Option<Flush> {
        if self.is_running {
            return None;
        }
        let PendingFlush { tickets, scope } = self.pending.take()?;
        self.is_running = true;

        let covered = match scope {
            Scope::SwappedOut => stack.overlays.len().saturating_sub(1),
            Scope::Everything => stack.overlays.len(),
        };
        let mut overlays = Vec::with_capacity(covered);
        let mut is_slow = false;
        for entry in &mut stack.overlays[..covered] {
            is_slow |= entry.overlay.is_dirty();
            let capture = entry.overlay.start_flush();
            overlays.push(CapturedOverlay {
                id: entry.id,
                capture,
            });
        }

        if is_slow && scope == Scope::Everything {
            stack.flush_count += 1;
        }
        Some(Flush {
            overlays,
            tickets,
            is_slow,
        })
    }

    /// Ends the running flush. Returns the requests that waited for it, and how it went.
    pub fn finish(&mut self, stack: &mut Stack, flushed: Flushed) -> (Vec<Ticket>, Outcome) {
        let Flushed { flush, result } = flushed;
        self.is_running = false;
        for captured in flush.overlays {
            // The overlay may have left the stack while the flush ran.
            if let Some(overlay) = stack.find_overlay(captured.id) {
                overlay.finish_flush(captured.capture, &result);
            }
        }
        (flush.tickets, result.map_err(Arc::new))
    }
}
