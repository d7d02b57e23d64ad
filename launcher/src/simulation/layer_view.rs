//! What can be read of one layer, and what a stack of such layers holds. It shares no logic with the product's map.

use std::collections::BTreeMap;
use std::rc::Rc;

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::id::LayerId;

use super::contents::{self, Contents, Tag};

#[derive(Default)]
pub struct LayerView {
    pub extents: Extents,
    /// The data blocks that can be read.
    tags: BTreeMap<Block, Tag>,
}

impl LayerView {
    /// Notes the bytes of some of its data blocks.
    pub fn add(&mut self, extent: Extent, bytes: &[u8]) {
        let tags = bytes.chunks(BLOCK_BYTES).map(contents::tag_of);
        self.tags.extend(blocks(extent).zip(tags));
    }
}

/// The contents of a stack, if each block that shows can be read. A layer has a view for each place that has any of it.
pub fn stack_up(layers: &[(LayerId, Vec<Rc<LayerView>>)]) -> Option<Contents> {
    let mut sources = BTreeMap::new();
    for (id, views) in layers {
        let extents = &views.first()?.extents;
        if !extents.references().is_empty() {
            sources.clear();
        }
        for reference in extents.references() {
            let in_donor = blocks(reference.in_donor()).map(|block| (reference.donor, block));
            sources.extend(blocks(reference.extent).zip(in_donor));
        }
        for block in extents.of(Content::Zero).flat_map(blocks) {
            sources.remove(&block);
        }
        sources.extend(
            extents
                .of(Content::Data)
                .flat_map(blocks)
                .map(|block| (block, (*id, block))),
        );
    }

    let mut contents = Contents::default();
    for (block, (source, in_source)) in sources {
        let (_, views) = layers.iter().find(|(id, _)| *id == source)?;
        contents.set(
            block,
            *views.iter().find_map(|view| view.tags.get(&in_source))?,
        );
    }
    Some(contents)
}

fn blocks(extent: Extent) -> impl Iterator<Item = Block> {
    (extent.start.0..extent.end.0).map(Block)
}
