//! `du`: the space that names use on this host or in the store, alone and shared.

use std::collections::HashMap;

use snapblk_cache::catalog::NameFilter;
use snapblk_cache::space::usage::{Tally, Usage};
use snapblk_cache::{Result, layer};
use snapblk_snapshotter::jobs;

use crate::engine::host::Host;
use crate::engine::snapshotter;

pub fn usage(host: &Host, filter: &NameFilter) -> Result<Usage> {
    let mut tally = Tally::default();
    let mut sizes = HashMap::new();
    let mut size_of = |id| {
        *sizes
            .entry(id)
            .or_insert_with(|| layer::allocated_bytes(host.root(), id))
    };
    for entry in host.catalog.list("")? {
        let layers = entry.record.all_layers();
        if filter.matches(&entry) {
            tally.add_selected(entry, layers.into_iter().map(|id| (id, size_of(id))));
        } else {
            tally.add_other(layers);
        }
    }
    Ok(tally.finish())
}

pub fn usage_remote(host: &Host, filter: NameFilter) -> Result<Usage> {
    snapshotter::run(host, jobs::Measure { filter })
}
