//! `diff`: the blocks in which two snapshots differ.

use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Error, Result, layer};
use snapblk_snapshotter::jobs;

use crate::engine::host::Host;
use crate::engine::restore::Base;
use crate::engine::{background, snapshotter};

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
    let from = Base::find(host, from)?;
    let to = Base::find(host, to)?;
    let compared = compare(host, &from.entry.record, &to.entry.record);
    let (from, to) = (from.into_entry(), to.into_entry());
    background::release_holds(host);
    let differing = compared?;

    let size_bytes = from.record.size_bytes.max(to.record.size_bytes);
    let mut extents = Vec::new();
    for &(extent, content) in differing.all() {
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

fn compare(host: &Host, old: &Record, new: &Record) -> Result<Extents> {
    let open_both = || {
        Ok::<_, Error>((
            Stack::open(host.root(), &old.layers)?,
            Stack::open(host.root(), &new.layers)?,
        ))
    };
    let (old, new) = match open_both() {
        Ok(stacks) => stacks,
        Err(_) => {
            snapshotter::run(
                host,
                jobs::FetchDiffering {
                    old: old.layers.clone(),
                    new: new.layers.clone(),
                },
            )?;
            (open_in_part(host, old)?, open_in_part(host, new)?)
        }
    };
    let candidates = layer::diff::candidates(&old, &new);
    Ok(layer::diff::diff(&old, &new, &candidates)?)
}

fn open_in_part(host: &Host, record: &Record) -> Result<Stack> {
    let stack = Stack::open_begun(host.root(), &record.layers)?;
    stack.ok_or_else(|| Code::Busy.error("one of its layers is being replaced; try again"))
}
