//! Makes this host the one that runs a persistent disk: it tells the store so, takes any lease, and catches up.

use snapblk_cache::catalog::Entry;
use snapblk_cache::host::identity::uptime;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::persistence::{Event, Policy, PushState};
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{Arrive, DeclareLease};

use super::catch_up::{self, catch_up, catch_up_with};
use super::push::push_changes;
use crate::engine::host::Host;
use crate::engine::lease::{self, Claim, Clock};
use crate::engine::{lookup, snapshotter};

/// Leaves the marker of a resume, and catches up. If the name turns out to be leased, this only notes that.
pub fn announce(host: &Host, disk: Entry) -> Result<Entry> {
    let id = disk.record.id;
    let Some(persistence) = host.catalog.persistence(id)? else {
        return Ok(disk);
    };
    if persistence.lease.is_some() {
        return Ok(disk);
    }

    let host = &host.at_store(&persistence.store)?;
    let arrive = Arrive {
        name: disk.name.clone(),
        disk: id,
        known_generation: persistence.generation,
    };
    let arrived = snapshotter::run(host, arrive);
    let is_marked = arrived.as_ref().is_ok_and(|arrived| arrived.is_marked);
    let was_marked = !persistence.lacks_marker;
    if is_marked != was_marked {
        host.catalog
            .edit(|edit| edit.apply(id, Event::Announced { is_marked }))?;
    }
    let arrived = match arrived {
        Ok(arrived) => arrived,
        Err(error) if error.code == Code::Unavailable => {
            return catch_up::go_on_stale(disk, &error);
        }
        Err(error) => return Err(error),
    };
    if let Some(length) = arrived.lease {
        host.catalog
            .edit(|edit| edit.apply(id, Event::Leased(length)))?;
        return Ok(disk);
    }
    catch_up_with(host, disk, |_, _| arrived.status)
}

/// Gives the name of a disk that exists a lease of this length, unless the disk knows it to have one.
pub fn declare_lease(host: &Host, disk: &Entry, length: Length) -> Result<()> {
    let id = disk.record.id;
    if let Some(persistence) = host.catalog.persistence(id)?
        && persistence.lease != Some(length)
    {
        let name = disk.name.clone();
        snapshotter::run(
            &host.at_store(&persistence.store)?,
            DeclareLease { name, length },
        )?;
        host.catalog
            .edit(|edit| edit.apply(id, Event::Leased(length)))?;
    }
    Ok(())
}

/// A leased disk whose lease no other process here has or wants.
pub struct LeasedDisk {
    /// This host, with the disk's store.
    pub host: Host,
    pub lock: Lock,
    known_length: Length,
}

impl LeasedDisk {
    /// Returns `None` for a disk that is not known to be leased.
    pub fn lock(host: &Host, disk: &Entry) -> Result<Option<Self>> {
        let Some(persistence) = host.catalog.persistence(disk.record.id)? else {
            return Ok(None);
        };
        let Some(known_length) = persistence.lease else {
            return Ok(None);
        };
        Ok(Some(Self {
            host: host.at_store(&persistence.store)?,
            lock: lease::lock(host, disk.record.id)?,
            known_length,
        }))
    }

    /// Takes a first look at the lease.
    pub fn claim(&self, disk: &Entry, clock: Clock) -> Result<Claim> {
        let id = disk.record.id;
        let claim = Claim::begin(&self.host, &disk.name, Some(id), self.known_length, clock)
            .context(|| "cannot look at its lease")?;
        self.host
            .catalog
            .edit(|edit| edit.apply(id, Event::Leased(claim.length())))?;
        Ok(claim)
    }
}

/// Takes a disk's lease, if it has one, for a server that is about to start and that will inherit it.
///
/// Until then nobody renews it. The result has caught up with all that earlier holders have pushed.
pub fn take_lease_for_server(host: &Host, disk: Entry, take_over: bool) -> Result<Entry> {
    let Some(leased) = LeasedDisk::lock(host, &disk)? else {
        return Ok(disk);
    };
    let claim = leased.claim(&disk, uptime)?;
    let prepare = || check_may_take(host, &disk).map(|()| None);
    claim.acquire(&leased.host, take_over, prepare)?;
    catch_up_as_holder(host, disk)
}

/// Catches up, for a host that has just taken the lease. Fails if the disk is a fork, which no guest must go on from.
pub fn catch_up_as_holder(host: &Host, disk: Entry) -> Result<Entry> {
    let disk = catch_up(host, disk)?;
    check_not_forked(host, &disk)?;
    Ok(disk)
}

/// Call this just before a lease is taken. A disk that could not go on must not cost another host its lease.
pub fn check_may_take(host: &Host, disk: &Entry) -> Result<()> {
    match check_not_forked(host, disk) {
        // It can tell only once it has the lease.
        Err(error) if error.code == Code::Busy => Ok(()),
        result => result,
    }
}

/// If a disk has changes that its name has moved on without, this saves them, and fails with `diverged`.
fn check_not_forked(host: &Host, disk: &Entry) -> Result<()> {
    let id = disk.record.id;
    let Some(persistence) = host.catalog.persistence(id)? else {
        return Ok(());
    };
    if catch_up::record_if_unchanged(host, id, &persistence)?.is_some() {
        return Ok(());
    }
    let status = lookup::name_status(&host.at_store(&persistence.store)?, &disk.name)?;
    if persistence.saved_as.is_some() || status.last_generation > persistence.generation {
        // The later generation may be the disk's own, whose reply was lost. The push finds that out.
        push_changes(host, disk, Policy::default())?;
    }
    Ok(())
}

/// Releases the lease of a disk that nobody serves, if the store has all of the disk.
///
/// After a failure the next host only has to wait, so that is no error.
pub fn release_lease(host: &Host, disk: &Entry) {
    let is_all_pushed = || {
        let id = disk.record.id;
        let Some(persistence) = host.catalog.persistence(id)? else {
            return Ok(false);
        };
        Ok(persistence.state != PushState::Owed
            || catch_up::record_if_unchanged(host, id, &persistence)?.is_some())
    };
    if let Err(error) = lease::release_if_idle(host, disk, is_all_pushed) {
        host.warn(format_args!(
            "the next host to run \"{disk}\" will have to wait for its lease: {error}"
        ));
    }
}
