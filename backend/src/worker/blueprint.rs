//! Prepares a stack from the keeper's descriptors, away from the thread that serves requests.

use std::fs::File;

use snapblk_cache::id::LayerId;
use snapblk_cache::layer::LayerFiles;
use snapblk_cache::overlay::{Overlay, OverlayFiles};
use snapblk_cache::stack_map::StackMap;
use snapblk_cache::{Code, Context, Result};

use super::protocol::Files;
use crate::disk::{Blueprint, Member};
use crate::keeper::layers::Layers;

/// Remembers which overlays the disk already has: each has one writer, and is attached once.
#[derive(Debug, Default)]
pub struct Loader {
    attached: Vec<LayerId>,
    is_frozen: bool,
}

impl Loader {
    /// For a stack that has no overlay, and so is never written.
    pub fn frozen() -> Self {
        Self { is_frozen: true, ..Self::default() }
    }

    /// Prepares layers that this same process holds.
    pub fn prepare_own(&mut self, layers: &Layers) -> Result<Blueprint> {
        let (described, descriptors) = layers.describe();
        let files = descriptors.iter().map(|descriptor| descriptor.try_clone_to_owned().map(File::from));
        self.prepare(layers.size_bytes(), &described, files.collect::<std::io::Result<_>>()?)
    }

    pub fn prepare(
        &mut self,
        size_bytes: u64,
        layers: &[(LayerId, Files)],
        files: Vec<File>,
    ) -> Result<Blueprint> {
        let mut files = files.into_iter();
        let mut next =
            || files.next().ok_or_else(|| Code::Failed.error("the keeper sent too few descriptors"));
        let (mut members, mut lists) = (Vec::new(), Vec::new());
        for &(id, kind) in layers {
            let doing = || format!("cannot open layer {id}");
            members.push(if let Files::Overlay { failed } = kind {
                let files = OverlayFiles::new([next()?, next()?, next()?]);
                if self.attached.contains(&id) {
                    Member::SameOverlay(id)
                } else {
                    let mut overlay = Box::new(Overlay::attach(files).context(doing)?);
                    if failed {
                        overlay.fail();
                    }
                    Member::Overlay { id, data: overlay.data().try_clone()?, overlay }
                }
            } else {
                let (data, extents) = (next()?, next()?);
                let filled = (kind == Files::Filling).then(&mut next).transpose()?;
                let contents = LayerFiles { data, extents, filled }.load().context(doing)?;
                lists.push(contents.extents);
                Member::Fixed { id, data: contents.data, arrivals: contents.arrivals }
            });
        }
        let overlays = &layers[lists.len()..];
        if overlays.is_empty() != self.is_frozen
            || !overlays.iter().all(|layer| matches!(layer.1, Files::Overlay { .. }))
        {
            return Err(Code::Corrupt.error("the disk's stack does not end in its overlays"));
        }
        self.attached = overlays.iter().map(|layer| layer.0).collect();
        Ok(Blueprint { size_bytes, map: StackMap::new(&lists), members })
    }
}
