//! The layers that a disk is served from, and the plan: which of them serves each block.

use std::fs::File;
use std::sync::Arc;

use snapblk_cache::layer::Arrivals;
use snapblk_cache::layer::overlay::Overlay;
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::model::block::{Block, Extent};
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::LayerId;

use crate::io::{Budget, Windows};

/// One layer of a new stack.
#[derive(Debug)]
pub enum Member {
    /// A layer that no guest writes, with its map of frames if it is still being filled.
    Fixed {
        id: LayerId,
        data: File,
        arrivals: Option<Arrivals>,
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
    pub map: StackMap,
    /// Bottom first. The last is the overlay that takes writes, and any others await their seal.
    pub members: Vec<Member>,
}

/// One layer's data file, and what we know of its blocks.
#[derive(Debug)]
pub struct Source {
    pub id: LayerId,
    pub file: Arc<File>,
    pub windows: Windows,
    pub is_overlay: bool,
    /// Until a layer's frames have all arrived, its file has holes that are not zeroes.
    pub arrivals: Option<Arrivals>,
}

impl Source {
    fn new(id: LayerId, data: File, is_overlay: bool, arrivals: Option<Arrivals>) -> Self {
        Self {
            id,
            file: Arc::new(data),
            windows: Windows::default(),
            is_overlay,
            arrivals,
        }
    }
}

#[derive(Debug)]
pub struct Stack {
    pub size_bytes: u64,
    map: StackMap,
    /// Every layer, by position.
    pub sources: Vec<Source>,
    /// The overlays, each with its position, bottom first.
    pub overlays: Vec<(u8, Overlay)>,
    pub budget: Budget,
    mapped: bool,
    /// How many flushes have cleaned the top overlay's pages.
    pub flushes: u64,
}

impl Stack {
    pub fn empty(mapped: bool) -> Self {
        let budget = Budget::left(mapped, [].into_iter());
        Self {
            size_bytes: 0,
            map: StackMap::default(),
            sources: Vec::new(),
            overlays: Vec::new(),
            budget,
            mapped,
            flushes: 0,
        }
    }

    /// Becomes `blueprint`, keeping what it knows of the layers that stay. Returns the rest.
    pub fn replace(&mut self, blueprint: Blueprint) -> Self {
        let mut old = std::mem::replace(self, Self::empty(self.mapped));
        let mut sources: Vec<Option<Source>> = old.sources.drain(..).map(Some).collect();
        let find = |sources: &[Option<Source>], id, is_overlay| {
            sources.iter().position(|source| {
                source
                    .as_ref()
                    .is_some_and(|s| s.id == id && s.is_overlay == is_overlay)
            })
        };
        for (position, member) in (0..).zip(blueprint.members) {
            let source = match member {
                Member::Fixed { id, data, arrivals } => {
                    let kept = find(&sources, id, false).and_then(|at| sources[at].take());
                    let windows = kept.map(|kept| kept.windows).unwrap_or_default();
                    Source {
                        windows,
                        ..Source::new(id, data, false, arrivals)
                    }
                }
                Member::Overlay { id, data, overlay } => {
                    self.overlays.push((position, *overlay));
                    Source::new(id, data, true, None)
                }
                Member::SameOverlay(id) => {
                    let at = find(&sources, id, true)
                        .expect("the blueprint names only overlays that we have");
                    let same = old
                        .overlays
                        .extract_if(.., |overlay| usize::from(overlay.0) == at);
                    self.overlays
                        .extend(same.map(|(_, overlay)| (position, overlay)));
                    sources[at].take().expect("it was just found")
                }
            };
            self.sources.push(source);
        }
        (self.size_bytes, self.map, self.flushes) =
            (blueprint.size_bytes, blueprint.map, old.flushes);
        self.budget = Budget::left(
            self.mapped,
            self.sources.iter().map(|source| &source.windows),
        );
        old.sources.extend(sources.into_iter().flatten());
        old
    }

    /// The position of the layer whose data the first blocks of `within` read as, or `None` for
    /// zeroes, and where that stops being so.
    #[inline]
    pub fn plan(&self, mut within: Extent) -> (Option<u8>, Block) {
        for (position, overlay) in self.overlays.iter().rev() {
            match overlay.blocks().run(within) {
                (Some(content), end) => {
                    return ((content == Content::Data).then_some(*position), end);
                }
                (None, end) => within.end = end,
            }
        }
        self.map.source(within)
    }

    /// The overlay that takes writes, its data file, and the budget for its windows.
    #[inline]
    pub fn top(&mut self) -> (&mut Overlay, &mut Source, &mut Budget) {
        let (position, overlay) = self.overlays.last_mut().expect("a disk has an overlay");
        (
            overlay,
            &mut self.sources[usize::from(*position)],
            &mut self.budget,
        )
    }

    /// Whether the layer at this position may have lost writes to a failed sync.
    #[inline]
    pub fn has_failed(&self, layer: u8) -> bool {
        self.overlays
            .iter()
            .any(|(position, overlay)| *position == layer && overlay.has_failed())
    }

    pub fn is_dirty(&self) -> bool {
        self.overlays.iter().any(|(_, overlay)| overlay.is_dirty())
    }

    pub fn forget_residency(&mut self) {
        self.sources
            .iter_mut()
            .for_each(|source| source.windows.forget());
    }
}
