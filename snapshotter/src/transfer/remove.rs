//! Removes generations from a store. Their layers stay until `gc`.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Catalog, Edit, Entry, NameFilter, Record};
use snapblk_cache::host::process::raise_open_file_limit;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::space::residency;
use snapblk_cache::space::safety::{Need, Safety, Stored};
use snapblk_cache::{Code, Result};

use super::work::Work;
use super::{hold, identity};
use crate::parallel;
use crate::progress::Progress;
use crate::repository::listing::NO_LIMIT;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, GenerationRef, Slot};
use crate::repository::table::{Table, Value};
use crate::repository::{usage, walk};
use crate::store::Store;

/// How many slots [`keep_newest`] lists beyond those to keep. Earlier pushes have left tombstones in the rest.
const EXTRA_SLOTS_TO_LIST: usize = 16;

/// What `rm` is to remove.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Selection {
    /// What these references mean.
    References(Vec<Reference>),
    /// Every name that one of these selects.
    Matching(Vec<NameFilter>),
}

/// The result of a removal from a store.
#[derive(Debug, Serialize, Deserialize)]
pub struct Removed {
    /// After a dry run, the length of the objects that only they use. A real removal frees nothing by itself.
    pub freed_bytes: u64,
}

/// The generations to remove. One whose manifest is damaged has no entry, and is only left out of the result.
type Selected = Table<GenerationRef, Option<Entry>>;

/// Removes the selected generations, and visits each once it is gone. Nothing is removed unless every reference is found.
pub fn remove(
    work: &mut Work<'_>,
    selection: &Selection,
    dry_run: bool,
    mut visit: impl FnMut(Entry) -> Result<()>,
) -> Result<Removed> {
    let store = &*work.store()?;
    identity::confirm(&work.catalog, store)?;

    let selected = select(store, selection, work.progress)?;
    let mut freed_bytes = 0;
    if dry_run {
        freed_bytes = exclusive_bytes(store, &selected, work.progress)?;
    }

    work.progress.count("removing", selected.count()?);
    for batch in selected.batches() {
        let (generations, entries): (Vec<_>, Vec<_>) = batch?.into_iter().unzip();
        if !dry_run {
            remove_generations(work, store, &generations)?;
        }
        entries.into_iter().flatten().try_for_each(&mut visit)?;
        work.progress.advance(generations.len() as u64)?;
    }
    Ok(Removed { freed_bytes })
}

/// The length of the objects that only the selected generations use.
fn exclusive_bytes(store: &dyn Store, selected: &Selected, progress: &Progress) -> Result<u64> {
    let is_selected = |entry: &Entry| selected.contains(&GenerationRef::of_entry(entry));
    match usage::measure(store, progress, is_selected) {
        Ok(usage) => Ok(usage.together.exclusive_bytes),
        // The removal itself would not look at the other names, so a fault among them must not fail its dry run.
        Err(error) if error.code == Code::Corrupt => {
            tracing::warn!("cannot tell what that would free: {error}");
            Ok(0)
        }
        Err(error) => Err(error),
    }
}

fn select(store: &dyn Store, selection: &Selection, progress: &Progress) -> Result<Selected> {
    let mut selected = Selected::new()?;
    match selection {
        Selection::Matching(filters) => {
            for filter in filters {
                let live = walk::live_generations(store, &filter.prefix, progress)?;
                add_matching(store, &live, filter, progress, &mut selected)?;
            }
        }
        Selection::References(references) => {
            let mut meant = Table::new()?;
            for reference in references {
                for generation in resolve(store, reference)? {
                    meant.insert(&generation, &())?;
                }
            }
            let any = NameFilter::default();
            add_matching(store, &meant, &any, progress, &mut selected)?;
        }
    }
    Ok(selected)
}

