//! `ls`: what this host, or the store, has.

use serde::Serialize;
use snapblk_cache::Result;
use snapblk_cache::catalog::Entry;
use snapblk_snapshotter::job::Job;

use super::{inspect, snapshotter};
use crate::host::Host;

#[derive(Debug, Serialize)]
pub struct Listing {
    pub entries: Vec<Listed>,
}

#[derive(Debug, Serialize)]
pub struct Listed {
    #[serde(flatten)]
    pub entry: Entry,
    /// The space on this host that only this record holds. Not known for the store's.
    pub exclusive_bytes: Option<u64>,
    /// Whether a store has it.
    pub pushed: bool,
}

pub fn list(host: &Host, prefix: &str, remote: bool) -> Result<Listing> {
    let entries = if remote {
        let entries: Vec<Entry> = snapshotter::run(host, Job::List { prefix: prefix.into() }, None)?;
        entries.into_iter().map(|entry| Listed { entry, exclusive_bytes: None, pushed: true }).collect()
    } else {
        let describe = |entry: Entry| {
            let exclusive_bytes = Some(inspect::exclusive_bytes(host, &entry.record)?);
            Ok(Listed {
                exclusive_bytes,
                pushed: !host.catalog.generations(entry.record.id)?.is_empty(),
                entry,
            })
        };
        host.catalog.list(prefix)?.into_iter().map(describe).collect::<Result<_>>()?
    };
    Ok(Listing { entries })
}
