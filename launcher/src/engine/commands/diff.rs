//! `diff`: the blocks in which two snapshots differ.

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Result, layer};

use crate::engine::host::Host;
use crate::engine::transfer;

#[derive(Debug)]
pub struct Difference {
    pub from: Entry,
    pub to: Entry,
    pub changed_bytes: u64,
    pub extents: Vec<Changed>,
}

#[derive(Debug)]
pub struct Changed {
    pub offset_bytes: u64,
    pub length_bytes: u64,
    /// Whether the second snapshot has only zeroes there.
    pub zero: bool,
}

pub fn diff(host: &Host, from: &Reference, to: &Reference) -> Result<Difference> {
    let from = transfer::find_or_pull(host, from)?;
    let old = transfer::open(host, &from.record.layers)?;
    let to = transfer::find_or_pull(host, to)?;
    let new = transfer::open(host, &to.record.layers)?;

    let size_bytes = from.record.size_bytes.max(to.record.size_bytes);
    let mut extents = Vec::new();
    for &(extent, content) in layer::diff::diff(&old, &new)?.all() {
        let offset_bytes = extent.start.offset();
        // A disk may end in the middle of its last block.
        let end_bytes = extent.end.offset().min(size_bytes);
        extents.push(Changed {
            offset_bytes,
            length_bytes: end_bytes.saturating_sub(offset_bytes),
            zero: content == Content::Zero,
        });
    }

    Ok(Difference {
        from,
        to,
        changed_bytes: extents.iter().map(|changed| changed.length_bytes).sum(),
        extents,
    })
}