fn add_matching<V: Value>(
    store: &dyn Store,
    generations: &Table<GenerationRef, V>,
    filter: &NameFilter,
    progress: &Progress,
    selected: &mut Selected,
) -> Result<()> {
    walk::read_manifests(store, generations, progress, |generation, manifest| {
        let entry = match manifest {
            Ok(Some(manifest)) => Some(manifest.entry()),
            Ok(None) => return Ok(()),
            Err(error) if error.code == Code::Corrupt => None,
            Err(error) => return Err(error),
        };
        // A damaged manifest has a name, but no labels.
        let matches = match &entry {
            Some(entry) => filter.matches(entry),
            None => filter.labels.is_empty(),
        };
        if matches {
            selected.insert(generation, &entry)?;
        }
        Ok(())
    })
}

/// The generations that a reference means, of which there must be one. A bare name means all of its generations.
fn resolve(store: &dyn Store, reference: &Reference) -> Result<Vec<GenerationRef>> {
    let generations: Vec<GenerationRef> = match reference {
        Reference::Name(name) => live_generations(store, name)?.collect(),
        Reference::Latest(name) => live_generations(store, name)?.take(1).collect(),
        Reference::Generation(name, number) => live_generations(store, name)?
            .filter(|generation| generation.number == *number)
            .collect(),
        Reference::Id(id) => names::of_snapshot(store, *id)?
            .iter()
            .map(|manifest| GenerationRef::new(&manifest.name, manifest.generation))
            .collect(),
    };
    if generations.is_empty() {
        return Err(names::not_found(store, reference));
    }
    Ok(generations)
}

/// A name's generations, newest first.
fn live_generations(store: &dyn Store, name: &Name) -> Result<impl Iterator<Item = GenerationRef>> {
    let slots = names::list_slots(store, name, NO_LIMIT)?;
    let live = slots.into_iter().filter(|slot| slot.is_live);
    Ok(live.map(|slot| slot.generation))
}

/// Of a name's generations up to `newest`, removes all but the last `keep`. Returns the numbers of those, newest first.
pub fn keep_newest(
    work: &mut Work<'_>,
    store: &dyn Store,
    newest: &Manifest,
    keep: u64,
) -> Result<Vec<u64>> {
    let keep = usize::try_from(keep).unwrap_or(usize::MAX);
    let limit = keep.saturating_add(EXTRA_SLOTS_TO_LIST);
    let mut slots = names::list_slots(store, &newest.name, limit)?;

    // A store that does not sort its lists may have given us older slots.
    let misses_newest = slots
        .first()
        .is_none_or(|slot| slot.generation.number < newest.generation);
    let may_miss_older = slots.len() > keep && slots.last().is_some_and(|slot| slot.is_live);
    if misses_newest || may_miss_older {
        slots = names::list_slots(store, &newest.name, NO_LIMIT)?;
    }

    let mut live = slots
        .into_iter()
        .filter(|slot| slot.is_live && slot.generation.number <= newest.generation)
        .map(|slot| slot.generation);
    let kept = live.by_ref().take(keep).map(|kept| kept.number).collect();
    let mut surplus: Vec<GenerationRef> = live.collect();
    surplus.extend(removed_elsewhere(
        &work.catalog,
        store,
        newest,
        keep,
        &surplus,
    )?);
    remove_generations(work, store, &surplus)?;
    Ok(kept)
}

/// The older generations of a name that this host still has, and that another host has removed.
fn removed_elsewhere(
    catalog: &Catalog,
    store: &dyn Store,
    newest: &Manifest,
    keep: usize,
    surplus: &[GenerationRef],
) -> Result<Vec<GenerationRef>> {
    let mut known = Vec::new();
    for number in catalog.generations_of_name(&store.address().url, &newest.name)? {
        let generation = GenerationRef::new(&newest.name, number);
        let is_old = newest.generation.saturating_sub(number) >= keep as u64;
        if is_old && !surplus.contains(&generation) {
            known.push(generation);
        }
    }
    let removed = parallel::map_requests(&known, |generation| {
        let slot = names::slot(store, &generation.name, generation.number)?;
        Ok(matches!(slot, Slot::Removed).then(|| generation.clone()))
    })?;
    Ok(removed.into_iter().flatten().collect())
}

