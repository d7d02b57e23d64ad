//! Frees the space of an overlay's blocks that held data and have been zeroed.
//!
//! A hole may be punched only while both copies of the map say zero. So a zeroed block waits for a flush, and
//! is forgotten if it is written again.

use std::mem;
use std::sync::Arc;

use rangemap::RangeSet;

use super::files::OverlayFiles;
use crate::host::medium;
use crate::model::block::{self, Block, Extent};

/// Past this many extents in either stage, further ones keep their space.
const MAX_EXTENTS: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct Holes {
    /// These have been zeroed since the last capture. Some may hold data again.
    unflushed: Vec<Extent>,
    /// Both maps say zero for these.
    ready: RangeSet<u32>,
}

impl Holes {
    pub fn has_unflushed(&self) -> bool {
        !self.unflushed.is_empty()
    }

    pub fn add_unflushed(&mut self, extent: Extent) {
        if self.unflushed.len() < MAX_EXTENTS {
            block::append(&mut self.unflushed, extent);
        }
    }

    pub fn take_unflushed(&mut self) -> Vec<Extent> {
        mem::take(&mut self.unflushed)
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn add_ready(&mut self, extent: Extent) {
        if self.ready.len() < MAX_EXTENTS {
            self.ready.insert(extent.start.0..extent.end.0);
        }
    }

    /// Notes that these blocks hold data again.
    #[inline]
    pub fn cancel(&mut self, extent: Extent) {
        if !self.ready.is_empty() && !extent.is_empty() {
            self.ready.remove(extent.start.0..extent.end.0);
        }
    }

    pub fn take_ready(&mut self, max_extents: usize) -> Vec<Extent> {
        let mut taken = Vec::new();
        while taken.len() < max_extents
            && let Some(range) = self.ready.first().cloned()
        {
            taken.push(Extent {
                start: Block(range.start),
                end: Block(range.end),
            });
            self.ready.remove(range);
        }
        taken
    }
}

/// Some holes to punch, on any thread. Nothing may write their blocks until that is done.
#[derive(Debug)]
pub struct Punch {
    pub(super) files: Arc<OverlayFiles>,
    pub(super) extents: Vec<Extent>,
}

impl Punch {
    /// The blocks.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// Frees their space. A hole that cannot be punched only costs space.
    pub fn run(&self) {
        for &extent in &self.extents {
            // Asking is much faster than punching a hole that an earlier writer has punched.
            if medium::may_have_data(&self.files.data, extent) {
                let _ = medium::punch(&self.files.data, extent);
            }
        }
    }
}
