//! `recover`: makes the catalog agree with the layers again, and deletes nothing.

mod disks;
mod orphans;
mod recovery;
mod report;

use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::{self, State};
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs;

use self::recovery::Recovery;
pub use self::report::{Recovered, Uncertain};
use crate::engine::host::HostConfig;
use crate::engine::{location, snapshotter};

/// This takes a [`HostConfig`] and not an open host, since the catalog may be too damaged to open.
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
    let adopted = snapshotter::run(&recovery.host, job)?;
    if recovery.report.dry_run {
        report_those_not_here(recovery, &adopted.unpushed);
    }
    recovery.report.adopted = Some(adopted);
    Ok(())
}

/// Reports the generations that an adoption may leave with no copy. A dry run has not told the
/// catalog what the store lacks, so [`check_records`] cannot find them.
fn report_those_not_here(recovery: &mut Recovery, unpushed: &[Entry]) {
    let root = recovery.host.root();
    let is_incomplete = |id| layer::state(root, id) == State::Incomplete;
    for entry in unpushed {
        if entry.record.all_layers().into_iter().any(is_incomplete) {
            let reason =
                "it may be lost: this host does not have all of it, and the store lacks it";
            recovery.report.add_uncertain(entry, reason);
        }
    }
}

/// Counts the records, and reports each that has lost a layer.
fn check_records(recovery: &mut Recovery) -> Result<()> {
    let report = &mut recovery.report;
    for entry in recovery.host.catalog.list("")? {
        match entry.record.kind {
            Kind::Disk => report.disks += 1,
            Kind::Snapshot => report.snapshots += 1,
        }
        if let Some(layer) = location::find_lost_layer(&recovery.host, &entry.record)? {
            let reason = format!(
                "its layer {layer} is lost: it is not here, and no store is known to have it"
            );
            report.add_uncertain(&entry, reason);
        }
    }
    Ok(())
}
