//! `recover --adopt-store`: accepts the store that is at a URL now, and counts as pushed only what it turns out to have.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Catalog, Edit, Entry, Origin};
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::{LayerId, RecordId, StoreId};
use snapblk_cache::model::persistence::{Event, Persistence, PushState};
use snapblk_cache::{Code, Result};

use super::work::Work;
use super::{hold, origins};
use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, Slot};
use crate::repository::{objects, store_id};
use crate::store::Store;

/// What an adopted store has of the generations that this host knew at its URL.
#[derive(Debug, Serialize, Deserialize)]
pub struct Adopted {
    /// The store's URL.
    pub store: String,
    /// Whether its ID differs from the one that this host knew.
    pub replaced: bool,
    /// The generations that it has.
    pub verified: Vec<Entry>,
    /// The others, whose snapshots now count as unpushed.
    pub unpushed: Vec<Entry>,
}

/// Checks all that this host expects of the command's store, and records the store's ID and what it has.
pub fn adopt(work: &Work<'_>, dry_run: bool) -> Result<Adopted> {
    let store = &*work.store()?;
    let catalog = &work.catalog;
    let url = &store.address().url;

    store.check_exists()?;
    let known_id = catalog.store_id(url)?;
    let id = read_or_give_id(store, known_id, dry_run)?;

    let mut findings = Findings {
        is_replaced: id != known_id,
        ..Findings::default()
    };
    findings.check_objects(catalog, store)?;
    findings.check_generations(catalog, store)?;
    findings.check_disks(catalog, store)?;

    if !dry_run {
        catalog.edit(|edit| {
            edit.set_store_id(url, id)?;
            findings.record(catalog, edit, store)
        })?;
        hold::renew(catalog, &work.stores)?;
    }
    Ok(Adopted {
        store: url.clone(),
        replaced: findings.is_replaced,
        verified: findings.verified.iter().map(Manifest::entry).collect(),
        unpushed: findings.lost,
    })
}

/// Returns the store's ID. A store whose ID is missing or damaged is given one first.
fn read_or_give_id(
    store: &dyn Store,
    known_id: Option<StoreId>,
    dry_run: bool,
) -> Result<Option<StoreId>> {
    match store_id::read(store) {
        Ok(Some(id)) => Ok(Some(id)),
        Ok(None) if dry_run => Ok(None),
        Ok(None) => store_id::create(store),
        Err(error) if error.code == Code::Corrupt => {
            // The old ID is the best one to write, since other hosts know it too.
            let id = known_id.unwrap_or_else(StoreId::random);
            if !dry_run {
                store_id::overwrite(store, id)?;
            }
            Ok(Some(id))
        }
        Err(error) => Err(error),
    }
}

/// What the store has, of all that this host expected to find there.
#[derive(Default)]
struct Findings {
    /// Whether the store has another ID than this host knew.
    is_replaced: bool,
    /// The generations that it has, with every object readable.
    verified: Vec<Manifest>,
    /// The generations that it lacks, though nobody removed them.
    lost: Vec<Entry>,
    readable: Vec<Origin>,
    unreadable: Vec<Origin>,
    /// What each persistent disk must be told.
    disk_events: Vec<DiskEvent>,
}

struct DiskEvent {
    disk: RecordId,
    event: Event,
}

impl Findings {
    fn check_objects(&mut self, catalog: &Catalog, store: &dyn Store) -> Result<()> {
        let url = &store.address().url;
        let mut known = Vec::new();
        for id in catalog.layers_in(url)? {
            known.extend(catalog.origins(id, url)?);
        }
        known.retain(|origin| origin.store.url == *url);

        let answers =
            parallel::map_requests(&known, |origin| objects::is_readable(store, &origin.object))?;
        for (origin, is_readable) in known.into_iter().zip(answers) {
            if is_readable {
                // The store may now be at another endpoint, so the origin gets today's address.
                self.readable.push(origins::in_store(store, &origin.object));
            } else {
                self.unreadable.push(origin);
            }
        }
        Ok(())
    }

