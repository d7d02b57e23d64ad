//! `ls`: the disks and snapshots that this host has, or the generations that the store has.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Record};
use snapblk_snapshotter::jobs;

use crate::engine::host::Host;
use crate::engine::location::{self, Location, Locator};
use crate::engine::snapshotter;

/// Which names to list.
#[derive(Debug, Default)]
pub struct Filter {
    pub prefix: String,
    /// A record must have each of these keys, with the value if one is given.
    pub labels: Vec<(String, Option<String>)>,
    /// Whether to list only what would be lost with this host.
    pub unpushed: bool,
}

impl Filter {
    fn matches_labels(&self, record: &Record) -> bool {
        self.labels.iter().all(|(key, wanted)| {
            let Some(value) = record.details.labels.get(key) else {
                return false;
            };
            wanted.as_ref().is_none_or(|wanted| wanted == value)
        })
    }
}

#[derive(Debug)]
pub struct Listing {
    pub entries: Vec<Listed>,
    /// The space that only the names with the prefix use. It is not known for a store.
    pub exclusive_bytes: Option<u64>,
    /// The generations that only a later release can read.
    pub unsupported: Vec<String>,
}

#[derive(Debug)]
pub struct Listed {
    pub entry: Entry,
    /// The space that only this record uses. It is not known for a store.
    pub exclusive_bytes: Option<u64>,
    pub location: Location,
}

pub fn list(host: &Host, filter: &Filter) -> Result<Listing> {
    let mut locator = Locator::new(host);
    let mut entries = Vec::new();
    for entry in host.catalog.list(&filter.prefix)? {
        if !filter.matches_labels(&entry.record) {
            continue;
        }
        let location = locator.locate(&entry.record)?;
        if filter.unpushed && location.is_pushed() {
            continue;
        }
        entries.push(Listed {
            exclusive_bytes: Some(location::exclusive_bytes(host, &entry.record)?),
            entry,
            location,
        });
    }

    let exclusive_layers = host.catalog.layers_only_under(&filter.prefix)?;
    Ok(Listing {
        entries,
        exclusive_bytes: Some(location::allocated_bytes(host, &exclusive_layers)),
        unsupported: Vec::new(),
    })
}

pub fn list_remote(host: &Host, filter: &Filter) -> Result<Listing> {
    let job = jobs::List {
        prefix: filter.prefix.clone(),
    };
    let inventory = snapshotter::run(host, job)?;

    let mut locator = Locator::new(host);
    let mut entries = Vec::new();
    for generation in inventory.stored {
        let record = &generation.entry.record;
        if !filter.matches_labels(record) {
            continue;
        }
        entries.push(Listed {
            location: locator.locate_generation(record, &generation.data_bytes)?,
            entry: generation.entry,
            exclusive_bytes: None,
        });
    }

    Ok(Listing {
        entries,
        exclusive_bytes: None,
        unsupported: inventory.unsupported,
    })
}
