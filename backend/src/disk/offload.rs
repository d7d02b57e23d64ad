//! Gives the write thread its jobs, one at a time: the writes of a congested disk, and holes to punch.
//!
//! The blocks of a job are *locked* from when it is queued until its end has been noted. Any request for one of
//! them waits, so no request sees half of a write, and none writes into a hole that is about to be punched.

use std::mem;
use std::sync::Arc;

use rangemap::RangeSet;
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::id::LayerId;

use super::request::{Stop, Ticket, Wakeup};
use super::stack::Stack;
use crate::io::{BlockWrite, ClosedWindows, Job, WriteThread, Written};

/// Once the queued writes have this many bytes, further ones wait without being copied.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// A write that needs the file's lock waits for one hole. One that needs a locked block waits for this many.
const HOLES_PER_JOB: usize = 16;

/// What is known of a job while the thread has it.
enum Running {
    Write {
        overlay: LayerId,
        /// In the order of the job's writes.
        requests: Vec<(Extent, Ticket)>,
        /// Whether its overlay has been swapped out since it started.
        is_stale: bool,
    },
    Punch(Vec<Extent>),
    Unmap,
}

/// A write that the thread has made or has failed to make, and that no map shows yet.
pub struct EndedWrite {
    pub overlay: LayerId,
    /// Whether that overlay has been swapped out meanwhile.
    pub is_stale: bool,
    pub extent: Extent,
    pub ticket: Ticket,
    pub written: Written,
}

pub struct Offload {
    thread: WriteThread,
    running: Option<Running>,
    queued: Vec<(BlockWrite, Ticket)>,
    queued_bytes: usize,
    closed_windows: Option<ClosedWindows>,
    /// Whether an overlay may have holes that are ready to be punched.
    may_have_holes: bool,
    /// Whether writes have had a job since holes last had one.
    has_written_last: bool,
    locked: RangeSet<u32>,
    /// The requests that wait for the running job to end.
    waiters: Vec<Ticket>,
}

impl Offload {
    pub fn new(thread: WriteThread) -> Self {
        Self {
            thread,
            running: None,
            queued: Vec::new(),
            queued_bytes: 0,
            closed_windows: None,
            may_have_holes: false,
            has_written_last: false,
            locked: RangeSet::new(),
            waiters: Vec::new(),
        }
    }

    /// Fails if any of these bytes lies in a locked block.
    #[inline]
    pub fn check_unlocked(&self, offset: u64, bytes: u64) -> Result<(), Stop> {
        if self.locked.is_empty() || bytes == 0 {
            return Ok(());
        }
        let extent = Extent::covering(offset, bytes);
        if self.locked.overlaps(&(extent.start.0..extent.end.0)) {
            return Err(Stop::Locked);
        }
        Ok(())
    }

    /// Whether a write may be queued. None may overtake a request that waits, or that one could wait for ever.
    pub fn has_room(&self) -> bool {
        self.queued_bytes < MAX_QUEUED_BYTES && self.waiters.is_empty()
    }

    /// The length of the writes that may not have reached the file yet.
    pub fn pending_bytes(&self) -> u64 {
        let running_bytes = match &self.running {
            Some(Running::Write { requests, .. }) => {
                requests.iter().map(|(extent, _)| extent.bytes()).sum()
            }
            _ => 0,
        };
        (self.queued_bytes + running_bytes) as u64
    }

    /// Parks a request until its write has been made.
    pub fn queue(&mut self, write: BlockWrite, ticket: Ticket) {
        self.lock(write.extent);
        self.queued_bytes += write.bytes.len();
        self.queued.push((write, ticket));
    }

    /// Parks a request until a job has ended.
    pub fn park(&mut self, ticket: Ticket) {
        self.waiters.push(ticket);
    }

    pub fn unmap(&mut self, windows: ClosedWindows) {
        self.closed_windows.get_or_insert_default().add(windows);
    }

    pub fn look_for_holes(&mut self) {
        self.may_have_holes = true;
    }

    /// Whether a job could start now.
    #[inline]
    pub fn has_job_to_start(&self) -> bool {
        self.running.is_none()
            && (!self.queued.is_empty() || self.may_have_holes || self.closed_windows.is_some())
    }

