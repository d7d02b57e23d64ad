//! The layers that a disk is served from, and which of them serves each block.
//!
//! A layer's *position* is its index in the stack, counted from the bottom.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use snapblk_cache::layer::FrameWatch;
use snapblk_cache::layer::overlay::Overlay;
use snapblk_cache::layer::stack_map::{Place, StackMap};
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::LayerId;
use vm_memory::VolatileSlice;

use crate::io::{ClosedWindows, WindowBudget, Windows};

/// One layer of a new stack.
#[derive(Debug)]
pub enum Member {
    /// A layer that no guest writes, with a watch on its frames if any may be missing or be evicted.
    Fixed {
        id: LayerId,
        data: File,
        frames: Option<FrameWatch>,
    },
    /// An overlay that is new to this disk, and a second descriptor of its data file.
    Overlay {
        id: LayerId,
        data: File,
        overlay: Box<Overlay>,
    },
    /// An overlay that this disk already has.
    SameOverlay(LayerId),
}

/// A stack that was prepared on another thread, so that swapping it in takes no time.
#[derive(Debug)]
pub struct Blueprint {
    pub size_bytes: u64,
    /// The merged map of the fixed layers, which lie below all the overlays.
    pub map: Arc<StackMap>,
    /// Bottom first. The last is the overlay that takes writes. Any other overlays have been
    /// swapped out, and wait to be sealed.
    pub members: Vec<Member>,
    /// Whether writes must wait from the moment that it is in use. If not, the swap ends any pause.
    pub pauses_writes: bool,
}

/// One layer's data file, and what we know of its blocks.
#[derive(Debug)]
pub struct StackLayer {
    pub id: LayerId,
    pub file: Arc<File>,
    pub windows: Windows,
    pub is_overlay: bool,
    /// A layer that lacks frames has holes that do not stand for zeroes.
    pub frames: Option<FrameWatch>,
}

impl StackLayer {
    fn fixed(id: LayerId, data: File, frames: Option<FrameWatch>) -> Self {
        Self {
            id,
            file: Arc::new(data),
            windows: Windows::default(),
            is_overlay: false,
            frames,
        }
    }

    fn overlay(id: LayerId, data: File) -> Self {
        Self {
            id,
            file: Arc::new(data),
            windows: Windows::default(),
            is_overlay: true,
            frames: None,
        }
    }

    /// Whether frames have been evicted since the last call, so that what was just read may be a hole.
    #[inline]
    pub fn detect_frame_eviction(&mut self) -> io::Result<bool> {
        let Some(frames) = &mut self.frames else {
            return Ok(false);
        };
        let was_evicted = frames.detect_eviction()?;
        if was_evicted {
            self.windows.forget_residency();
        }
        Ok(was_evicted)
    }

    /// Takes over the mappings that the last stack had of this layer.
    fn inherit_windows(&mut self, previous: Self) {
        let nonce_of = |layer: &Self| layer.frames.as_ref().map(FrameWatch::nonce);
        let may_have_lost_frames = nonce_of(self) != nonce_of(&previous);
        self.windows = previous.windows;
        if may_have_lost_frames {
            self.windows.forget_residency();
        }
    }

    /// The mapping of `extent`, if all of it is believed to be in memory.
    #[inline]
    pub fn mapped(&mut self, extent: Extent) -> Option<VolatileSlice<'_>> {
        self.windows.readable(&self.file, self.is_overlay, extent)
    }
}

/// The writer of a layer that is an overlay.
#[derive(Debug)]
pub struct StackOverlay {
    pub id: LayerId,
    position: u8,
    pub overlay: Overlay,
}

/// Consecutive blocks that are all read from the same place.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub extent: Extent,
    /// Where their data lies, or `None` if they read as zeroes.
    pub place: Option<Place>,
}

/// The parts of a stack that a write needs.
pub struct Top<'a> {
    pub overlay: &'a mut Overlay,
    pub layer: &'a mut StackLayer,
    pub window_budget: &'a mut WindowBudget,
    pub flush_count: u64,
}

/// The open layers of a disk.
#[derive(Debug)]
pub struct Stack {
    pub size_bytes: u64,
    /// The merged map of the fixed layers.
    map: Arc<StackMap>,
    /// Every layer, by position.
    pub layers: Vec<StackLayer>,
    /// The writers of the layers that are overlays, bottom first.
    pub overlays: Vec<StackOverlay>,
    pub window_budget: WindowBudget,
    uses_mappings: bool,
    /// How many flushes have written back the top overlay's pages.
    pub flush_count: u64,
}

impl Stack {
    pub fn empty(uses_mappings: bool) -> Self {
        Self {
            size_bytes: 0,
            map: Arc::default(),
            layers: Vec::new(),
            overlays: Vec::new(),
            window_budget: WindowBudget::NONE,
            uses_mappings,
            flush_count: 0,
        }
    }

