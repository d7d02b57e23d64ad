//! Prepares a stack from the keeper's descriptors, away from the thread that serves requests.

use std::fs::File;

use snapblk_cache::layer::LayerFiles;
use snapblk_cache::layer::overlay::{Overlay, OverlayFiles};
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Code, Context, Result};

use super::protocol::Files;
use crate::disk::{Blueprint, Member};
use crate::owner::layers::Layers;

/// Remembers which overlays the disk already has: each has one writer, and is attached once.
#[derive(Debug, Default)]
pub struct Loader {
    attached: Vec<LayerId>,
    is_frozen: bool,
    /// The fixed layers of the next stack, if they were read before their time.
    read_ahead: Option<FixedLayers>,
    /// Whether the overlays are also flushed by a keeper of the first release.
    keeper_is_revision_0: bool,
}

/// The layers of a stack that lie below its overlays.
#[derive(Debug)]
struct FixedLayers {
    layers: Vec<(LayerId, Files)>,
    members: Vec<Member>,
    map: StackMap,
}

impl FixedLayers {
    fn read(layers: &[(LayerId, Files)], files: &mut impl Iterator<Item = File>) -> Result<Self> {
        let mut members = Vec::new();
        let mut lists = Vec::new();
        for &(id, kind) in layers {
            let contents = take_layer_files(kind, files)?
                .load()
                .context(|| cannot_open(id))?;
            lists.push(contents.extents);
            members.push(Member::Fixed {
                id,
                data: contents.data,
                arrivals: contents.arrivals,
            });
        }
        Ok(Self {
            layers: layers.to_vec(),
            members,
            map: StackMap::new(&lists),
        })
    }
}

impl Loader {
    /// For a stack that has no overlay, and so is never written.
    pub fn frozen() -> Self {
        Self {
            is_frozen: true,
            ..Self::default()
        }
    }

    /// For the worker of a keeper of the first release.
    pub fn for_revision_0_keeper() -> Self {
        Self {
            keeper_is_revision_0: true,
            ..Self::default()
        }
    }

    /// Does the part of the next [`Self::prepare`] that can be done while another process writes the overlays.
    pub fn read_ahead(&mut self, layers: &[(LayerId, Files)], files: Vec<File>) -> Result<()> {
        let fixed = &layers[..count_fixed(layers)];
        self.read_ahead = Some(FixedLayers::read(fixed, &mut files.into_iter())?);
        Ok(())
    }

    /// Prepares layers that this same process holds.
    pub fn prepare_own(&mut self, layers: &Layers) -> Result<Blueprint> {
        let (described, descriptors) = layers.describe();
        let files = descriptors
            .iter()
            .map(|descriptor| descriptor.try_clone_to_owned().map(File::from));
        self.prepare(
            layers.size_bytes(),
            &described,
            files.collect::<std::io::Result<_>>()?,
        )
    }

    pub fn prepare(
        &mut self,
        size_bytes: u64,
        layers: &[(LayerId, Files)],
        files: Vec<File>,
    ) -> Result<Blueprint> {
        let mut files = files.into_iter();
        let (fixed, overlays) = layers.split_at(count_fixed(layers));
        let misplaced = || Code::Corrupt.error("the disk's stack does not end in its overlays");
        if overlays.is_empty() != self.is_frozen {
            return Err(misplaced());
        }
        let FixedLayers {
            mut members, map, ..
        } = match self.read_ahead.take() {
            Some(ready) if ready.layers == fixed => {
                for &(_, kind) in fixed {
                    take_layer_files(kind, &mut files)?;
                }
                ready
            }
            _ => FixedLayers::read(fixed, &mut files)?,
        };
        for &(id, kind) in overlays {
            let Files::Overlay { failed } = kind else {
                return Err(misplaced());
            };
            let files =
                OverlayFiles::new([take(&mut files)?, take(&mut files)?, take(&mut files)?]);
            members.push(self.attach(id, files, failed)?);
        }
        self.attached = overlays.iter().map(|layer| layer.0).collect();
        Ok(Blueprint {
            size_bytes,
            map,
            members,
        })
    }

    fn attach(&self, id: LayerId, files: OverlayFiles, failed: bool) -> Result<Member> {
        if self.attached.contains(&id) {
            return Ok(Member::SameOverlay(id));
        }
        let mut overlay = Box::new(Overlay::attach(files).context(|| cannot_open(id))?);
        if failed {
            overlay.fail();
        }
        if self.keeper_is_revision_0 {
            overlay.limit_redo_to_this_boot();
        }
        Ok(Member::Overlay {
            id,
            data: overlay.data().try_clone()?,
            overlay,
        })
    }
}

fn count_fixed(layers: &[(LayerId, Files)]) -> usize {
    layers
        .iter()
        .take_while(|layer| !matches!(layer.1, Files::Overlay { .. }))
        .count()
}

fn take_layer_files(kind: Files, files: &mut impl Iterator<Item = File>) -> Result<LayerFiles> {
    let data = take(files)?;
    let extents = take(files)?;
    let filled = if kind == Files::Filling {
        Some(take(files)?)
    } else {
        None
    };
    Ok(LayerFiles {
        data,
        extents,
        filled,
    })
}

fn take(files: &mut impl Iterator<Item = File>) -> Result<File> {
    files
        .next()
        .ok_or_else(|| Code::Failed.error("the keeper sent too few descriptors"))
}

fn cannot_open(id: LayerId) -> String {
    format!("cannot open layer {id}")
}
