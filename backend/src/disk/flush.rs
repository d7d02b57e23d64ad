//! Flushes: one at a time, each serving every request that waited for it.

use std::io;
use std::sync::Arc;

use snapblk_cache::layer::overlay::{Capture, Overlay};
use snapblk_cache::model::id::LayerId;

use super::{Outcome, Stack, Ticket};

/// Which overlays a flush covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Those that were swapped out, so that they can be sealed.
    SwappedOut,
    /// Those and the top one: a guest's flush covers writes that a swap has moved down a layer.
    Everything,
}

/// The slow part of a flush, which needs nothing of the disk, so requests can go on beside it.
#[derive(Debug)]
pub struct Flush {
    captures: Vec<(LayerId, Capture)>,
    tickets: Vec<Ticket>,
    is_slow: bool,
}

/// A flush that has been run, on its way back to the disk.
#[derive(Debug)]
pub struct Flushed(Flush, io::Result<()>);

impl Flush {
    /// Whether it has anything to sync.
    pub fn is_slow(&self) -> bool {
        self.is_slow
    }

    pub fn run(self) -> Flushed {
        let result = self
            .captures
            .iter()
            .try_for_each(|(_, capture)| capture.commit());
        Flushed(self, result)
    }
}

#[derive(Debug, Default)]
pub struct Flusher {
    /// Requests that came after the running flush took its capture, and so need the next one.
    next: Option<(Vec<Ticket>, Scope)>,
    running: bool,
}

impl Flusher {
    pub fn request(&mut self, ticket: Option<Ticket>, scope: Scope) {
        let (tickets, widest) = self.next.get_or_insert((Vec::new(), scope));
        tickets.extend(ticket);
        *widest = scope.max(*widest);
    }

    /// The next flush, if one is wanted and none is running.
    #[inline]
    pub fn start(&mut self, stack: &mut Stack) -> Option<Flush> {
        let (tickets, scope) = self.next.take_if(|_| !self.running)?;
        self.running = true;
        let covered = stack.overlays.len() - usize::from(scope == Scope::SwappedOut);
        let overlays = &mut stack.overlays[..covered];
        let is_slow = overlays.iter().any(|(_, overlay)| overlay.is_dirty());
        let capture = |(position, overlay): &mut (u8, Overlay)| {
            (
                stack.sources[usize::from(*position)].id,
                overlay.start_flush(),
            )
        };
        let captures = overlays.iter_mut().map(capture).collect();
        stack.flushes += u64::from(is_slow && scope == Scope::Everything);
        Some(Flush {
            captures,
            tickets,
            is_slow,
        })
    }

    /// Returns the requests that waited for the flush, and how it went.
    pub fn finish(
        &mut self,
        stack: &mut Stack,
        Flushed(flush, result): Flushed,
    ) -> (Vec<Ticket>, Outcome) {
        self.running = false;
        for (id, capture) in flush.captures {
            let same = |overlay: &&mut (u8, _)| stack.sources[usize::from(overlay.0)].id == id;
            if let Some((_, overlay)) = stack.overlays.iter_mut().find(same) {
                overlay.finish_flush(capture, &result);
            }
        }
        (flush.tickets, result.map_err(Arc::new))
    }
}
