//! Seals one or more disks at one instant, whether they are served, mounted or stopped.
//!
//! A guest may write to one disk because a write to another has completed. If the disks swapped their
//! overlays one after another, the snapshots could have the second write and lack the first. So the
//! writes of every disk wait before any disk swaps. Each disk's writes then go on as soon as it has
//! swapped, and nothing waits for the seals.

use std::collections::BTreeMap;

use snapblk_backend::owner::control::{self, Access, OwnerConnection, WritePause};
use snapblk_cache::catalog::{Edit, Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::name::Name;
use snapblk_cache::model::persistence::{Event, PushState};
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::Trimmed;

use super::apply::{apply_record, check_is_of_this_release};
use super::freeze::{Freeze, Freezer, FrozenGuests};
use super::host::Host;
use super::stack::{self, SwappedOut};
use super::{layers, restore};

/// Disks whose records nothing else changes until this is dropped.
pub struct DiskGroup<'a> {
    host: &'a Host,
    /// In the order in which they were given.
    pub members: Vec<Member>,
    /// With this, the disks' guests are frozen while the disks are sealed.
    pub freezer: Option<Freezer>,
    _layers: Vec<Layer>,
    _edit_locks: Vec<Lock>,
}

pub struct Member {
    pub name: Name,
    pub record: Record,
    /// The length of the blocks that its overlay had changed, once that is sealed.
    pub changed_bytes: u64,
    /// What its trim did, if it has had one.
    pub trimmed: Option<Trimmed>,
    /// What came of freezing its guest, if one was asked.
    pub freeze: Option<Freeze>,
    needs_pause: bool,
}

impl<'a> DiskGroup<'a> {
    pub fn lock(host: &'a Host, disks: &[Entry]) -> Result<Self> {
        let edit_locks = lock_in_order(host, disks)?;

        let mut members = Vec::new();
        let mut layers = Vec::new();
        for disk in disks {
            let record = host.catalog.reload(disk.record.id)?;
            layers.extend(protect_evictable_layers(host, &record)?);
            members.push(Member {
                name: disk.name.clone(),
                record,
                changed_bytes: 0,
                trimmed: None,
                freeze: None,
                needs_pause: false,
            });
        }
        Ok(Self {
            host,
            members,
            freezer: None,
            _layers: layers,
            _edit_locks: edit_locks,
        })
    }

    /// Finds the disks whose writes must be paused, and fails if any cannot be.
    ///
    /// `is_still` tells the disks that nobody will write during [`Self::seal`], such as those of a VM
    /// that is paused then.
    pub fn plan_pause(&mut self, is_still: impl Fn(&Record) -> bool) -> Result<()> {
        let host = self.host;
        if self.members.len() == 1 {
            return Ok(());
        }

        let mut written = Vec::new();
        for member in &mut self.members {
            // No server can start while we hold the edit lock, so a stopped disk stays still.
            let access = control::reach(host.root(), member.record.id);
            let Access::Served(server) = access.context(|| member.label())? else {
                continue;
            };
            check_is_of_this_release(server).context(|| member.label())?;
            if !is_still(&member.record) {
                check_orders_writes(host, &member.record).context(|| member.label())?;
                written.push(member);
            }
        }

        // The swap of a single disk is an instant already.
        if written.len() > 1 {
            for member in written {
                member.needs_pause = true;
            }
        }
        Ok(())
    }

