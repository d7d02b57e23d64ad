//! `ls`: what this host, or the store, has.

use std::collections::HashMap;

use serde::Serialize;
use snapblk_cache::catalog::{Entry, Persistence, Record, Standing};
use snapblk_cache::id::LayerId;
use snapblk_cache::residency::Residency;
use snapblk_cache::{Result, layer};
use snapblk_snapshotter::job::{Inventory, Job, Stored};

use super::{inspect, snapshotter};
use crate::host::Host;

/// Which names to list.
#[derive(Debug, Default)]
pub struct Filter {
    pub prefix: String,
    /// Each key must be there, with the value if one is given.
    pub labels: Vec<(String, Option<String>)>,
    pub unpushed: bool,
}

#[derive(Debug, Serialize)]
pub struct Listing {
    pub entries: Vec<Listed>,
    /// The space on this host that only the names with the prefix hold. Not known for the store's.
    pub exclusive_bytes: Option<u64>,
    /// The generations that only a later release can read.
    pub unsupported: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Listed {
    #[serde(flatten)]
    pub entry: Entry,
    /// The space on this host that only this record holds. Not known for the store's.
    pub exclusive_bytes: Option<u64>,
    #[serde(flatten)]
    pub whereabouts: Whereabouts,
}

/// Where a record's data is.
#[derive(Debug, Serialize)]
pub struct Whereabouts {
    /// Whether a store has all of it.
    pub pushed: bool,
    #[serde(flatten)]
    pub residency: Residency,
    pub resident_share: f64,
    pub pinned: bool,
    pub persistence: Option<Persistence>,
}

impl Whereabouts {
    pub fn of(host: &Host, entry: &Entry, residency: Residency) -> Result<Self> {
        let (id, persistence) = (entry.record.id, host.catalog.persistence(entry.record.id)?);
        let pushed = match &persistence {
            Some(Persistence { state: Standing::Clean, snapshot: Some(last), .. }) => {
                !host.catalog.generations(*last)?.is_empty()
            }
            Some(known) => known.state == Standing::Diverged,
            None => entry.generation.is_some() || !host.catalog.generations(id)?.is_empty(),
        };
        Ok(Self {
            pushed,
            residency,
            resident_share: residency.share(),
            pinned: host.catalog.is_pinned(id)?,
            persistence,
        })
    }
}

pub fn list(host: &Host, filter: &Filter, remote: bool) -> Result<Listing> {
    let (prefix, mut entries) = (&filter.prefix, Vec::new());
    let Inventory { stored, unsupported } = match remote {
        true => snapshotter::run(host, Job::List { prefix: prefix.clone() }, None)?,
        false => {
            let here = host.catalog.list(prefix)?.into_iter();
            let stored = here.map(|entry| Stored { entry, data_bytes: Vec::new() }).collect();
            Inventory { stored, unsupported: Vec::new() }
        }
    };
    let mut known = HashMap::<LayerId, Residency>::new();
    for Stored { entry, data_bytes } in
        stored.into_iter().filter(|found| filter.has_labels(&found.entry.record))
    {
        let residency_of = |(at, &id): (usize, &LayerId)| match known.get(&id) {
            Some(&residency) => Ok(residency),
            None => Residency::of(&host.catalog, id, data_bytes.get(at).copied())
                .inspect(|&new| _ = known.insert(id, new)),
        };
        let residency = entry.record.all_layers().iter().enumerate().map(residency_of).sum::<Result<_>>()?;
        let whereabouts = Whereabouts::of(host, &entry, residency)?;
        if !(filter.unpushed && whereabouts.pushed) {
            let exclusive_bytes =
                (!remote).then(|| inspect::exclusive_bytes(host, &entry.record)).transpose()?;
            entries.push(Listed { entry, exclusive_bytes, whereabouts });
        }
    }
    let exclusive = (!remote).then(|| host.catalog.layers_only_under(prefix)).transpose()?;
    let exclusive_bytes =
        exclusive.map(|layers| layers.iter().map(|&id| layer::allocated_bytes(host.root(), id)).sum());
    Ok(Listing { entries, exclusive_bytes, unsupported })
}

impl Filter {
    fn has_labels(&self, record: &Record) -> bool {
        let has = |(key, wanted): &(String, Option<String>)| {
            record
                .details
                .labels
                .get(key)
                .is_some_and(|value| wanted.as_ref().is_none_or(|wanted| wanted == value))
        };
        self.labels.iter().all(has)
    }
}
