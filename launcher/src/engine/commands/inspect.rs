//! `inspect`: everything that this host knows of one disk or snapshot.

use snapblk_backend::owner::control::{OwnerConnection, Status};
use snapblk_cache::catalog::{Entry, Generation, Record, StackName};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::{Result, layer};

use crate::engine::host::Host;
use crate::engine::location::{self, LayerState, Location, Locator};
use crate::engine::lookup;

#[derive(Debug)]
pub struct Inspection {
    pub entry: Entry,
    /// The space on this host that only this record uses.
    pub exclusive_bytes: u64,
    pub location: Location,
    pub generations: Vec<Generation>,
    pub server: Option<Status>,
    /// The layers of one part after another, each part's from the bottom up.
    pub stack: Vec<LayerReport>,
}

#[derive(Debug)]
pub struct LayerReport {
    pub id: LayerId,
    pub part: StackName,
    pub state: LayerState,
    pub allocated_bytes: u64,
    /// The length of its object, if a store is known to have one.
    pub stored_bytes: Option<u64>,
    /// Whether another disk or snapshot has it too.
    pub shared: bool,
}

pub fn inspect(host: &Host, reference: &Reference) -> Result<Inspection> {
    let entry = lookup::get_local(host, reference)?;
    let record = &entry.record;
    Ok(Inspection {
        exclusive_bytes: location::exclusive_bytes(host, record)?,
        location: Locator::new(host).locate(record)?,
        generations: host.catalog.generations(record.id)?,
        server: server_status(host, record)?,
        stack: report_layers(host, record)?,
        entry,
    })
}

fn server_status(host: &Host, record: &Record) -> Result<Option<Status>> {
    match OwnerConnection::connect(host.root(), record.id)? {
        Some(server) => server.status(),
        None => Ok(None),
    }
}

fn report_layers(host: &Host, record: &Record) -> Result<Vec<LayerReport>> {
    let exclusive = host.catalog.exclusive_layers(record.id)?;
    let mut reports = Vec::new();
    for (part, contents) in record.stacks() {
        for id in contents.layers {
            reports.push(LayerReport {
                id,
                part,
                state: LayerState::of(host, id),
                stored_bytes: stored_bytes(host, id)?,
                allocated_bytes: layer::allocated_bytes(host.root(), id),
                shared: !exclusive.contains(&id),
            });
        }
    }
    Ok(reports)
}

fn stored_bytes(host: &Host, id: LayerId) -> Result<Option<u64>> {
    let safety = Safety::preferring(&host.catalog, id, &host.store)?;
    if safety.stored == Stored::Nowhere {
        return Ok(None);
    }
    let origin = safety.origins.first();
    Ok(origin.map(|origin| origin.object.stored_bytes()))
}
