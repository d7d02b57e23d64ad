//! Prepares a stack from the owner's descriptors, away from the thread that serves requests.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use snapblk_cache::layer::overlay::{Overlay, OverlayFiles};
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::layer::{Arrivals, FrameWatch, LayerFiles};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Code, Context, Error, Result};

use super::load::{Confirmation, LayerKind, Load, LoadTarget, Writes};
use crate::disk::{Blueprint, Member};

/// Prepares the stacks of one device, one after another.
#[derive(Debug, Default)]
pub struct Loader {
    /// The overlays that the device has already. Each has one writer, so it is attached only once.
    attached: Vec<LayerId>,
    /// Whether the stack has no overlay, and so is never written.
    is_frozen: bool,
    /// The fixed layers that were read last. A layer's extents never change, so a stack that starts with these
    /// needs only the extent lists of its other layers.
    known: MergedLayers,
    /// The fixed layers of the next stack, if they were read in advance.
    preloaded: Option<FixedLayers>,
    /// Whether the overlays are also flushed by a keeper of the first release.
    keeper_is_revision_0: bool,
}

impl Loader {
    /// For a stack that has no overlay.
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

    /// Carries out a load on a running device. Wait for the confirmation before the next load.
    ///
    /// A stack that cannot be prepared fails the command that made it. The guest keeps the old one.
    pub fn load(
        &mut self,
        device: &impl LoadTarget,
        load: &Load,
        files: Vec<File>,
    ) -> Confirmation {
        if load.writes == Writes::Wait {
            device.set_writes_paused(true);
            return Confirmation::at_once(load.number, Ok(()));
        }

        match self.prepare(load, files) {
            Ok(stack) => {
                device.swap(stack, load.limits);
                Confirmation::start(load.number, device)
            }
            Err(error) => {
                if load.writes == Writes::Proceed {
                    device.set_writes_paused(false);
                }
                Confirmation::at_once(load.number, Err(error))
            }
        }
    }

    /// Does the part of the next [`Self::prepare`] that is safe while another process writes the
    /// overlays.
    pub fn preload(&mut self, layers: &[(LayerId, LayerKind)], files: Vec<File>) -> Result<()> {
        let fixed = &layers[..count_fixed(layers)];
        let mut descriptors = Descriptors::new(files);
        self.preloaded = Some(FixedLayers::read(fixed, &mut descriptors, &mut self.known)?);
        Ok(())
    }

    /// Reads the fixed layers and attaches the overlays. The device must then use the result.
    pub fn prepare(&mut self, load: &Load, files: Vec<File>) -> Result<Blueprint> {
        let mut descriptors = Descriptors::new(files);
        let (fixed, overlays) = load.layers.split_at(count_fixed(&load.layers));
        if overlays.is_empty() != self.is_frozen {
            return Err(misplaced_overlay());
        }

        let FixedLayers {
            mut members, map, ..
        } = self.read_fixed(fixed, &mut descriptors)?;

        for &(id, kind) in overlays {
            let LayerKind::Overlay { failed } = kind else {
                return Err(misplaced_overlay());
            };
            let files = descriptors.take_overlay()?;
            members.push(self.attach(id, files, failed)?);
        }
        self.attached = overlays.iter().map(|&(id, _)| id).collect();

        Ok(Blueprint {
            size_bytes: load.size_bytes,
            map,
            members,
            pauses_writes: load.writes == Writes::Wait,
        })
    }

    fn read_fixed(
        &mut self,
        layers: &[(LayerId, LayerKind)],
        descriptors: &mut Descriptors,
    ) -> Result<FixedLayers> {
        match self.preloaded.take() {
            Some(preloaded) if preloaded.layers == layers => {
                // Skip these layers' descriptors, to get to those of the overlays.
                for &(_, kind) in layers {
                    descriptors.take_fixed(kind)?;
                }
                Ok(preloaded)
            }
            _ => FixedLayers::read(layers, descriptors, &mut self.known),
        }
    }

    fn attach(&self, id: LayerId, files: OverlayFiles, failed: bool) -> Result<Member> {
        if self.attached.contains(&id) {
            return Ok(Member::SameOverlay(id));
        }

        let mut overlay = Overlay::attach(files).context(|| cannot_open(id))?;
        if failed {
            overlay.fail();
        }
        if self.keeper_is_revision_0 {
            overlay.limit_redo_to_this_boot();
        }
        Ok(Member::Overlay {
            id,
            data: overlay.data().try_clone()?,
            overlay: Box::new(overlay),
        })
    }
}

/// The layers of a stack that lie below its overlays.
#[derive(Debug)]
struct FixedLayers {
    layers: Vec<(LayerId, LayerKind)>,
    members: Vec<Member>,
    map: Arc<StackMap>,
}