    /// Becomes `blueprint`, and keeps what it knows of the layers that stay. Returns the rest of
    /// the old stack, which is only fit to be closed.
    pub fn replace(&mut self, blueprint: Blueprint) -> Self {
        let mut old = std::mem::replace(self, Self::empty(self.uses_mappings));
        self.size_bytes = blueprint.size_bytes;
        self.map = blueprint.map;
        self.flush_count = old.flush_count;

        for member in blueprint.members {
            match member {
                Member::Fixed { id, data, frames } => {
                    let mut layer = StackLayer::fixed(id, data, frames);
                    if let Some(previous) = old.take_layer(id) {
                        layer.inherit_windows(previous);
                    }
                    self.layers.push(layer);
                }
                Member::Overlay { id, data, overlay } => {
                    self.push_overlay(StackLayer::overlay(id, data), *overlay);
                }
                Member::SameOverlay(id) => {
                    let (layer, overlay) = old
                        .take_overlay(id)
                        .expect("the blueprint names only overlays that we have");
                    self.push_overlay(layer, overlay);
                }
            }
        }

        if self.uses_mappings {
            self.window_budget =
                WindowBudget::remaining_after(self.layers.iter().map(|layer| &layer.windows));
        }
        old
    }

    /// Ends a stack that has been replaced. An overlay that is still in it will never be written again, so its
    /// last holes are punched now.
    pub fn close(mut self) {
        for entry in &mut self.overlays {
            entry.overlay.punch_all();
        }
    }

    fn push_overlay(&mut self, layer: StackLayer, overlay: Overlay) {
        let position = u8::try_from(self.layers.len()).expect("a stack has at most 128 layers");
        self.overlays.push(StackOverlay {
            id: layer.id,
            position,
            overlay,
        });
        self.layers.push(layer);
    }

    /// Takes a layer out of a stack that has been replaced, even one that was an overlay until now. This spoils the
    /// positions.
    fn take_layer(&mut self, id: LayerId) -> Option<StackLayer> {
        let at = self.layers.iter().position(|layer| layer.id == id)?;
        Some(self.layers.swap_remove(at))
    }

    /// Takes an overlay out of a stack that has been replaced. This spoils the positions.
    fn take_overlay(&mut self, id: LayerId) -> Option<(StackLayer, Overlay)> {
        let is_wanted = |layer: &StackLayer| layer.id == id && layer.is_overlay;
        let layer_at = self.layers.iter().position(is_wanted)?;
        let overlay_at = self.overlays.iter().position(|entry| entry.id == id)?;

        let layer = self.layers.swap_remove(layer_at);
        let entry = self.overlays.swap_remove(overlay_at);
        Some((layer, entry.overlay))
    }

    /// The run at the start of `within`.
    #[inline]
    pub fn first_run(&self, mut within: Extent) -> Run {
        for entry in self.overlays.iter().rev() {
            // Even if this overlay lacks the first block, the run ends where its next block starts.
            let (content, end) = entry.overlay.blocks().run(within);
            within.end = end;
            let place = match content {
                None => continue,
                Some(Content::Data) => Some(Place {
                    position: entry.position,
                    start: within.start,
                }),
                Some(Content::Zero) => None,
            };
            return Run {
                extent: within,
                place,
            };
        }

        let (place, end) = self.map.source(within);
        within.end = end;
        Run {
            extent: within,
            place,
        }
    }

    #[inline]
    pub fn layer(&self, position: u8) -> &StackLayer {
        &self.layers[usize::from(position)]
    }

    #[inline]
    pub fn layer_mut(&mut self, position: u8) -> &mut StackLayer {
        &mut self.layers[usize::from(position)]
    }

    /// The overlay that takes writes.
    #[inline]
    pub fn top(&mut self) -> Top<'_> {
        let entry = self.overlays.last_mut().expect("a disk has an overlay");
        Top {
            layer: &mut self.layers[usize::from(entry.position)],
            overlay: &mut entry.overlay,
            window_budget: &mut self.window_budget,
            flush_count: self.flush_count,
        }
    }

    pub fn find_overlay(&mut self, id: LayerId) -> Option<&mut Overlay> {
        let entry = self.overlays.iter_mut().find(|entry| entry.id == id)?;
        Some(&mut entry.overlay)
    }

    /// Whether the layer at this position may have lost writes to a failed sync.
    #[inline]
    pub fn has_failed(&self, position: u8) -> bool {
        self.overlays
            .iter()
            .any(|entry| entry.position == position && entry.overlay.has_failed())
    }

    /// Whether a flush has anything to do.
    pub fn is_dirty(&self) -> bool {
        self.overlays.iter().any(|entry| entry.overlay.is_dirty())
    }

    pub fn top_id(&self) -> Option<LayerId> {
        self.overlays.last().map(|entry| entry.id)
    }

    pub fn has_ready_holes(&self) -> bool {
        self.overlays
            .iter()
            .any(|entry| entry.overlay.has_ready_holes())
    }

    pub fn has_unflushed_holes(&self) -> bool {
        self.overlays
            .iter()
            .any(|entry| entry.overlay.has_unflushed_holes())
    }

    /// While the budget of mappings is spent, this closes from time to time those that are not in use.
    #[inline]
    pub fn close_idle_windows(&mut self, now: Instant) -> Option<ClosedWindows> {
        if !self.window_budget.is_sweep_due(now) {
            return None;
        }
        let mut closed = ClosedWindows::default();
        for layer in &mut self.layers {
            layer
                .windows
                .close_idle(&mut closed, &mut self.window_budget);
        }
        Some(closed)
    }

    /// Stops believing that any block is in memory.
    pub fn forget_residency(&mut self) {
        for layer in &mut self.layers {
            layer.windows.forget_residency();
        }
    }
}
