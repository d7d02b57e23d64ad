//! Gives the write thread its jobs, one at a time: the writes of a congested disk, and holes to punch.
//!
//! The blocks of a job are *locked* from when it is queued until its end has been noted. Any request for one of
//! them waits, so no request sees half of a write, and none writes into a hole that is about to be punched.

use std::io;
use std::mem;
use std::sync::Arc;

use rangemap::RangeSet;
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::id::LayerId;

use super::Disk;
use super::request::{Stop, Ticket, Wakeup};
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
        self.locked.insert(extent.start.0..extent.end.0);
    }

    fn unlock(&mut self, extent: Extent) {
        self.locked.remove(extent.start.0..extent.end.0);
    }

    fn start(&mut self, job: Job, running: Running) {
        self.thread.start(job);
        self.running = Some(running);
    }
}

impl Disk {
    /// Notes the end of the running job, and starts the next.
    #[inline]
    pub(super) fn poll_offload(&mut self, wakeups: &mut Vec<Wakeup>) {
        if self.offload.running.is_some()
            && let Some(results) = self.offload.thread.poll()
        {
            // The requests that this wakes get their attempt before another job locks any block.
            self.finish_job(results, wakeups);
        } else if self.offload.has_job_to_start() {
            self.start_job();
        }
    }

    /// Writes and holes take turns, since a write may be waiting for the space.
    fn start_job(&mut self) {
        let offload = &mut self.offload;
        if let Some(windows) = offload.closed_windows.take() {
            offload.start(Job::Unmap(windows), Running::Unmap);
        } else if offload.may_have_holes && (offload.queued.is_empty() || offload.has_written_last)
        {
            offload.has_written_last = false;
            self.start_punch();
        } else {
            offload.has_written_last = true;
            self.start_writes();
        }
    }

    fn start_writes(&mut self) {
        let mut writes = Vec::new();
        let mut requests = Vec::new();
        for (write, ticket) in self.offload.queued.drain(..) {
            requests.push((write.extent, ticket));
            writes.push(write);
        }
        self.offload.queued_bytes = 0;

        let layer = self.stack.top().layer;
        let running = Running::Write {
            overlay: layer.id,
            requests,
            is_stale: false,
        };
        self.offload
            .start(Job::Write(Arc::clone(&layer.file), writes), running);
    }

    fn start_punch(&mut self) {
        // The map does not show the queued writes yet.
        for (write, _) in &self.offload.queued {
            self.stack.top().overlay.keep_space(write.extent);
        }
        let mut overlays = self.stack.overlays.iter_mut();
        let Some(punch) = overlays.find_map(|entry| entry.overlay.next_punch(HOLES_PER_JOB)) else {
            self.offload.may_have_holes = false;
            return;
        };
        let extents = punch.extents().to_vec();
        for &extent in &extents {
            self.offload.lock(extent);
        }
        self.offload
            .start(Job::Punch(punch), Running::Punch(extents));
    }

    fn finish_job(&mut self, results: Vec<Written>, wakeups: &mut Vec<Wakeup>) {
        // These go ahead of the job's own requests, which may want the blocks again.
        self.offload.wake_waiters(wakeups);

        match self.offload.running.take() {
            Some(Running::Write {
                overlay,
                requests,
                is_stale,
            }) => {
                for ((extent, ticket), written) in requests.into_iter().zip(results) {
                    self.offload.unlock(extent);
                    self.congestion.note_write(extent.bytes(), written.took);
                    let mut result = self.mark_dirty(overlay).and(written.result);
                    if result.is_ok() && !is_stale {
                        result = self.note_written(extent);
                    }
                    wakeups.extend(self.resume_write(ticket, result));
                }
            }
            Some(Running::Punch(extents)) => {
                for extent in extents {
                    self.offload.unlock(extent);
                }
            }
            Some(Running::Unmap) | None => {}
        }
    }

    /// A flush may have been captured since the write was queued.
    fn mark_dirty(&mut self, id: LayerId) -> io::Result<()> {
        match self.stack.find_overlay(id) {
            Some(overlay) => overlay.begin_write(),
            None => Ok(()),
        }
    }

    /// Returns `None` if the request is held for space.
    fn resume_write(&mut self, ticket: Ticket, result: io::Result<()>) -> Option<Wakeup> {
        match result {
            Ok(()) => Some(Wakeup::Retry(ticket)),
            Err(error) => {
                let outcome = self.park_or_fail(ticket, Stop::Io(error))?;
                Some(Wakeup::Done(ticket.tag, outcome))
            }
        }
    }
}
