//! Gets stacks ready to be read on this host, and downloads those that it lacks.

use snapblk_cache::catalog::{Entry, Kind, Part, PartContents};
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs;

use super::host::Host;
use super::snapshotter;

/// A snapshot on this host, or else one that is pulled from the store.
pub fn find_or_pull(host: &Host, snapshot: &Reference) -> Result<Entry> {
    if let Some(entry) = host.find(snapshot)? {
        return entry.require_kind(Kind::Snapshot);
    }
    let job = jobs::Pull {
        reference: snapshot.clone(),
    };
    let pulled = snapshotter::run(host, job)
        .context(|| format!("cannot get \"{snapshot}\", which is not on this host"))?;
    Ok(pulled.entry)
}

/// The layers of one part of a record. Fails if the record lacks that part.
pub fn part_of(entry: &Entry, part: Part) -> Result<PartContents> {
    entry.record.part(part).ok_or_else(|| {
        Code::NotFound.error(format!(
            "\"{entry}\" has no suspended VM; only a snapshot from \"snapblk suspend\" or \
             \"snapblk snapshot --memory\" has one"
        ))
    })
}

/// Opens a stack for reading. Any of its blocks that this host lacks is fetched first.
pub fn open(host: &Host, layers: &[LayerId]) -> Result<Stack> {
    // The locks keep a layer from being evicted between its fetch and the second attempt.
    let mut locks = Vec::new();
    for &id in layers {
        locks.push(Layer::open(host.root(), id)?);
    }

    if let Ok(stack) = Stack::open(host.root(), layers) {
        return Ok(stack);
    }
    snapshotter::run(
        host,
        jobs::FetchShown {
            layers: layers.into(),
        },
    )?;
    Stack::open(host.root(), layers)
}

/// Downloads all that this host lacks of some layers.
pub fn fetch_missing(host: &Host, layers: &[LayerId]) -> Result<()> {
    let job = jobs::FetchMissing {
        layers: layers.into(),
    };
    snapshotter::run(host, job)
}