/// Removes generations from this host's catalog and from the store. Those of one name must be next to each other.
///
/// The catalog goes first, so that eviction never counts on a generation that is gone.
pub fn remove_generations(
    work: &mut Work<'_>,
    store: &dyn Store,
    generations: &[GenerationRef],
) -> Result<()> {
    if generations.is_empty() {
        return Ok(());
    }
    let catalog = &work.catalog;
    let url = &store.address().url;

    // A clean persistent disk was a copy of its generation. Without that, each of its layers must be on this host or
    // under a hold. Until the catalog says so, only these locks keep the layers from eviction and the holds in the store.
    let required = required_without(catalog, url, generations)?;
    raise_open_file_limit();
    let mut locked_layers = Vec::new();
    let mut missing_layers = Vec::new();
    for id in required {
        match Layer::open_sealed(catalog.root(), id)? {
            Some(layer) => locked_layers.push(layer),
            None => missing_layers.push(id),
        }
    }
    let _existing_hold_locks = hold::share_existing(catalog, &mut missing_layers)?;
    let _new_hold_locks = hold::keep(catalog, store, &missing_layers)??;

    let layers = catalog.edit_to_free(|edit| forget(catalog, edit, url, generations))?;
    work.layers_to_sweep.extend(layers);

    write_tombstones(store, generations)
}

/// Those layers of the generations that a record on this host will require once the generations are gone.
fn required_without(
    catalog: &Catalog,
    url: &str,
    generations: &[GenerationRef],
) -> Result<Vec<LayerId>> {
    catalog.edit_and_roll_back(|edit| {
        let layers = BTreeSet::from_iter(forget(catalog, edit, url, generations)?);
        let mut required = Vec::new();
        for id in layers {
            if Safety::preferring(catalog, id, url)?.need == Need::Required {
                required.push(id);
            }
        }
        Ok(required)
    })
}

/// Takes generations out of the catalog, and returns the layers that they had.
fn forget(
    catalog: &Catalog,
    edit: &Edit<'_>,
    url: &str,
    generations: &[GenerationRef],
) -> Result<Vec<LayerId>> {
    let mut records = Vec::new();
    for generation in generations {
        records.extend(edit.forget_generation(url, &generation.name, generation.number)?);
    }

    let mut layers = Vec::new();
    for record in records {
        // A local snapshot that this host can no longer complete was only a copy of the store's, and goes with it.
        let is_only_local =
            catalog.record(record.id)?.is_some() && catalog.generations(record.id)?.is_empty();
        if is_only_local && !can_complete(catalog, &record)? {
            edit.remove(&Reference::Id(record.id), url)?;
        }
        layers.extend(record.all_layers());
    }
    Ok(layers)
}

/// Whether each block of a record is on this host, or is kept in a store.
fn can_complete(catalog: &Catalog, record: &Record) -> Result<bool> {
    if residency::is_all_here(catalog.root(), record) {
        return Ok(true);
    }
    for id in record.all_layers() {
        let is_here = layer::state(catalog.root(), id) == State::Sealed;
        if !is_here && Safety::of(catalog, id)?.stored == Stored::Nowhere {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Works on several names at a time, and on the generations of each name one by one.
fn write_tombstones(store: &dyn Store, generations: &[GenerationRef]) -> Result<()> {
    let by_name: Vec<&[GenerationRef]> = generations.chunk_by(|a, b| a.name == b.name).collect();
    parallel::map_requests(&by_name, |of_one_name| {
        // The oldest goes first, so that a removal which is cut short never makes an older generation the newest.
        let mut oldest_first = of_one_name.to_vec();
        oldest_first.sort_unstable();
        for generation in &oldest_first {
            names::write_tombstone(store, generation)?;
        }
        Ok(())
    })?;
    Ok(())
}
