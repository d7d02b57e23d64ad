//! One layer that the owner keeps locked and open.

use std::cell::OnceCell;
use std::os::fd::BorrowedFd;

use snapblk_cache::layer::overlay::{Overlay, OverlayFiles};
use snapblk_cache::layer::{Layer, LayerFiles, State};
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Code, Context, Error, Result};

use crate::disk::driver::LayerKind;

/// Who makes an overlay durable before it is sealed.
#[derive(Clone, Copy, Debug)]
pub enum SyncedBy {
    /// The device has confirmed that it has synced the overlay, and writes to it no more.
    Device,
    /// There is no device, so the seal syncs the overlay.
    Owner,
}

#[derive(Debug)]
enum Files {
    Fixed(LayerFiles),
    /// The kernel reports a failed sync once to each open of a file. So the owner has an open of its
    /// own, which is still told of a failure that a device heard of just before it died.
    Overlay {
        for_device: OverlayFiles,
        for_owner: OverlayFiles,
    },
}

impl Files {
    fn open_fixed(layer: &Layer) -> Result<Self> {
        let files = layer.files()?.ok_or_else(|| layer.missing_error())?;
        Ok(Self::Fixed(files))
    }
}

#[derive(Debug)]
pub struct OpenLayer {
    layer: Layer,
    files: Files,
    /// Whether we have seen a sync of it fail. We may have been unable to latch that in its files.
    sync_has_failed: bool,
    /// The length of a fixed layer's data, once that has been asked for.
    fixed_bytes: OnceCell<u64>,
}

impl OpenLayer {
    /// Opens a layer of a disk, after finishing any seal that was interrupted. With `is_stored`, a store has a copy of it.
    pub fn open(layer: Layer, is_stored: bool) -> Result<Self> {
        layer.finish_seal()?;
        let files = match layer.state() {
            State::Open => Files::Overlay {
                for_owner: layer.open_overlay()?,
                for_device: layer.open_overlay()?,
            },
            // A layer that cannot get a map, as on a full disk, is served without one and stays whole.
            State::Sealed if is_stored => match layer.files_with_map() {
                Ok(Some(files)) => Files::Fixed(files),
                Ok(None) | Err(_) => Files::open_fixed(&layer)?,
            },
            _ => Files::open_fixed(&layer)?,
        };
        Ok(Self {
            layer,
            files,
            sync_has_failed: false,
            fixed_bytes: OnceCell::new(),
        })
    }

    /// Opens a layer that nobody writes, and changes nothing in it.
    pub fn open_fixed(layer: Layer) -> Result<Self> {
        let files = Files::open_fixed(&layer)?;
        Ok(Self {
            layer,
            files,
            sync_has_failed: false,
            fixed_bytes: OnceCell::new(),
        })
    }

    /// Lets frames be evicted, if the device gets a map in which to notice that.
    pub fn allow_frame_eviction(&mut self) -> Result<()> {
        if let Files::Fixed(files) = &self.files
            && let Some(map) = &files.filled
        {
            self.layer.allow_frame_eviction(&files.data, map)?;
        }
        Ok(())
    }

    pub fn forbid_frame_eviction(&self) -> Result<()> {
        Ok(self.layer.forbid_frame_eviction()?)
    }

    pub fn id(&self) -> LayerId {
        self.layer.id()
    }

    /// The length of its data, whether or not that is on this host. An overlay may have more by the time of its seal.
    pub fn data_bytes(&self) -> u64 {
        match &self.files {
            Files::Overlay { .. } => self.layer.allocated_bytes(),
            Files::Fixed(files) => *self.fixed_bytes.get_or_init(|| {
                // A list that cannot be read fails the load in any case.
                let extents = files.read_extents().unwrap_or_default();
                extents.bytes(Content::Data)
            }),
        }
    }

    pub fn is_overlay(&self) -> bool {
        matches!(self.files, Files::Overlay { .. })
    }

    /// The error for a layer whose files are not what its record needs.
    pub fn missing_error(&self) -> Error {
        self.layer.missing_error()
    }

    pub fn kind(&self) -> LayerKind {
        match &self.files {
            Files::Fixed(files) if files.filled.is_some() => LayerKind::Filling,
            Files::Fixed(_) => LayerKind::Sealed,
            Files::Overlay { .. } => LayerKind::Overlay {
                failed: self.sync_has_failed,
            },
        }
    }

    /// Adds the descriptors that a device needs for this layer.
    pub fn add_descriptors<'a>(&'a self, descriptors: &mut Vec<BorrowedFd<'a>>) {
        match &self.files {
            Files::Fixed(files) => descriptors.extend(files.descriptors()),
            Files::Overlay { for_device, .. } => descriptors.extend(for_device.descriptors()),
        }
    }

    /// Whether it has no writes as an overlay. A fixed layer has none.
    pub fn is_unwritten(&self) -> Result<bool> {
        match &self.files {
            Files::Fixed(_) => Ok(true),
            Files::Overlay { for_owner, .. } => for_owner.is_unwritten(),
        }
    }

    /// Fails if this process has seen a sync of the layer fail.
    pub fn check_no_failure_seen(&self) -> Result<()> {
        if self.sync_has_failed {
            return Err(Code::Failed.error(format!(
                "a sync of layer {} has failed; repair the host's disk, then remount its filesystem or reboot",
                self.id()
            )));
        }
        Ok(())
    }

    /// Fails if any process has latched a failed sync in the layer's files.
    pub fn check_no_failure_latched(&self) -> Result<()> {
        let Files::Overlay { for_owner, .. } = &self.files else {
            return Ok(());
        };
        for_owner
            .check_no_sync_failed()
            .context(|| format!("cannot seal layer {}", self.id()))
    }

    /// Latches a failed sync that a dead device, or we ourselves, heard of and did not latch.
    pub fn latch_failed_sync(&mut self) {
        let Files::Overlay { for_owner, .. } = &self.files else {
            return;
        };
        if let Err(error) = for_owner.repeat_interrupted_sync() {
            tracing::error!("layer {}: {error}", self.id());
            self.sync_has_failed = true;
        }
    }

    /// Makes an overlay durable. There must be no device.
    pub fn sync(&self) -> Result<()> {
        self.check_no_failure_seen()?;
        if let Files::Overlay { for_device, .. } = &self.files {
            Overlay::attach(for_device.try_clone()?)?.flush()?;
        }
        Ok(())
    }

    /// Turns an overlay that nobody writes any more into a fixed layer.
    pub fn seal(&mut self, synced_by: SyncedBy) -> Result<()> {
        let Files::Overlay { for_owner, .. } = &self.files else {
            return Ok(());
        };

        if self.layer.state() == State::Sealed {
            // The previous try failed in its last step.
            self.layer.finish_seal()?;
        } else {
            match synced_by {
                SyncedBy::Device => self.layer.seal_flushed(&for_owner.blocks()?.extents())?,
                SyncedBy::Owner => self.layer.seal_overlay()?,
            }
        }

        self.files = Files::open_fixed(&self.layer)?;
        Ok(())
    }
}
