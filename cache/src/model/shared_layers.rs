//! Which layers at the bottom of a stack it has in common with other stacks, and so does not merge.
//!
//! ```text
//! | donors | references | the image's own layers | its ancestors' writes | its own writes |
//! └───────────────── image ──────────────────────┘
//! └────────────────────────────── inherited ─────────────────────────────┘
//! ```

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::limits::MAX_IMAGE_LAYERS;

/// How the layers of a stack divide. Each number counts layers from the bottom.
#[derive(Clone, Copy, Debug, Eq, Serialize, Deserialize)]
pub struct SharedLayers {
    /// If the stack has a layer of references, how many donors lie below it.
    pub donors: Option<usize>,
    /// How many layers an import has made or used. No merge that shortens a stack takes them.
    pub image: usize,
    /// How many layers the disk was created with. They are merged only when the stack is full.
    pub inherited: usize,
}

/// What holds for a stack that has no such numbers, because the first release wrote its record.
impl Default for SharedLayers {
    fn default() -> Self {
        Self::of_image(1, None)
    }
}

/// The first release drops these numbers from a record, which is still the same record without them. It
/// cannot read a record that has references.
impl PartialEq for SharedLayers {
    fn eq(&self, other: &Self) -> bool {
        self.donors == other.donors
    }
}

impl SharedLayers {
    /// For a stack that an import has just made.
    pub fn of_image(layers: usize, donors: Option<usize>) -> Self {
        Self {
            donors,
            image: layers,
            inherited: layers,
        }
    }

    /// For a disk that is put on a stack of this depth, to which the other numbers apply.
    #[must_use]
    pub fn forked_at(self, depth: usize) -> Self {
        Self {
            image: self.image.min(depth),
            inherited: depth,
            ..self
        }
    }

    /// For a stack in which the layers at these positions have been merged into one. They include either
    /// all of the image's layers or none.
    #[must_use]
    pub fn after_merge(self, run: Range<usize>) -> Self {
        if run.start < self.image {
            return Self::default();
        }
        let inherited = if run.end <= self.inherited {
            self.inherited - (run.len() - 1)
        } else {
            self.inherited.min(run.start)
        };
        Self { inherited, ..self }
    }

    /// Whether the stack has a layer of references.
    pub fn has_references(&self) -> bool {
        self.donors.is_some()
    }

    /// Whether the numbers may be left out of a record.
    pub fn is_default(&self) -> bool {
        let default = Self::default();
        (self.donors, self.image, self.inherited)
            == (default.donors, default.image, default.inherited)
    }

    /// Whether the numbers can be those of a snapshot's stack of this depth.
    pub fn is_possible(&self, depth: usize) -> bool {
        let is_in_order =
            self.donors.is_none_or(|donors| donors < self.image) && self.image <= self.inherited;
        self.is_default()
            || (is_in_order && self.inherited <= depth && self.image <= MAX_IMAGE_LAYERS)
    }
}
