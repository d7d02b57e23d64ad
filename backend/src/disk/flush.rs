//! Flushes: one at a time, on a thread of their own, each serving every request that waited for it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{io, thread};

use snapblk_cache::error::is_out_of_space;
use snapblk_cache::id::LayerId;
use snapblk_cache::overlay::Capture;

use super::{Outcome, Stack, Ticket};
use crate::io::Waker;

/// Which overlays a flush covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Those that were swapped out, so that they can be sealed.
    SwappedOut,
    /// Those and the top one: a guest's flush covers writes that a swap has moved down a layer.
    Everything,
}

type Job = Vec<(LayerId, Capture)>;
type Report = (Job, io::Result<()>);

pub struct Flusher {
    waker: Arc<Waker>,
    thread: Option<(Sender<Job>, Receiver<Report>)>,
    /// Requests that came after the running flush took its capture, and so need the next one.
    next: Option<(Vec<Ticket>, Scope)>,
    running: Option<Vec<Ticket>>,
    /// A failed sync is never reported as success later, even if latching it in the file failed too.
    failure: Option<Arc<io::Error>>,
}

impl Flusher {
    pub fn new(waker: Arc<Waker>) -> Self {
        Self { waker, thread: None, next: None, running: None, failure: None }
    }

    pub fn request(&mut self, ticket: Option<Ticket>, scope: Scope) {
        let (tickets, widest) = self.next.get_or_insert((Vec::new(), scope));
        tickets.extend(ticket);
        *widest = scope.max(*widest);
    }

    /// Starts a flush if one is wanted and none is running, or returns the requests of one that has ended.
    #[inline]
    pub fn poll(&mut self, stack: &mut Stack) -> Option<(Vec<Ticket>, Outcome)> {
        match (&self.running, &self.thread) {
            (Some(_), Some((_, results))) => {
                let (job, result) = results.try_recv().ok()?;
                let tickets = self.running.take()?;
                Some((tickets, self.settle(stack, job, result)))
            }
            _ => self.next.take().and_then(|(tickets, scope)| self.start(stack, tickets, scope)),
        }
    }

    fn start(
        &mut self,
        stack: &mut Stack,
        tickets: Vec<Ticket>,
        scope: Scope,
    ) -> Option<(Vec<Ticket>, Outcome)> {
        if let Some(failure) = &self.failure {
            return Some((tickets, Err(Arc::clone(failure))));
        }
        let count = stack.overlays.len() - usize::from(scope == Scope::SwappedOut);
        let overlays = &mut stack.overlays[..count];
        let dirty = overlays.iter().any(|(_, overlay)| overlay.is_dirty());
        let capture = |(position, overlay): &mut (u8, snapblk_cache::overlay::Overlay)| {
            (stack.sources[usize::from(*position)].id, overlay.capture())
        };
        let job: Job = overlays.iter_mut().map(capture).collect();
        stack.flushes += u64::from(dirty && scope == Scope::Everything);
        // With nothing to sync, or no thread to be had, the work is done here.
        let unsent = match dirty.then(|| self.sender()).flatten() {
            Some(sender) => sender.send(job).err().map(|unsent| unsent.0),
            None => Some(job),
        };
        let Some(job) = unsent else {
            self.running = Some(tickets);
            return None;
        };
        let result = commit(&job);
        Some((tickets, self.settle(stack, job, result)))
    }

    fn settle(&mut self, stack: &mut Stack, job: Job, result: io::Result<()>) -> Outcome {
        for (id, capture) in job {
            let same = |overlay: &&mut (u8, _)| stack.sources[usize::from(overlay.0)].id == id;
            if let Some((_, overlay)) = stack.overlays.iter_mut().find(same) {
                overlay.settle(capture, result.is_ok());
            }
        }
        // Only writing the map can run out of space in a way that is worth another try.
        result
            .map_err(Arc::new)
            .inspect_err(|error| self.failure = (!is_out_of_space(error)).then(|| Arc::clone(error)))
    }

    fn sender(&mut self) -> Option<&Sender<Job>> {
        if self.thread.is_none() {
            let ((sender, jobs), (reporter, results)) = (channel::<Job>(), channel());
            let waker = Arc::clone(&self.waker);
            let work = move || {
                for job in jobs {
                    let result = commit(&job);
                    let _ = reporter.send((job, result));
                    waker.wake();
                }
            };
            thread::Builder::new().name("flush".into()).spawn(work).ok()?;
            self.thread = Some((sender, results));
        }
        self.thread.as_ref().map(|thread| &thread.0)
    }
}

fn commit(job: &Job) -> io::Result<()> {
    job.iter().try_for_each(|(_, capture)| capture.commit())
}
