//! `diff`: the blocks in which two snapshots differ.

use snapblk_cache::Result;
use snapblk_cache::catalog::Entry;
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::name::Reference;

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
    let open = |reference| {
        let entry = transfer::find_or_pull(host, reference)?;
        transfer::open(host, &entry.record.layers).map(|stack| (entry, stack))
    };
    let ((from, old), (to, new)) = (open(from)?, open(to)?);
    let size_bytes = from.record.size_bytes.max(to.record.size_bytes);
    let differing = snapblk_cache::layer::diff::diff(&old, &new)?;
    let extents = differing.all().iter().map(|&(extent, content)| {
        let offset_bytes = extent.start.offset();
        Changed {
            offset_bytes,
            length_bytes: extent
                .end
                .offset()
                .min(size_bytes)
                .saturating_sub(offset_bytes),
            zero: content == Content::Zero,
        }
    });
    let extents: Vec<Changed> = extents.collect();
    Ok(Difference {
        from,
        to,
        changed_bytes: extents.iter().map(|changed| changed.length_bytes).sum(),
        extents,
    })
}
