//! What `rm` is to remove.

use std::collections::BTreeSet;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Edit, Entry};
use snapblk_cache::model::name::Reference;
use snapblk_snapshotter::jobs::Selection;

use crate::engine::host::Host;
use crate::engine::lookup;

/// How many selected entries one transaction removes, while other commands wait.
const BATCH_ENTRIES: usize = 64;

pub enum Target {
    /// Whatever this means at the time of the removal. It is never `NAME@latest`.
    Named(Reference),
    /// An entry that a filter has selected. Its name could come to mean one that the filter would not select.
    Selected(Box<Entry>),
}

impl Target {
    pub fn all_of(host: &Host, selection: Selection) -> Result<Vec<Self>> {
        let mut targets = Vec::new();
        match selection {
            Selection::References(given) => {
                // Once a reference has been removed, it could mean another store's generation. So one
                // that is given twice counts once.
                let mut seen = BTreeSet::new();
                for reference in &given {
                    let resolved = lookup::resolve_latest(host, reference)?;
                    if seen.insert(resolved.to_string()) {
                        targets.push(Self::Named(resolved));
                    }
                }
            }
            Selection::Matching(filters) => {
                for filter in &filters {
                    let mut entries = host.catalog.list(&filter.prefix)?;
                    entries.retain(|entry| filter.matches(entry));
                    targets.extend(entries.into_iter().map(Box::new).map(Self::Selected));
                }
            }
        }
        Ok(targets)
    }

    /// The targets of each transaction. Names that were given one by one go together, and a filter can select any
    /// number.
    pub fn batches(targets: &[Self]) -> Vec<&[Self]> {
        match targets.first() {
            Some(Self::Selected(_)) => targets.chunks(BATCH_ENTRIES).collect(),
            _ => vec![targets],
        }
    }

    /// Fails if a name does not exist.
    pub fn get(&self, host: &Host) -> Result<Entry> {
        match self {
            Self::Named(reference) => host.catalog.get(reference, &host.store),
            Self::Selected(entry) => Ok((**entry).clone()),
        }
    }

    /// Every entry that it can mean.
    pub fn entries(&self, catalog: &Catalog, store: &str) -> Result<Vec<Entry>> {
        let reference = match self {
            Self::Named(reference) => reference,
            Self::Selected(entry) => &Reference::Id(entry.record.id),
        };
        let Some(found) = catalog.find(reference, store)? else {
            return Ok(Vec::new());
        };

        // A bare name that leads to a generation stands for all the generations of that name.
        if matches!(reference, Reference::Name(_)) && found.generation.is_some() {
            let mut entries = catalog.list(found.name.as_str())?;
            entries.retain(|entry| entry.name == found.name);
            return Ok(entries);
        }
        Ok(vec![found])
    }

    /// Returns the entries that have gone. A target that was given twice has none the second time.
    pub fn remove(&self, edit: &Edit<'_>, store: &str) -> Result<Vec<Entry>> {
        let catalog = edit.catalog();
        match self {
            Self::Named(reference) if catalog.find(reference, store)?.is_none() => Ok(Vec::new()),
            Self::Named(reference) => edit.remove(reference, store),
            Self::Selected(entry) => edit.remove_entry(entry),
        }
    }
}