impl FixedLayers {
    fn read(
        layers: &[(LayerId, LayerKind)],
        descriptors: &mut Descriptors,
        known: &mut MergedLayers,
    ) -> Result<Self> {
        let mut all_files = Vec::new();
        for &(id, kind) in layers {
            all_files.push((id, descriptors.take_fixed(kind)?));
        }
        known.update(&all_files)?;

        let mut members = Vec::new();
        for (id, files) in all_files {
            let data = files.data.try_clone()?;
            let frames = known.watch_frames(id, files).context(|| cannot_open(id))?;
            members.push(Member::Fixed { id, data, frames });
        }
        Ok(Self {
            layers: layers.to_vec(),
            members,
            map: Arc::clone(&known.map),
        })
    }
}

/// Tells a layer's extent file from one that has been damaged since, which must fail the load.
#[derive(Debug, PartialEq, Eq)]
struct ListIdentity {
    layer: LayerId,
    bytes: u64,
    modified: SystemTime,
}

impl ListIdentity {
    fn of(layer: LayerId, file: &File) -> Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            layer,
            bytes: metadata.len(),
            modified: metadata.modified()?,
        })
    }
}

/// Some layers, bottom first, and their merged map.
#[derive(Debug, Default)]
struct MergedLayers {
    lists: Vec<ListIdentity>,
    map: Arc<StackMap>,
    /// The maps of frames that have been opened, since that too takes a layer's extent list.
    arrivals: HashMap<LayerId, Arc<Arrivals>>,
}

impl MergedLayers {
    /// Returns `None` for a layer that has no map of frames.
    fn watch_frames(&mut self, id: LayerId, files: LayerFiles) -> Result<Option<FrameWatch>> {
        let Some(map) = &files.filled else {
            return Ok(None);
        };
        if let Some(arrivals) = self.arrivals.get(&id)
            && arrivals.is_in(map)?
        {
            return Ok(Some(FrameWatch::new(Arc::clone(arrivals))?));
        }

        let arrivals = Arc::new(files.load()?.arrivals.expect("it has a map"));
        self.arrivals.insert(id, Arc::clone(&arrivals));
        Ok(Some(FrameWatch::new(arrivals)?))
    }

    /// Becomes these layers. If they only add to its own, it reads only the extent lists of the new ones.
    fn update(&mut self, layers: &[(LayerId, LayerFiles)]) -> Result<()> {
        let mut identities = Vec::new();
        for (id, files) in layers {
            identities.push(ListIdentity::of(*id, &files.extents)?);
        }
        if identities == self.lists {
            return Ok(());
        }
        let kept = if identities.starts_with(&self.lists) {
            self.lists.len()
        } else {
            0
        };

        let mut extent_lists = Vec::new();
        for (id, files) in &layers[kept..] {
            extent_lists.push((*id, files.read_extents().context(|| cannot_open(*id))?));
        }
        let lists: Vec<_> = extent_lists.iter().map(|(id, list)| (*id, list)).collect();
        let has_references = lists.iter().any(|(_, list)| !list.references().is_empty());

        let map = if kept == 0 {
            StackMap::new(&lists)?
        } else if has_references {
            // References hide the layers below them, so those have to be read again.
            *self = Self::default();
            return self.update(layers);
        } else {
            self.map.covered_by(&lists, kept)
        };
        if kept == 0 {
            self.arrivals.clear();
        }
        self.lists = identities;
        self.map = Arc::new(map);
        Ok(())
    }
}

/// The descriptors that came with a load, taken one layer at a time.
struct Descriptors {
    remaining: std::vec::IntoIter<File>,
}

impl Descriptors {
    fn new(files: Vec<File>) -> Self {
        Self {
            remaining: files.into_iter(),
        }
    }

    fn take_fixed(&mut self, kind: LayerKind) -> Result<LayerFiles> {
        let data = self.take()?;
        let extents = self.take()?;
        let filled = if kind == LayerKind::Filling {
            Some(self.take()?)
        } else {
            None
        };
        Ok(LayerFiles {
            data,
            extents,
            filled,
        })
    }

    fn take_overlay(&mut self) -> Result<OverlayFiles> {
        let files = [self.take()?, self.take()?, self.take()?];
        Ok(OverlayFiles::new(files))
    }

    fn take(&mut self) -> Result<File> {
        self.remaining
            .next()
            .ok_or_else(|| Code::Failed.error("a load came with too few descriptors"))
    }
}

fn count_fixed(layers: &[(LayerId, LayerKind)]) -> usize {
    layers
        .iter()
        .take_while(|(_, kind)| !matches!(kind, LayerKind::Overlay { .. }))
        .count()
}

fn misplaced_overlay() -> Error {
    Code::Corrupt.error("the disk's stack does not end in its overlays")
}

fn cannot_open(id: LayerId) -> String {
    format!("cannot open layer {id}")
}
