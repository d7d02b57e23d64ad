//! Gets the attention of the disk's thread, whether it is polling or asleep.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{EventfdFlags, eventfd};

/// An eventfd for a sleeping thread, and a flag that a polling one reads without a system call.
#[derive(Debug)]
pub struct Waker {
    event: OwnedFd,
    raised: AtomicBool,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            raised: AtomicBool::new(false),
        })
    }

    /// Wakes the thread. First put whatever it is to find where it will look.
    pub fn wake(&self) {
        self.raised.store(true, Ordering::Release);
        // It fails only when the counter is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// Whether [`Self::wake`] was called since the last time. Clears the flag.
    #[inline]
    pub fn take(&self) -> bool {
        // A load is much cheaper than a swap, and nearly always finds the flag clear.
        if !self.raised.load(Ordering::Relaxed) {
            return false;
        }
        self.raised.swap(false, Ordering::Acquire)
    }

    /// Resets the eventfd, after it has woken the thread.
    pub fn acknowledge(&self) {
        // It fails only when the counter is zero already.
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

impl AsRawFd for Waker {
    fn as_raw_fd(&self) -> RawFd {
        self.event.as_raw_fd()
    }
}