    /// Swaps an empty overlay into each disk, and seals the old ones.
    ///
    /// `finish` then runs in the one transaction that stores all the final records. A crash before
    /// that leaves at worst an empty layer on each disk.
    pub fn seal<T>(
        &mut self,
        finish: impl FnOnce(&Edit<'_>, &mut [Member]) -> Result<T>,
    ) -> Result<T> {
        let host = self.host;
        for member in &mut self.members {
            stack::prepare_to_swap(host, &mut member.record)?;
        }
        layers::with_new_layers(host, self.members.len(), |overlays| self.swap_in(overlays))?;

        let mut old_overlays = Vec::new();
        for member in &mut self.members {
            let swapped_out = SwappedOut::examine(host, &mut member.record)?;
            member.changed_bytes = swapped_out.changed_bytes;
            old_overlays.push(swapped_out);
        }
        let finished = host.catalog.edit(|edit| {
            let finished = finish(edit, &mut self.members)?;
            self.store_records(edit)?;
            Ok(finished)
        })?;

        for (swapped_out, member) in old_overlays.into_iter().zip(&self.members) {
            swapped_out.clean_up(host, &member.record);
        }
        Ok(finished)
    }

    pub fn store_records(&self, edit: &Edit<'_>) -> Result<()> {
        for member in &self.members {
            edit.update(&member.record)?;
        }
        Ok(())
    }

    fn swap_in(&mut self, overlays: &[Layer]) -> Result<()> {
        for (member, overlay) in self.members.iter_mut().zip(overlays) {
            overlay.start_overlay(member.record.end())?;
            member.record.layers.push(overlay.id());
        }

        // A freeze writes to the disks, so it comes before the pause.
        let ids: Vec<_> = self.members.iter().map(|member| member.record.id).collect();
        let guests = FrozenGuests::freeze(self.host, self.freezer, &ids);
        self.switch_to_new_records()?;
        for (member, freeze) in self.members.iter_mut().zip(guests.thaw()) {
            member.freeze = freeze;
        }
        Ok(())
    }

    fn switch_to_new_records(&self) -> Result<()> {
        // The pause comes before the records, since a server may read its record at any time.
        let pauses = self.pause_writes()?;
        self.host.catalog.edit(|edit| {
            // The final transaction syncs the journal for both.
            edit.leave_journal_unsynced();
            self.store_records(edit)
        })?;

        for (member, pause) in &pauses {
            pause.request_swap().context(|| member.label())?;
        }
        for member in self.members.iter().filter(|member| !member.needs_pause) {
            apply_record(self.host, &member.record)?;
        }
        for (member, pause) in pauses {
            pause.wait_until_sealed().context(|| member.label())?;
        }
        Ok(())
    }

    fn pause_writes(&self) -> Result<Vec<(&Member, WritePause)>> {
        let mut pauses = Vec::new();
        for member in self.members.iter().filter(|member| member.needs_pause) {
            let pause = request_pause(self.host, &member.record).context(|| member.label())?;
            pauses.push((member, pause));
        }
        for (member, pause) in &pauses {
            pause.wait_until_paused().context(|| member.label())?;
        }
        Ok(pauses)
    }
}

impl Member {
    fn label(&self) -> String {
        format!("disk \"{}\"", self.name)
    }
}

/// Every command that takes several edit locks takes them in the order of the disks' IDs, so no two
/// can wait for each other.
fn lock_in_order(host: &Host, disks: &[Entry]) -> Result<Vec<Lock>> {
    let mut by_id = BTreeMap::new();
    for disk in disks {
        if by_id.insert(disk.record.id, disk).is_some() {
            return Err(Code::Usage.error(format!("disk \"{disk}\" is given twice; give it once")));
        }
    }
    by_id
        .keys()
        .map(|&id| Lock::edit(host.root(), id))
        .collect()
}

/// The kernel completes the writes to a writeback mount by itself, so no pause can hold them back.
fn check_orders_writes(host: &Host, disk: &Record) -> Result<()> {
    if stack::is_mounted_with_writeback(host, disk)? {
        return Err(Code::Unsupported.error(
            "it is mounted with --cache writeback, so it cannot be captured at the same instant as \
             another disk; mount it with --cache read",
        ));
    }
    Ok(())
}

fn request_pause(host: &Host, disk: &Record) -> Result<WritePause> {
    match OwnerConnection::connect(host.root(), disk.id)? {
        Some(server) => server.request_pause(),
        None => Err(control::server_exited()),
    }
}

/// The layers of a clean, persistent disk may be evicted, but a snapshot that was never pushed must
/// not lose them. This locks them, and has a hold keep any that was evicted already.
fn protect_evictable_layers(host: &Host, disk: &Record) -> Result<Vec<Layer>> {
    let persistence = host.catalog.persistence(disk.id)?;
    let is_clean = persistence.is_some_and(|persistence| persistence.state == PushState::Clean);
    if !is_clean {
        return Ok(Vec::new());
    }

    let layers = layers::lock(host, disk)?;
    let lacks_data = |layer: &Layer| layer.state() == State::Incomplete;
    if layers.iter().any(lacks_data) {
        host.catalog
            .edit(|edit| edit.apply(disk.id, Event::MayChange))?;
        restore::make_servable(host, disk)?;
    }
    Ok(layers)
}
