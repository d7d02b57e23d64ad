//! The owner of layers that nobody writes.

use std::os::fd::BorrowedFd;

use snapblk_cache::Result;
use snapblk_cache::catalog::Limits;

use crate::disk::driver::Loaded;
use crate::keeper::StackOwner;
use crate::owner::{Layers, OutgoingLoad};

/// Its stack never changes, so each worker gets one load, and there is nothing to sync or to seal.
pub struct FrozenOwner {
    pub layers: Layers,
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

    fn next_device_cannot_pause(&mut self) {}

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
