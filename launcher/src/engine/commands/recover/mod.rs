//! `recover`: makes the catalog agree with the layers again, and deletes nothing.

mod disks;
mod orphans;
mod recovery;
mod report;

use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs;

use self::recovery::Recovery;
pub use self::report::{Recovered, Uncertain};
use crate::engine::host::{Host, HostConfig};
use crate::engine::snapshotter;

/// This takes a [`HostConfig`] and not a [`Host`], since the catalog may be too damaged to open.
pub fn recover(host_config: &HostConfig, dry_run: bool, adopt_store: bool) -> Result<Recovered> {
    try_recover(host_config, dry_run, adopt_store)
        .context(|| format!("cannot recover {}", host_config.root().path().display()))
}

fn try_recover(
    host_config: &HostConfig,
    dry_run: bool,
    should_adopt_store: bool,
) -> Result<Recovered> {
    let _recovering = Lock::wait(&host_config.root().run().join("recover"))?;
    let mut recovery = Recovery::start(host_config, dry_run)?;

    orphans::restore_from_journal(&mut recovery)?;
    disks::check_all(&mut recovery)?;
    if should_adopt_store {
        adopt_store(&mut recovery)?;
    }
    orphans::restore_from_store(&mut recovery)?;
    orphans::salvage(&mut recovery)?;
    orphans::warn_of_those_in_use(&mut recovery)?;
    check_records(&mut recovery)?;

    if !dry_run {
        recovery.host.catalog.sync_journal()?;
    }
    Ok(recovery.report)
}

fn adopt_store(recovery: &mut Recovery) -> Result<()> {
    if !recovery.can_use_store() {
        let warning = "the store can be examined only once the catalog has been rebuilt";
        recovery.report.warn(warning);
        return Ok(());
    }

    let job = jobs::Adopt {
        dry_run: recovery.report.dry_run,
    };
    recovery.report.adopted = Some(snapshotter::run(&recovery.host, job)?);
    Ok(())
}

/// Counts the records, and reports each that has lost a layer.
fn check_records(recovery: &mut Recovery) -> Result<()> {
    let report = &mut recovery.report;
    for entry in recovery.host.catalog.list("")? {
        match entry.record.kind {
            Kind::Disk => report.disks += 1,
            Kind::Snapshot => report.snapshots += 1,
        }
        if let Some(layer) = find_lost_layer(&recovery.host, &entry)? {
            let reason = format!("its layer {layer} is missing, and no store is known to have it");
            report.add_uncertain(&entry, reason);
        }
    }
    Ok(())
}

/// Finds a layer, other than an overlay, that is neither on this host nor sound in any store.
fn find_lost_layer(host: &Host, entry: &Entry) -> Result<Option<LayerId>> {
    let overlay = match entry.record.kind {
        Kind::Disk => entry.record.layers.last().copied(),
        Kind::Snapshot => None,
    };
    for id in entry.record.all_layers() {
        if Some(id) == overlay || layer::state(host.root(), id) != State::Incomplete {
            continue;
        }
        let copies = Safety::of(&host.catalog, id)?.origins.len();
        let damaged_copies = host.catalog.damaged_origins(id)?.len();
        if copies <= damaged_copies {
            return Ok(Some(id));
        }
    }
    Ok(None)
}
