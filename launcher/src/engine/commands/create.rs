//! `create`: makes a disk, as an empty overlay on top of a snapshot's layers or of nothing.

use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::Name;
use snapblk_cache::model::persistence::{Event, Persistence, Policy};
use snapblk_cache::model::shared_layers::SharedLayers;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{Annotations, DeclareLease};

use crate::engine::host::Host;
use crate::engine::images::Source;
use crate::engine::restore::{Base, StoredName};
use crate::engine::{layers, persist, snapshotter};

/// What a new disk is to be.
#[derive(Debug, Default)]
pub struct Recipe {
    pub from: Option<Source>,
    pub size_bytes: Option<u64>,
    pub annotations: Annotations,
    /// With a policy, the disk is persistent.
    pub persist: Option<Policy>,
    /// The length of the lease that a persistent disk's name is to have. Without one, the name keeps any that it has.
    pub lease: Option<Length>,
}

/// What a new disk starts from.
struct Start {
    /// An empty disk has no base.
    base: Option<Base>,
    /// Whether the base is the newest generation of a persistent disk's own name.
    is_resumed: bool,
    /// For a persistent disk, the last number that its name has used in the store.
    last_generation: u64,
    /// For a persistent disk, the length of the lease that its name has in the store.
    lease: Option<Length>,
}

#[derive(Debug)]
pub struct Created {
    pub entry: Entry,
    /// The generation of its own name that a persistent disk continues, if the store had any.
    pub resumed_from: Option<u64>,
}

pub fn create(host: &Host, name: &Name, recipe: &Recipe) -> Result<Created> {
    try_create(host, name, recipe).context(|| format!("cannot create \"{name}\""))
}

fn try_create(host: &Host, name: &Name, recipe: &Recipe) -> Result<Created> {
    host.catalog.check_free(name)?;
    let start = find_start(host, name, recipe)?;
    let resumed = start.base.as_ref().filter(|_| start.is_resumed);
    let mut disk = new_record(&start, recipe)?;
    if let Some(length) = recipe.lease
        && start.lease != recipe.lease
    {
        let name = name.clone();
        snapshotter::run(host, DeclareLease { name, length })?;
    }

    let entry = layers::with_new_overlay(host, &mut disk, |edit, disk| {
        if let Some(parent) = disk.parent {
            // If the snapshot still exists, nobody has deleted its layers.
            host.catalog.reload(parent)?;
        }
        let entry = edit.add(name, disk)?;
        if let Some(policy) = recipe.persist {
            edit.add_persistence(disk.id, &new_persistence(host, disk, &start, policy))?;
        }
        if let Some(length) = recipe.lease.or(start.lease) {
            edit.apply(disk.id, Event::Leased(length))?;
        }
        if let Some(limits) = resumed.and_then(|base| base.limits) {
            edit.adopt_limits(disk.id, limits)?;
        }
        Ok(entry)
    })?;

    if let Some(base) = &start.base {
        base.count_hit_or_miss(host);
    }
    Ok(Created {
        entry,
        resumed_from: resumed.and_then(|base| base.entry.generation),
    })
}

/// A persistent disk resumes its name's newest generation, if there is one. Otherwise the recipe
/// decides.
fn find_start(host: &Host, name: &Name, recipe: &Recipe) -> Result<Start> {
    let stored = match recipe.persist {
        Some(_) => Base::find_newest(host, name)?,
        None => StoredName::default(),
    };
    let is_resumed = stored.base.is_some();
    let base = match stored.base {
        Some(base) => Some(base),
        None => find_template(host, recipe)?,
    };
    Ok(Start {
        base,
        is_resumed,
        last_generation: stored.last_generation,
        lease: stored.lease,
    })
}

/// Returns `None` for an empty disk.
fn find_template(host: &Host, recipe: &Recipe) -> Result<Option<Base>> {
    match &recipe.from {
        Some(source) => {
            let snapshot = source.find_or_import(host)?;
            Ok(Some(Base::find(host, &snapshot)?))
        }
        None if recipe.size_bytes.is_some() => Ok(None),
        None => Err(Code::NotFound.error(format!(
            "{} has no generation of it to resume; give --from or --size",
            host.store
        ))),
    }
}

/// The new disk's record. It has no overlay yet.
fn new_record(start: &Start, recipe: &Recipe) -> Result<Record> {
    let mut disk = match &start.base {
        Some(base) => record_on(&base.entry.record, recipe.size_bytes, start.is_resumed)?,
        None => Record {
            shared_layers: SharedLayers::of_image(0, None),
            ..Record::new(Kind::Disk, recipe.size_bytes.unwrap_or(0), None, Vec::new())
        },
    };
    recipe.annotations.apply(&mut disk);
    Ok(disk)
}

fn record_on(snapshot: &Record, requested_bytes: Option<u64>, is_resumed: bool) -> Result<Record> {
    let snapshot_bytes = snapshot.size_bytes;
    let requested_bytes = requested_bytes.unwrap_or(snapshot_bytes);
    // The command that made a sandbox also resumes it, however much it has grown since.
    if requested_bytes < snapshot_bytes && !is_resumed {
        return Err(Code::Usage.error(format!(
            "--size {requested_bytes} would cut off a snapshot of {snapshot_bytes} bytes; give at \
             least that"
        )));
    }

    let size_bytes = requested_bytes.max(snapshot_bytes);
    let layers = snapshot.layers.clone();
    let mut disk = Record::new(Kind::Disk, size_bytes, Some(snapshot.id), layers);
    // A sandbox that is resumed goes on with a history of its own.
    disk.shared_layers = if is_resumed {
        snapshot.shared_layers
    } else {
        snapshot.shared_layers.forked_at(snapshot.layers.len())
    };
    disk.vm = snapshot.vm.clone();
    disk.details.image = snapshot.details.image.clone();
    if is_resumed {
        let inherited = Annotations {
            labels: snapshot.details.labels.clone(),
            ttl: snapshot.ttl(),
        };
        inherited.apply(&mut disk);
    }
    Ok(disk)
}

fn new_persistence(host: &Host, disk: &Record, start: &Start, policy: Policy) -> Persistence {
    // Each generation gets the same time to live as the disk.
    let policy = Policy {
        ttl_ms: disk.ttl().map(persist::milliseconds),
        ..policy
    };
    let resumed_from = if start.is_resumed { disk.parent } else { None };
    Persistence::new(
        host.store.clone(),
        policy,
        start.last_generation,
        resumed_from,
        disk.fingerprint(),
    )
}