    /// Whether an overlay that has been swapped out is still being written. It must not be synced for its seal yet.
    #[inline]
    pub fn is_writing_swapped_out(&self) -> bool {
        matches!(self.running, Some(Running::Write { is_stale: true, .. }))
    }

    /// Prepares for a new overlay, on which each write that has not started tries again.
    pub fn restart(&mut self, wakeups: &mut Vec<Wakeup>) {
        if let Some(Running::Write { is_stale, .. }) = &mut self.running {
            *is_stale = true;
        }
        self.queued_bytes = 0;
        for (write, ticket) in mem::take(&mut self.queued) {
            self.unlock(write.extent);
            wakeups.push(Wakeup::Retry(ticket));
        }
        self.wake_waiters(wakeups);
    }

    fn wake_waiters(&mut self, wakeups: &mut Vec<Wakeup>) {
        wakeups.extend(self.waiters.drain(..).map(Wakeup::Retry));
    }

    fn lock(&mut self, extent: Extent) {
        let blocks = extent.start.0..extent.end.0;
        debug_assert!(!self.locked.overlaps(&blocks), "locks are not counted");
        self.locked.insert(blocks);
    }

    fn unlock(&mut self, extent: Extent) {
        self.locked.remove(extent.start.0..extent.end.0);
    }

    fn start(&mut self, job: Job, running: Running) {
        self.thread.start(job);
        self.running = Some(running);
    }

    /// Starts the next job. Writes and holes take turns, since a write may be waiting for the space.
    pub fn start_job(&mut self, stack: &mut Stack) {
        if let Some(windows) = self.closed_windows.take() {
            self.start(Job::Unmap(windows), Running::Unmap);
        } else if self.may_have_holes && (self.queued.is_empty() || self.has_written_last) {
            self.has_written_last = false;
            self.start_punch(stack);
        } else {
            self.has_written_last = true;
            self.start_writes(stack);
        }
    }

    fn start_writes(&mut self, stack: &mut Stack) {
        let mut writes = Vec::new();
        let mut requests = Vec::new();
        for (write, ticket) in self.queued.drain(..) {
            requests.push((write.extent, ticket));
            writes.push(write);
        }
        self.queued_bytes = 0;

        let layer = stack.top().layer;
        let running = Running::Write {
            overlay: layer.id,
            requests,
            is_stale: false,
        };
        self.start(Job::Write(Arc::clone(&layer.file), writes), running);
    }

    fn start_punch(&mut self, stack: &mut Stack) {
        // The top map does not show the queued writes yet. And a punch in any overlay would unlock their blocks.
        for entry in &mut stack.overlays {
            for (write, _) in &self.queued {
                entry.overlay.keep_space(write.extent);
            }
        }
        let mut overlays = stack.overlays.iter_mut();
        let Some(punch) = overlays.find_map(|entry| entry.overlay.next_punch(HOLES_PER_JOB)) else {
            self.may_have_holes = false;
            return;
        };
        let extents = punch.extents().to_vec();
        for &extent in &extents {
            self.lock(extent);
        }
        self.start(Job::Punch(punch), Running::Punch(extents));
    }

    /// If the running job has ended, this wakes the requests that wait for that, and returns the job's own writes.
    #[inline]
    pub fn finish_job(&mut self, wakeups: &mut Vec<Wakeup>) -> Option<Vec<EndedWrite>> {
        self.running.as_ref()?;
        let results = self.thread.poll()?;
        // These go ahead of the job's own requests, which may want the blocks again.
        self.wake_waiters(wakeups);

        let mut ended = Vec::new();
        match self.running.take()? {
            Running::Write {
                overlay,
                requests,
                is_stale,
            } => {
                for ((extent, ticket), written) in requests.into_iter().zip(results) {
                    self.unlock(extent);
                    ended.push(EndedWrite {
                        overlay,
                        is_stale,
                        extent,
                        ticket,
                        written,
                    });
                }
            }
            Running::Punch(extents) => {
                for extent in extents {
                    self.unlock(extent);
                }
            }
            Running::Unmap => {}
        }
        Some(ended)
    }
}
