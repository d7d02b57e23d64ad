//! The leases of disks that nobody serves, and of names that a command wants to push.

use snapblk_cache::Result;
use snapblk_cache::catalog::Entry;
use snapblk_cache::host::identity::{new_holder, uptime};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::Name;
use snapblk_snapshotter::jobs::{LookAtLease, ReleaseLease};

use super::claim::Claim;
use crate::engine::host::Host;
use crate::engine::snapshotter;

/// A leased disk for which no other process here has or wants the lease.
struct IdleDisk {
    /// This host, with the disk's store.
    host: Host,
    length: Length,
    _lock: Lock,
}

impl IdleDisk {
    fn lock(host: &Host, disk: &Entry) -> Result<Option<Self>> {
        let id = disk.record.id;
        let Some(persistence) = host.catalog.persistence(id)? else {
            return Ok(None);
        };
        let Some(length) = persistence.lease else {
            return Ok(None);
        };
        let Some(lock) = Lock::try_take(&host.root().run_file(id, RunFile::LeaseLock))? else {
            return Ok(None);
        };
        Ok(Some(Self {
            host: host.at_store(&persistence.store)?,
            length,
            _lock: lock,
        }))
    }
}

/// Releases the lease that an earlier process has taken for a disk, if `is_all_pushed` agrees.
pub fn release_if_idle(
    host: &Host,
    disk: &Entry,
    is_all_pushed: impl FnOnce() -> Result<bool>,
) -> Result<()> {
    let Some(idle) = IdleDisk::lock(host, disk)? else {
        return Ok(());
    };
    if !is_all_pushed()? {
        return Ok(());
    }
    let request = ReleaseLease {
        name: disk.name.clone(),
        holder: new_holder(host.root(), Some(disk.record.id), idle.length)?,
    };
    snapshotter::run(&idle.host, request)
}

/// Takes back the leases that these disks held before a reboot, or that a killed command has left.
///
/// A copy of this root looks the same, so each must be watched. All are watched at once. A failure is left for the
/// disk's push to report.
pub fn reclaim(host: &Host, disks: &[Entry]) {
    let mut claims = Vec::new();
    for disk in disks {
        if let Ok(Some((host, claim))) = begin_reclaim(host, disk) {
            claims.push((host, disk, claim));
        }
    }
    for (host, disk, claim) in claims {
        if let Err(error) = finish_reclaim(&host, disk, claim) {
            host.note(error);
        }
    }
}

/// Returns the claim with a host that has the disk's store.
fn begin_reclaim(host: &Host, disk: &Entry) -> Result<Option<(Host, Claim)>> {
    let Some(idle) = IdleDisk::lock(host, disk)? else {
        return Ok(None);
    };
    let id = Some(disk.record.id);
    let claim = Claim::begin(&idle.host, &disk.name, id, idle.length, uptime)?;
    let is_abandoned = claim
        .present_holder()
        .is_some_and(|holder| holder.disk.is_none() || holder.disk == id);
    Ok((is_abandoned && !claim.is_inherited()).then_some((idle.host, claim)))
}

/// The disk is not locked during the wait, so that a server can start meanwhile.
fn finish_reclaim(host: &Host, disk: &Entry, mut claim: Claim) -> Result<()> {
    claim.wait(host)?;
    if let Some(_idle) = IdleDisk::lock(host, disk)? {
        claim.take(host, None)?;
    }
    Ok(())
}

/// Frees a name's lease once its holder has shown no life for its length. Returns false if the name has none.
pub fn outwait(host: &Host, name: &Name) -> Result<bool> {
    let status = snapshotter::run(host, LookAtLease { name: name.clone() })?;
    let Some(length) = status.length else {
        return Ok(false);
    };
    let claim = Claim::begin(host, name, None, length, uptime)?;
    let take_over = false;
    claim.acquire(host, take_over, || Ok(None))?.release(host)?;
    Ok(true)
}
