//! `ls`: the disks and snapshots that this host has, or the generations that the store has.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, NameFilter};
use snapblk_snapshotter::jobs;

use crate::engine::host::Host;
use crate::engine::location::{self, Location, Locator};
use crate::engine::snapshotter;

/// Which names to list.
#[derive(Debug, Default)]
pub struct Filter {
    pub names: NameFilter,
    /// Whether to list only what would be lost with this host.
    pub unpushed: bool,
}

#[derive(Debug)]
pub struct Listing {
    pub entries: Vec<Listed>,
    /// The space that only the names with the prefix use.
    pub exclusive_bytes: u64,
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
    for entry in host.catalog.list(&filter.names.prefix)? {
        if !filter.names.matches(&entry) {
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

    let exclusive_layers = host.catalog.layers_only_under(&filter.names.prefix)?;
    Ok(Listing {
        entries,
        exclusive_bytes: location::allocated_bytes(host, &exclusive_layers),
    })
}

/// Visits the store's generations in order, and returns those that cannot be read.
pub fn list_remote(
    host: &Host,
    filter: &Filter,
    mut visit: impl FnMut(Listed) -> Result<()>,
) -> Result<jobs::Unreadable> {
    let job = jobs::List {
        prefix: filter.names.prefix.clone(),
    };
    let mut locator = Locator::new(host);
    snapshotter::run_streaming(host, job, |generation| {
        if !filter.names.matches(&generation.entry) {
            return Ok(());
        }
        let record = &generation.entry.record;
        visit(Listed {
            location: locator.locate_generation(record, &generation.data_bytes)?,
            entry: generation.entry,
            exclusive_bytes: None,
        })
    })
}
