//! The two things that a keeper lends to each of its workers: a connection, and a stack.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use snapblk_cache::Result;

use crate::Options;
use crate::disk::driver::Loaded;
use crate::owner::{DiskOwner, Layers, OutgoingLoad};
use crate::worker::protocol::Command;

/// A connection to a VMM or to the kernel, which outlives the workers that serve it.
pub trait Connection {
    /// What the keeper holds for a new worker until that serves.
    type Handover;

    /// Whether a worker of the first release can serve it.
    const TAKES_REVISION_0: bool;

    /// Makes the first command for a new worker.
    fn open_for_worker(&self, options: Options) -> Result<(Opening, Self::Handover)>;

    /// Does all of a worker's set-up that is safe while another one serves.
    fn prepare(&self, handover: &Self::Handover) -> io::Result<()>;

    /// Does the rest, once the worker is the only one and has its stack.
    fn switch_to(&mut self, handover: Self::Handover) -> io::Result<()>;

    /// Notes that the worker is dead.
    fn forget_worker(&mut self);

    /// Notes the size that the worker now serves.
    fn set_size(&mut self, size_bytes: u64);
}

/// A worker's first command, with the descriptors that its front end needs.
pub struct Opening {
    pub command: Command,
    pub connection: OwnedFd,
    /// The shared record of the requests in flight.
    pub inflight: OwnedFd,
}

/// Holds the layers that the workers serve. [`DiskOwner`] describes each method.
pub trait StackOwner {
    fn layers(&self) -> &Layers;
    fn writer_lock(&self) -> Option<BorrowedFd<'_>>;
    fn catch_up(&mut self) -> Result<()>;
    fn sync(&mut self) -> Result<()>;
    fn expect_revision_0_device(&mut self) -> Result<()>;
    fn start_device(&mut self) -> OutgoingLoad<'_>;
    fn take_load(&mut self) -> Option<OutgoingLoad<'_>>;
    fn is_confirmed_by(&self, loaded: &Loaded) -> bool;
    fn finish_load(&mut self, loaded: Loaded);
    fn device_stopped(&mut self);
    fn device_delayed(&mut self);
}

impl StackOwner for DiskOwner {
    fn layers(&self) -> &Layers {
        self.layers()
    }

    fn writer_lock(&self) -> Option<BorrowedFd<'_>> {
        Some(self.writer_lock())
    }

    fn catch_up(&mut self) -> Result<()> {
        self.catch_up()
    }

    fn sync(&mut self) -> Result<()> {
        self.sync()
    }

    fn expect_revision_0_device(&mut self) -> Result<()> {
        self.expect_revision_0_device()
    }

    fn start_device(&mut self) -> OutgoingLoad<'_> {
        self.start_device()
    }

    fn take_load(&mut self) -> Option<OutgoingLoad<'_>> {
        self.take_load()
    }

    fn is_confirmed_by(&self, loaded: &Loaded) -> bool {
        self.is_confirmed_by(loaded)
    }

    fn finish_load(&mut self, loaded: Loaded) {
        self.finish_load(loaded);
    }

    fn device_stopped(&mut self) {
        self.device_stopped();
    }

    fn device_delayed(&mut self) {
        self.device_delayed();
    }
}
