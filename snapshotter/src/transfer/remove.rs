//! Removing generations from a store. Their layers stay until `gc`.

use std::collections::BTreeSet;

use snapblk_cache::catalog::{Catalog, Edit, Entry};
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::space::safety::{Need, Safety, Stored};
use snapblk_cache::{Code, Result};

use crate::jobs::Selection;
use crate::parallel::{self, REQUEST_THREADS};
use crate::repository::manifest::Manifest;
use crate::repository::names;
use crate::store::Store;
use crate::transfer::work::Work;
use crate::transfer::{hold, identity};

/// How many keys beyond those to keep are looked at after each push. The ones past them are tombstones by then.
const OLDER_LOOK: usize = 16;

/// A bare name means all of its generations. Nothing is removed unless every reference is found.
pub fn remove(work: &mut Work<'_>, selection: &Selection, dry_run: bool) -> Result<Vec<Entry>> {
    let store = &*work.store()?;
    identity::confirm(&work.catalog, store)?;
    let mut places = Vec::new();
    match selection {
        Selection::Prefixes(prefixes) => {
            for prefix in prefixes {
                places.extend(names::generations(store, prefix)?);
            }
        }
        Selection::References(references) => {
            for reference in references {
                places.extend(generations_of(store, reference)?);
            }
        }
    }
    places.sort_unstable();
    places.dedup();
    // A manifest that is damaged can be removed too, and is only left out of the answer.
    let entries =
        parallel::map(
            REQUEST_THREADS,
            &places,
            |(): &mut (), (name, number)| match names::get(store, name, *number) {
                Err(error) if error.code == Code::Corrupt => Ok(None),
                manifest => Ok(manifest?.map(|manifest| manifest.entry())),
            },
        )?;
    if !dry_run {
        bury(work, store, &places)?;
    }
    Ok(entries.into_iter().flatten().collect())
}

fn generations_of(store: &dyn Store, reference: &Reference) -> Result<Vec<(Name, u64)>> {
    let found: Vec<_> = match reference {
        Reference::Id(id) => names::of_id(store, *id)?
            .into_iter()
            .map(|found| (found.name, found.generation))
            .collect(),
        Reference::Name(name) | Reference::Latest(name) | Reference::Generation(name, _) => {
            let live = names::numbers(store, name, usize::MAX)?
                .into_iter()
                .filter(|listed| listed.1)
                .enumerate();
            let is_meant = |&(at, (number, _)): &(usize, (u64, bool))| match reference {
                Reference::Generation(_, wanted) => number == *wanted,
                Reference::Latest(_) => at == 0,
                _ => true,
            };
            live.filter(is_meant)
                .map(|(_, (number, _))| (name.clone(), number))
                .collect()
        }
    };
    if found.is_empty() {
        Err(names::not_found(store, reference))
    } else {
        Ok(found)
    }
}

/// Removes all but `keep` of a name's generations up to `newest`.
pub fn keep_newest(
    work: &mut Work<'_>,
    store: &dyn Store,
    newest: &Manifest,
    keep: u64,
) -> Result<()> {
    let keep = usize::try_from(keep).unwrap_or(usize::MAX);
    let mut listed = names::numbers(store, &newest.name, keep.saturating_add(OLDER_LOOK))?;
    let starts_too_low = listed
        .first()
        .is_none_or(|first| first.0 < newest.generation);
    if starts_too_low || listed.len() > keep && listed.last().is_some_and(|last| last.1) {
        listed = names::numbers(store, &newest.name, usize::MAX)?;
    }
    let older = listed
        .iter()
        .filter(|&&(number, is_live)| is_live && number <= newest.generation)
        .skip(keep);
    bury(
        work,
        store,
        &Vec::from_iter(older.map(|listed| (newest.name.clone(), listed.0))),
    )
}

/// This host stops counting on a generation before the store loses it, so that eviction never trusts one that is gone.
pub fn bury(work: &mut Work<'_>, store: &dyn Store, places: &[(Name, u64)]) -> Result<()> {
    if places.is_empty() {
        return Ok(());
    }
    let (catalog, url) = (&work.catalog, &store.address().url);
    // A clean disk was a copy of its generation. From here on it has only what this host has or holds.
    let needed = catalog.rehearse(|edit| {
        let layers = BTreeSet::from_iter(forget(catalog, edit, url, places)?);
        let mut required = Vec::new();
        for id in layers {
            required.extend(
                (Safety::preferring(catalog, id, url)?.need == Need::Required).then_some(id),
            );
        }
        Ok(required)
    })?;
    // Until the catalog requires them, only these locks keep eviction from the layers, and their holds in the store.
    snapblk_cache::host::process::allow_all_descriptors();
    let (mut here, mut lacking) = (Vec::new(), Vec::new());
    for id in needed {
        Layer::open_sealed(catalog.root(), id)?
            .map_or_else(|| lacking.push(id), |layer| here.push(layer));
    }
    let _holds = (
        hold::share_existing(catalog, &mut lacking)?,
        hold::keep(catalog, store, &lacking)??,
    );
    work.litter
        .extend(catalog.edit_to_free(|edit| forget(catalog, edit, url, places))?);
    // Oldest first, so that a removal which is cut short never makes an older generation the newest.
    let mut names: Vec<Vec<&(Name, u64)>> = places
        .chunk_by(|a, b| a.0 == b.0)
        .map(Vec::from_iter)
        .collect();
    names.iter_mut().for_each(|places| places.sort_unstable());
    let remove = |(): &mut (), places: &Vec<&(Name, u64)>| {
        places
            .iter()
            .try_for_each(|(name, number)| names::remove(store, name, *number))
    };
    parallel::map(REQUEST_THREADS, &names, remove).map(drop)
}

/// Takes generations out of the catalog, and returns the layers that they had.
fn forget(
    catalog: &Catalog,
    edit: &Edit<'_>,
    url: &str,
    places: &[(Name, u64)],
) -> Result<Vec<LayerId>> {
    let mut records = Vec::new();
    for (name, number) in places {
        records.extend(edit.forget_generation(url, name, *number)?);
    }
    let mut layers = Vec::new();
    for record in records {
        // A local snapshot that this host can no longer complete was a copy of the store's, and goes with it.
        let is_only_local =
            catalog.record(record.id)?.is_some() && catalog.generations(record.id)?.is_empty();
        if is_only_local && !can_complete(catalog, &record.all_layers())? {
            edit.remove(&Reference::Id(record.id), url)?;
        }
        layers.extend(record.all_layers());
    }
    Ok(layers)
}

/// Whether each layer is on this host, or is kept in a store.
fn can_complete(catalog: &Catalog, layers: &[LayerId]) -> Result<bool> {
    for &id in layers
        .iter()
        .filter(|&&id| layer::state(catalog.root(), id) != State::Sealed)
    {
        if Safety::of(catalog, id)?.stored == Stored::Nowhere {
            return Ok(false);
        }
    }
    Ok(true)
}
