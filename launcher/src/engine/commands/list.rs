//! `ls`: what this host, or the store, has.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};

use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::persistence::{Persistence, Standing};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::{Result, layer};
use snapblk_snapshotter::jobs::{self, Inventory};

use super::inspect;
use crate::engine::host::Host;
use crate::engine::snapshotter;

/// Which names to list.
#[derive(Debug, Default)]
pub struct Filter {
    pub prefix: String,
    /// Each key must be there, with the value if one is given.
    pub labels: Vec<(String, Option<String>)>,
    pub unpushed: bool,
}

#[derive(Debug)]
pub struct Listing {
    pub entries: Vec<Listed>,
    /// The space on this host that only the names with the prefix hold. Not known for the store's.
    pub exclusive_bytes: Option<u64>,
    /// The generations that only a later release can read.
    pub unsupported: Vec<String>,
}

#[derive(Debug)]
pub struct Listed {
    pub entry: Entry,
    /// The space on this host that only this record holds. Not known for the store's.
    pub exclusive_bytes: Option<u64>,
    pub whereabouts: Whereabouts,
}

/// Where a record's data is.
#[derive(Debug)]
pub struct Whereabouts {
    /// Whether a store that outlasts the root has all of it.
    pub pushed: bool,
    pub stored: Stored,
    pub residency: Residency,
    pub resident_share: f64,
    pub pinned: bool,
    pub persistence: Option<Persistence>,
}

/// Finds out where records are, and asks of each layer only once.
pub struct Survey<'a> {
    host: &'a Host,
    residency: HashMap<LayerId, Residency>,
    stored: HashMap<LayerId, Stored>,
}

impl<'a> Survey<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self {
            host,
            residency: HashMap::new(),
            stored: HashMap::new(),
        }
    }

    /// Of a record on this host.
    pub fn of(&mut self, record: &Record) -> Result<Whereabouts> {
        let persistence = self.host.catalog.persistence(record.id)?;
        let stored = self.stored(record, persistence.as_ref())?;
        self.whereabouts(record, &[], stored, persistence)
    }

    /// Of a generation that the store has just listed, with the length of each layer's data.
    fn of_generation(&mut self, record: &Record, data_bytes: &[u64]) -> Result<Whereabouts> {
        self.whereabouts(
            record,
            data_bytes,
            Stored::at(&self.host.catalog, &self.host.store),
            None,
        )
    }

    fn whereabouts(
        &mut self,
        record: &Record,
        data_bytes: &[u64],
        stored: Stored,
        persistence: Option<Persistence>,
    ) -> Result<Whereabouts> {
        let mut parts = Vec::new();
        for (at, id) in record.all_layers().into_iter().enumerate() {
            parts.push(match self.residency.entry(id) {
                Occupied(known) => *known.get(),
                Vacant(place) => *place.insert(Residency::of(
                    &self.host.catalog,
                    id,
                    data_bytes.get(at).copied(),
                )?),
            });
        }
        let residency: Residency = parts.into_iter().sum();
        Ok(Whereabouts {
            pushed: stored == Stored::Outside,
            stored,
            residency,
            resident_share: residency.share(),
            pinned: self.host.catalog.is_pinned(record.id)?,
            persistence,
        })
    }

    /// A record is as safe as the snapshot that it was pushed as, and as the least safe layer of that.
    fn stored(&mut self, record: &Record, persistence: Option<&Persistence>) -> Result<Stored> {
        let catalog = &self.host.catalog;
        let pushed_as = match persistence.map(|known| (known.state, known.snapshot)) {
            None => Some(record.id),
            Some((Standing::Clean, base)) => base,
            Some((Standing::Diverged, _)) => record.parent,
            Some((Standing::Owed, _)) => None,
        };
        let Some(pushed_as) = pushed_as else {
            return Ok(Stored::Nowhere);
        };
        let places = catalog
            .generations(pushed_as)?
            .into_iter()
            .map(|known| Stored::at(catalog, &known.store));
        let Some(mut stored) = places.max() else {
            return Ok(Stored::Nowhere);
        };
        for id in catalog
            .record(pushed_as)?
            .iter()
            .flat_map(Record::all_layers)
        {
            stored = stored.min(match self.stored.entry(id) {
                Occupied(known) => *known.get(),
                Vacant(place) => *place.insert(Safety::of(catalog, id)?.stored),
            });
        }
        Ok(stored)
    }
}

pub fn list(host: &Host, filter: &Filter, remote: bool) -> Result<Listing> {
    if remote {
        list_store(host, filter)
    } else {
        list_host(host, filter)
    }
}

fn list_host(host: &Host, filter: &Filter) -> Result<Listing> {
    let mut survey = Survey::new(host);
    let mut entries = Vec::new();
    for entry in host
        .catalog
        .list(&filter.prefix)?
        .into_iter()
        .filter(|entry| filter.has_labels(&entry.record))
    {
        let whereabouts = survey.of(&entry.record)?;
        if !(filter.unpushed && whereabouts.pushed) {
            let exclusive_bytes = Some(inspect::exclusive_bytes(host, &entry.record)?);
            entries.push(Listed {
                entry,
                exclusive_bytes,
                whereabouts,
            });
        }
    }
    let exclusive = host.catalog.layers_only_under(&filter.prefix)?;
    let exclusive_bytes = exclusive
        .iter()
        .map(|&id| layer::allocated_bytes(host.root(), id))
        .sum();
    Ok(Listing {
        entries,
        exclusive_bytes: Some(exclusive_bytes),
        unsupported: Vec::new(),
    })
}

fn list_store(host: &Host, filter: &Filter) -> Result<Listing> {
    let Inventory {
        stored,
        unsupported,
    } = snapshotter::run(
        host,
        jobs::List {
            prefix: filter.prefix.clone(),
        },
    )?;
    let mut survey = Survey::new(host);
    let mut entries = Vec::new();
    for found in stored
        .into_iter()
        .filter(|found| filter.has_labels(&found.entry.record))
    {
        let whereabouts = survey.of_generation(&found.entry.record, &found.data_bytes)?;
        entries.push(Listed {
            entry: found.entry,
            exclusive_bytes: None,
            whereabouts,
        });
    }
    Ok(Listing {
        entries,
        exclusive_bytes: None,
        unsupported,
    })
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
