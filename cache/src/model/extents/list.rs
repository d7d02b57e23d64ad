//! A layer's extent list, in memory.

use super::references::BlockReference;
use crate::model::block::{BLOCK_BYTES, Block, Extent};
use crate::model::limits::MAX_EXTENTS;
use crate::{Code, Result};

/// What a layer holds for a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// The bytes in its data file.
    Data,
    /// Zeroes, which hide whatever lies below and take no space.
    Zero,
}

/// Extents in disk order, none overlapping another. A layer of references has those in their place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extents {
    entries: Vec<(Extent, Content)>,
    references: Vec<BlockReference>,
}

impl Extents {
    pub(super) fn with_capacity(extents: usize) -> Self {
        Self {
            entries: Vec::with_capacity(extents),
            references: Vec::new(),
        }
    }

    /// A list of these extents, which may come in any order. None may overlap another.
    pub fn of_unsorted(data: &[Extent], zeroes: &[Extent]) -> Self {
        let data = data.iter().map(|&extent| (extent, Content::Data));
        let zeroes = zeroes.iter().map(|&extent| (extent, Content::Zero));
        let mut entries: Vec<_> = data.chain(zeroes).collect();
        entries.sort_unstable_by_key(|(extent, _)| extent.start);

        let mut extents = Self::default();
        for (extent, content) in entries {
            extents.push(extent, content);
        }
        extents
    }

    /// The list of a layer of references. They are in disk order, and none overlaps another.
    pub fn of_references(references: impl IntoIterator<Item = BlockReference>) -> Self {
        let mut joined: Vec<BlockReference> = Vec::new();
        for reference in references {
            match joined.last_mut() {
                Some(last) if last.is_continued_by(&reference) => {
                    last.extent.end = reference.extent.end
                }
                _ => joined.push(reference),
            }
        }
        Self {
            entries: Vec::new(),
            references: joined,
        }
    }

    /// Its references. A layer that has any has no blocks of its own.
    pub fn references(&self) -> &[BlockReference] {
        &self.references
    }

    /// Adds an extent that lies after all the others. It joins the last one if it continues that.
    pub fn push(&mut self, extent: Extent, content: Content) {
        debug_assert!(!extent.is_empty() && self.end() <= extent.start);
        if let Some((last, last_content)) = self.entries.last_mut()
            && last.end == extent.start
            && *last_content == content
        {
            last.end = extent.end;
        } else {
            self.entries.push((extent, content));
        }
    }

    /// Every extent.
    pub fn all(&self) -> &[(Extent, Content)] {
        &self.entries
    }

    /// The extents with this content.
    pub fn of(&self, wanted: Content) -> impl DoubleEndedIterator<Item = Extent> + Clone + '_ {
        self.entries
            .iter()
            .filter(move |(_, content)| *content == wanted)
            .map(|(extent, _)| *extent)
    }

    /// The total length of the extents with this content.
    pub fn bytes(&self, content: Content) -> u64 {
        self.of(content)
            .map(|extent| u64::from(extent.blocks()) * BLOCK_BYTES as u64)
            .sum()
    }

    /// The length of all its blocks: written, zeroed or referred to.
    pub fn changed_bytes(&self) -> u64 {
        let referred = self
            .references
            .iter()
            .map(|reference| reference.extent.bytes() as u64);
        self.bytes(Content::Data) + self.bytes(Content::Zero) + referred.sum::<u64>()
    }

    /// The block after the last one that the layer holds.
    pub fn end(&self) -> Block {
        match (self.entries.last(), self.references.last()) {
            (Some((last, _)), _) => last.end,
            (None, Some(last)) => last.extent.end,
            (None, None) => Block(0),
        }
    }

    /// Whether one data extent has all of these blocks.
    pub fn has_data(&self, wanted: Extent) -> bool {
        let found = self
            .entries
            .partition_point(|(extent, _)| extent.end <= wanted.start);
        match self.entries.get(found) {
            Some((extent, Content::Data)) => {
                extent.start <= wanted.start && wanted.end <= extent.end
            }
            Some((_, Content::Zero)) | None => false,
        }
    }

    /// The block after the last one that holds data. The data file must reach at least this far.
    pub fn data_end(&self) -> Block {
        match self.of(Content::Data).next_back() {
            Some(last) => last.end,
            None => Block(0),
        }
    }

    /// Fails if there are more extents than a VHS can list.
    pub fn check_listable(&self) -> Result<()> {
        if self.entries.len() <= MAX_EXTENTS {
            return Ok(());
        }
        Err(Code::Failed.error(format!(
            "the layer has {} separate extents, and a VHS holds at most {MAX_EXTENTS}; \
             \"snapblk flatten\" makes a copy of the snapshot that can be pushed",
            self.entries.len()
        )))
    }

    /// Joins extents across their shortest gaps, until at most `max_extents` are left.
    /// `max_extents` must be at least one.
    ///
    /// The gaps then count as data. So every extent must be data, and the gaps must read as zeroes:
    /// this is for a stack with nothing below it.
    pub fn bridge_gaps(&mut self, max_extents: usize) {
        let mut longest_gap = 1;
        while self.entries.len() > max_extents {
            let mut excess = self.entries.len() - max_extents;
            self.entries.dedup_by(|(later, _), (earlier, _)| {
                let is_bridged = excess > 0 && later.start - earlier.end <= longest_gap;
                if is_bridged {
                    earlier.end = later.end;
                    excess -= 1;
                }
                is_bridged
            });
            longest_gap = longest_gap.saturating_mul(2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::limits::MAX_BLOCKS;

    #[test]
    fn the_shortest_gaps_are_bridged_and_no_more_than_need_be() {
        let bridged = |most| {
            let mut extents = Extents::default();
            for start in [0, 100, 102, 110, 112, MAX_BLOCKS - 1] {
                extents.push(Extent::new(Block(start), 1), Content::Data);
            }
            extents.bridge_gaps(most);
            Vec::from_iter(
                extents
                    .of(Content::Data)
                    .map(|extent| (extent.start.0, extent.end.0)),
            )
        };
        let last = (MAX_BLOCKS - 1, MAX_BLOCKS);
        assert_eq!(bridged(6).len(), 6);
        assert_eq!(
            bridged(5),
            [(0, 1), (100, 103), (110, 111), (112, 113), last]
        );
        assert_eq!(bridged(3), [(0, 1), (100, 113), last]);
        assert_eq!(bridged(1), [(0, MAX_BLOCKS)]);
    }
}
