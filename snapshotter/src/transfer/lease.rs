//! The steps by which a host declares, watches, takes and releases a name's lease.
//!
//! The command that asks for them keeps the time. See [`snapblk_cache::model::lease`] for its rules.

use serde::{Deserialize, Serialize};
use snapblk_cache::model::lease::{Holder, Length, Sighting};
use snapblk_cache::model::name::Name;
use snapblk_cache::model::persistence::Event;
use snapblk_cache::{Code, Result};

use super::push::succession;
use super::work::Work;
use super::{hold, identity};
use crate::parallel;
use crate::repository::names::{self, GenerationRef, Newest};
use crate::repository::{heartbeats, leases};
use crate::store::Store;

/// Makes a name leased, or changes the length of its later leases.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeclareLease {
    /// The name.
    pub name: Name,
    /// The length.
    pub length: Length,
}

/// Looks at a name's lease.
#[derive(Debug, Serialize, Deserialize)]
pub struct LookAtLease {
    /// The name.
    pub name: Name,
}

/// The result of [`LookAtLease`].
#[derive(Debug, Serialize, Deserialize)]
pub struct LeaseStatus {
    /// The length that a new holder must use, unless the name is not leased.
    pub length: Option<Length>,
    /// Who holds it.
    pub sighting: Sighting,
}

/// Writes the next epoch of a lease. It gives false if another host has come first.
#[derive(Debug, Serialize, Deserialize)]
pub struct TakeLease {
    /// The name.
    pub name: Name,
    /// The look that allows this.
    pub seen: Sighting,
    /// The new holder.
    pub holder: Holder,
    /// Whether the old holder may still be writing, since nobody has waited for it.
    pub is_forced: bool,
}

/// Releases a lease, if its holder is for the same disk as this one, or is this very one.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReleaseLease {
    /// The name.
    pub name: Name,
    /// The holder.
    pub holder: Holder,
}

pub fn declare(work: &Work<'_>, request: &DeclareLease) -> Result<()> {
    let store = &*work.store()?;
    identity::confirm_or_create(&work.catalog, store)?;

    let trial = hold::write(&work.catalog, store, Vec::new())??;
    let honours_conditions = trial.store_honours_conditions(store);
    trial.release(&work.catalog, store);
    if !honours_conditions? {
        let url = &store.address().url;
        return Err(Code::Unsupported.error(format!(
            "{url} ignores conditional writes (If-None-Match), so two hosts could both take a lease there; use \
             another store, or leave --lease out"
        )));
    }
    leases::set_length(store, &request.name, request.length)
}

pub fn look(work: &Work<'_>, name: &Name) -> Result<LeaseStatus> {
    let store = &*work.store()?;
    identity::confirm_during(&work.catalog, store, || {
        let (length, sighting) = parallel::join(
            || leases::setting(store, name),
            || leases::look(store, name),
        );
        let mut sighting = sighting?;
        // The beat is read after the lease, so it is no older than the holder's first.
        if let Some(member) = sighting.holder.as_ref().and_then(|holder| holder.member) {
            sighting.beat = heartbeats::newest(store, member)?;
        }
        Ok(LeaseStatus {
            length: length?,
            sighting,
        })
    })
}

pub fn take(work: &Work<'_>, request: &TakeLease) -> Result<bool> {
    let store = &*work.store()?;
    let TakeLease {
        name, seen, holder, ..
    } = request;
    let follow = |epoch, holder: &Holder| {
        identity::confirm_during(&work.catalog, store, || {
            leases::follow(store, name, epoch, Some(holder))
        })
    };
    if !request.needs_fence() {
        return follow(seen.epoch, holder);
    }

    // Until the fence stands, the lease names no disk. So if we fail here, even our own next try writes the fence.
    let without_disk = Holder {
        disk: None,
        ..holder.clone()
    };
    // The notice comes first, since the next epoch no longer says whom to tell. If we then fail, the old holder
    // keeps its lease, but has to write a new epoch at each beat.
    if request.is_forced
        && let Some(member) = seen.holder.as_ref().and_then(|old| old.member)
    {
        heartbeats::leave_notice(store, member)?;
    }
    Ok(follow(seen.epoch, &without_disk)?
        && fence(work, store, request)?
        && follow(seen.epoch + 1, holder)?)
}

impl TakeLease {
    /// Whether some other disk may still try to push the name's next generation.
    fn needs_fence(&self) -> bool {
        match &self.seen.holder {
            Some(old) => !old.has_same_disk(&self.holder),
            // A host may have been serving the name since before it was leased.
            None => self.seen.epoch == 0,
        }
    }
}

/// Uses up the name's next number, which is the one that the old holder would push. Returns false if the lease is no
/// longer ours.
fn fence(work: &Work<'_>, store: &dyn Store, request: &TakeLease) -> Result<bool> {
    let name = &request.name;
    let mut before: Option<Newest> = None;
    loop {
        let newest = names::newest(store, name)?;
        // After a lost reply our own fence looks like someone else's, and must not count against our disk.
        let before = match &mut before {
            Some(before) if before.manifest == newest.manifest => before,
            outdated => outdated.insert(newest.clone()),
        };
        if request.seen.holder.is_none() && newest.last_generation == 0 {
            // A name's first push always asks for the lease.
            return Ok(true);
        }
        // This follows the list, so that the number cannot be one above the fence of a later holder.
        if leases::look(store, name)?.epoch != request.seen.epoch + 1 {
            return Ok(false);
        }

        let number = newest.next_number(name)?;
        // A number whose tombstone was pruned is free too, but is not the last.
        if names::fence(store, &GenerationRef::new(name, number))?
            && names::newest(store, name)?.last_generation == number
        {
            exempt_own_disk(work, store, request, before, number)?;
            return Ok(true);
        }
    }
}

/// If the taker's disk could have followed `before`, it may follow the fence.
fn exempt_own_disk(
    work: &Work<'_>,
    store: &dyn Store,
    request: &TakeLease,
    before: &Newest,
    fence: u64,
) -> Result<()> {
    let Some(disk) = request.holder.disk else {
        return Ok(());
    };
    work.catalog.edit(|edit| {
        if succession::can_follow(&work.catalog, store, disk, before)? {
            edit.apply(disk, Event::Fenced(fence))?;
        }
        Ok(())
    })
}

pub fn release(work: &Work<'_>, request: &ReleaseLease) -> Result<()> {
    let store = &*work.store()?;
    let ReleaseLease { name, holder: ours } = request;
    let seen = identity::confirm_during(&work.catalog, store, || leases::look(store, name))?;
    if let Some(holder) = seen.holder
        && (holder.id == ours.id || holder.has_same_disk(ours))
    {
        // Once our command has gone, a new server of the same disk may have written the epoch that we have seen.
        work.progress.check_not_interrupted()?;
        // If another host has come first, the lease is no longer ours to release.
        leases::follow(store, name, seen.epoch, None)?;
    }
    Ok(())
}
