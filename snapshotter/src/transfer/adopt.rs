//! `recover --adopt-store`: accepts the store that is at a URL now, and believes only what that can show.

use std::collections::HashSet;

use snapblk_cache::catalog::{Edit, Entry, Origin};
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::{LayerId, RecordId, StoreId};
use snapblk_cache::model::persistence::{Event, Persistence, Standing};
use snapblk_cache::{Code, Result};

use crate::jobs::Adopted;
use crate::parallel::{self, REQUEST_THREADS};
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, Slot};
use crate::repository::objects;
use crate::store::Store;
use crate::transfer::pull;
use crate::transfer::work::Work;
use crate::transfer::{hold, identity};

/// What the store has shown of all that this host had counted on.
#[derive(Default)]
struct Findings {
    verified: Vec<Manifest>,
    lacking: Vec<Entry>,
    readable: Vec<Origin>,
    unreadable: Vec<Origin>,
    events: Vec<(RecordId, Event)>,
}

pub fn adopt(work: &Work<'_>, dry_run: bool) -> Result<Adopted> {
    let store = &*work.store()?;
    store.check_exists()?;
    let url = &store.address().url;
    let known = work.catalog.store_id(url)?;
    let found = match identity::read(store) {
        Err(error) if error.code == Code::Corrupt => {
            // Other hosts know the old ID too.
            let id = known.unwrap_or_else(StoreId::random);
            if !dry_run {
                identity::overwrite(store, id)?;
            }
            Some(id)
        }
        Ok(None) if !dry_run => identity::create(store)?,
        found => found?,
    };
    let is_replaced = known != found;

    let mut findings = Findings::default();
    findings.check_objects(work, store)?;
    findings.check_generations(work, store, is_replaced)?;
    findings.check_disks(work, store, is_replaced)?;
    if !dry_run {
        work.catalog.edit(|edit| {
            edit.set_store_id(url, found)?;
            findings.record(work, edit, store)
        })?;
        hold::renew(&work.catalog, &work.stores)?;
    }
    Ok(Adopted {
        store: url.clone(),
        replaced: is_replaced,
        verified: findings.verified.iter().map(Manifest::entry).collect(),
        unpushed: findings.lacking,
    })
}

impl Findings {
    fn check_objects(&mut self, work: &Work<'_>, store: &dyn Store) -> Result<()> {
        let url = &store.address().url;
        let mut origins = Vec::new();
        for id in work.catalog.layers_in(url)? {
            origins.extend(
                work.catalog
                    .origins(id, url)?
                    .into_iter()
                    .filter(|origin| origin.store.url == *url),
            );
        }
        let check = |(): &mut (), origin: &Origin| objects::is_readable(store, &origin.object);
        for (is_readable, origin) in parallel::map(REQUEST_THREADS, &origins, check)?
            .into_iter()
            .zip(origins)
        {
            if is_readable {
                self.readable.push(Origin {
                    store: store.address().clone(),
                    ..origin
                });
            } else {
                self.unreadable.push(origin);
            }
        }
        Ok(())
    }

    fn check_generations(
        &mut self,
        work: &Work<'_>,
        store: &dyn Store,
        is_replaced: bool,
    ) -> Result<()> {
        let known = work.catalog.generations_in(&store.address().url)?;
        let look = |(): &mut (), entry: &Entry| match names::slot(
            store,
            &entry.name,
            entry.generation.unwrap_or(0),
        ) {
            Ok(Slot::Live(manifest)) => {
                let is_whole =
                    manifest.entry() == *entry && objects::are_readable(store, manifest.layers())?;
                Ok(if is_whole {
                    Slot::Live(manifest)
                } else {
                    Slot::Empty
                })
            }
            Err(error) if error.code == Code::Corrupt => Ok(Slot::Empty),
            other => other,
        };
        for (slot, entry) in parallel::map(REQUEST_THREADS, &known, look)?
            .into_iter()
            .zip(known)
        {
            match slot {
                Slot::Live(manifest) => self.verified.push(*manifest),
                Slot::Removed if !is_replaced => {}
                Slot::Removed | Slot::Empty => self.lacking.push(entry),
            }
        }
        Ok(())
    }

    fn check_disks(&mut self, work: &Work<'_>, store: &dyn Store, is_replaced: bool) -> Result<()> {
        for disk in work.catalog.disks()? {
            let known = work.catalog.persistence(disk.record.id)?;
            let Some(known) = known.filter(|known| known.store == store.address().url) else {
                continue;
            };
            let last_number = names::newest(store, &disk.name)?.last_generation;
            if last_number < known.generation || self.has_lost_base(&known, is_replaced) {
                self.events.push((disk.record.id, Event::StoreReplaced));
            } else if known.state == Standing::Diverged {
                // What it was saved as may be gone, and saving it again costs little.
                self.events.push((disk.record.id, Event::CopyLost));
            }
        }
        Ok(())
    }

    fn has_lost_base(&self, disk: &Persistence, is_replaced: bool) -> bool {
        let is_verified = self
            .verified
            .iter()
            .any(|manifest| Some(manifest.id) == disk.snapshot);
        let is_lacking = self
            .lacking
            .iter()
            .any(|entry| Some(entry.record.id) == disk.snapshot);
        !is_verified && (is_lacking || is_replaced)
    }

    fn record(&self, work: &Work<'_>, edit: &Edit<'_>, store: &dyn Store) -> Result<()> {
        let url = &store.address().url;
        let layers: HashSet<LayerId> = self
            .unreadable
            .iter()
            .map(|origin| origin.object.id)
            .collect();
        let is_here = |id: LayerId| layer::state(work.catalog.root(), id) == State::Sealed;
        for id in layers.into_iter().filter(|&id| is_here(id)) {
            edit.forget_origins(id, Some(url))?;
        }
        // For a layer that this host lacks, the key is all that could find it again if the old store came back.
        for origin in self
            .unreadable
            .iter()
            .filter(|origin| !is_here(origin.object.id))
        {
            edit.note_damaged(origin)?;
        }
        for origin in self.readable.iter().rev() {
            edit.add_origin(origin)?;
            edit.note_sound(origin)?;
        }
        for manifest in &self.verified {
            pull::remember(edit, store, manifest)?;
        }
        for entry in &self.lacking {
            edit.disown_generation(url, entry)?;
        }
        self.events
            .iter()
            .try_for_each(|(disk, event)| edit.apply(*disk, event.clone()))
    }
}
