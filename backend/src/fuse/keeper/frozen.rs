//! The owner of layers that nobody writes.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use snapblk_cache::catalog::Limits;
use snapblk_cache::{Code, Result};

use crate::disk::driver::Loaded;
use crate::keeper::StackOwner;
use crate::owner::control::{ControlSocket, Incoming, Request, Status};
use crate::owner::{FrontEndTask, Layers, OutgoingLoad};

/// Its stack never changes, so each worker gets one load, and there is nothing to sync or to seal.
pub struct FrozenOwner {
    pub layers: Layers,
    /// On a full disk, the file is served without this.
    control: Option<ControlSocket>,
}

impl FrozenOwner {
    pub fn new(layers: Layers, control_socket: &Path) -> Self {
        let control = ControlSocket::bind(control_socket);
        if let Err(error) = &control {
            tracing::warn!("\"snapblk reload\" will not find this mount: {error}");
        }
        Self {
            layers,
            control: control.ok(),
        }
    }

    /// Becomes readable when it is time for [`Self::answer_client`].
    pub fn control_socket(&self) -> Option<BorrowedFd<'_>> {
        self.control.as_ref().map(AsFd::as_fd)
    }

    pub fn answer_client(&mut self, status: Status) -> Option<FrontEndTask> {
        let Incoming::New(client, request) = self.control.as_mut()?.receive()? else {
            return None;
        };
        match request {
            Request::Status => client.answer(&Ok(status)),
            Request::ReplaceWorker => return Some(FrontEndTask::ReplaceWorker(client)),
            _ => client.answer::<()>(&Err(Code::Usage.error("this mount is not a disk's"))),
        }
        None
    }
}

impl StackOwner for FrozenOwner {
    fn layers(&self) -> &Layers {
        &self.layers
    }

    fn writer_lock(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn catch_up(&mut self) -> Result<()> {
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        Ok(())
    }

    fn expect_revision_0_device(&mut self) -> Result<()> {
        self.layers.forbid_frame_eviction()
    }

    fn start_device(&mut self) -> OutgoingLoad<'_> {
        self.layers.to_load(0, Limits::default())
    }

    fn take_load(&mut self) -> Option<OutgoingLoad<'_>> {
        None
    }

    fn is_confirmed_by(&self, loaded: &Loaded) -> bool {
        loaded.result.is_ok()
    }

    fn finish_load(&mut self, _loaded: Loaded) {}

    fn device_stopped(&mut self) {}

    fn device_delayed(&mut self) {}
}
