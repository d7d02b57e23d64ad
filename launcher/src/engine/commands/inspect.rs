//! `inspect`: everything that this host knows of one disk or snapshot.

use snapblk_backend::owner::control::{Keeper, Status};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Generation, Part, Record};
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::safety::{Safety, Stored};

use crate::engine::commands::list::{Survey, Whereabouts};
use crate::engine::host::Host;
use crate::engine::restore;

#[derive(Debug)]
pub struct Inspection {
    pub entry: Entry,
    /// The space on this host that only this record holds.
    pub exclusive_bytes: u64,
    pub whereabouts: Whereabouts,
    pub generations: Vec<Generation>,
    pub server: Option<Status>,
    /// Part by part, each bottom first.
    pub stack: Vec<LayerReport>,
}

#[derive(Debug)]
pub struct LayerReport {
    pub id: LayerId,
    pub part: Part,
    pub state: &'static str,
    pub allocated_bytes: u64,
    /// The length of its object, if a store is known to have one.
    pub stored_bytes: Option<u64>,
    /// Whether another disk or snapshot has it too.
    pub shared: bool,
}

pub fn inspect(host: &Host, reference: &Reference) -> Result<Inspection> {
    let entry = restore::get_here(host, reference)?;
    let record = &entry.record;
    let exclusive = host.catalog.exclusive_layers(record.id)?;
    let report = |(part, id)| {
        let state = state_name(host, id);
        let Safety {
            stored, origins, ..
        } = Safety::preferring(&host.catalog, id, &host.store)?;
        let stored_bytes = origins
            .first()
            .filter(|_| stored != Stored::Nowhere)
            .map(|origin| origin.object.stored_bytes());
        let allocated_bytes = layer::allocated_bytes(host.root(), id);
        Ok(LayerReport {
            id,
            part,
            state,
            allocated_bytes,
            stored_bytes,
            shared: !exclusive.contains(&id),
        })
    };
    Ok(Inspection {
        exclusive_bytes: exclusive_bytes(host, record)?,
        whereabouts: Survey::new(host).of(record)?,
        generations: host.catalog.generations(record.id)?,
        server: Keeper::connect(host.root(), record.id)?
            .map(Keeper::status)
            .transpose()?
            .flatten(),
        stack: record
            .parts()
            .flat_map(|(part, of)| of.layers.into_iter().map(move |id| (part, id)))
            .map(report)
            .collect::<Result<_>>()?,
        entry,
    })
}

pub fn state_name(host: &Host, id: LayerId) -> &'static str {
    match layer::state(host.root(), id) {
        State::Sealed => "sealed",
        State::Open => "overlay",
        State::Incomplete if layer::allocated_bytes(host.root(), id) == 0 => "not_cached",
        State::Incomplete => "filling",
    }
}

pub fn exclusive_bytes(host: &Host, record: &Record) -> Result<u64> {
    Ok(host
        .catalog
        .exclusive_layers(record.id)?
        .iter()
        .map(|&id| layer::allocated_bytes(host.root(), id))
        .sum())
}