    fn check_generations(&mut self, catalog: &Catalog, store: &dyn Store) -> Result<()> {
        let known = catalog.generations_in(&store.address().url)?;
        let slots = parallel::map_requests(&known, |entry| verified_slot(store, entry))?;
        for (entry, slot) in known.into_iter().zip(slots) {
            match slot {
                Slot::Live(manifest) => self.verified.push(*manifest),
                // A tombstone in another store is no evidence that our generation was removed.
                Slot::Removed if self.is_replaced => self.lost.push(entry),
                Slot::Removed => {}
                Slot::Empty => self.lost.push(entry),
            }
        }
        Ok(())
    }

    fn check_disks(&mut self, catalog: &Catalog, store: &dyn Store) -> Result<()> {
        for entry in catalog.disks()? {
            let disk = entry.record.id;
            let Some(persistence) = catalog.persistence(disk)? else {
                continue;
            };
            if persistence.store != store.address().url {
                continue;
            }

            let last_generation = names::newest(store, &entry.name)?.last_generation;
            let is_store_behind = last_generation < persistence.generation;
            if is_store_behind || self.has_lost_snapshot_of(&persistence) {
                let event = Event::StoreReplaced;
                self.disk_events.push(DiskEvent { disk, event });
            } else if persistence.state == PushState::Diverged {
                // The generation that the disk was saved as may be gone, and saving it again costs little.
                let event = Event::CopyLost;
                self.disk_events.push(DiskEvent { disk, event });
            }
        }
        Ok(())
    }

    /// Whether the store lacks the snapshot that a persistent disk last pushed or was restored from.
    fn has_lost_snapshot_of(&self, disk: &Persistence) -> bool {
        let is_verified = self
            .verified
            .iter()
            .any(|manifest| Some(manifest.id) == disk.snapshot);
        let is_lost = self
            .lost
            .iter()
            .any(|entry| Some(entry.record.id) == disk.snapshot);
        !is_verified && (is_lost || self.is_replaced)
    }

    /// Brings the catalog into line with the findings.
    fn record(&self, catalog: &Catalog, edit: &Edit<'_>, store: &dyn Store) -> Result<()> {
        let url = &store.address().url;
        self.record_unreadable(catalog, edit, url)?;

        // The origin that is added last comes first, so this keeps their order.
        for origin in self.readable.iter().rev() {
            edit.add_origin(origin)?;
            edit.note_sound(origin)?;
        }
        for manifest in &self.verified {
            origins::record_generation(edit, store, manifest)?;
        }
        for entry in &self.lost {
            edit.disown_generation(url, entry)?;
        }
        for DiskEvent { disk, event } in &self.disk_events {
            edit.apply(*disk, event.clone())?;
        }
        Ok(())
    }

    fn record_unreadable(&self, catalog: &Catalog, edit: &Edit<'_>, url: &str) -> Result<()> {
        let is_here = |id| layer::state(catalog.root(), id) == State::Sealed;

        let layers: HashSet<LayerId> = self
            .unreadable
            .iter()
            .map(|origin| origin.object.id)
            .collect();
        for id in layers {
            if is_here(id) {
                edit.forget_origins(id, Some(url))?;
            }
        }

        // A layer that this host lacks keeps its origin. Only its key could find it again if the old store came back.
        for origin in &self.unreadable {
            if !is_here(origin.object.id) {
                edit.note_damaged(origin)?;
            }
        }
        Ok(())
    }
}

/// The slot of a generation that this host knew. It counts as empty if it has another or a damaged manifest, or one
/// with an object that cannot be read.
fn verified_slot(store: &dyn Store, entry: &Entry) -> Result<Slot> {
    let slot = match names::slot(store, &entry.name, entry.generation.unwrap_or(0)) {
        Ok(slot) => slot,
        Err(error) if error.code == Code::Corrupt => return Ok(Slot::Empty),
        Err(error) => return Err(error),
    };
    if let Slot::Live(manifest) = &slot {
        let is_whole =
            manifest.entry() == *entry && objects::are_readable(store, manifest.layers())?;
        if !is_whole {
            return Ok(Slot::Empty);
        }
    }
    Ok(slot)
}
