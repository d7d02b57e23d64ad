//! Lazy restore: makes a stack ready to be served while its frames are still in the store.
//!
//! That takes each missing layer's index, and a hold. The locks on the layers and the holds go to the
//! command, which keeps them until a record needs both.

use std::os::fd::AsFd;

use snapblk_cache::catalog::{Kind, Origin, Record, StoreAddress, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{Fill, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::{Code, Result};

use crate::jobs::Restored;
use crate::parallel::{self, REQUEST_THREADS};
use crate::progress::Progress;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, Slot};
use crate::store::Store;
use crate::transfer::work::Work;
use crate::transfer::{collision, download, hints, origins, pull, replace};
use crate::transfer::{hold, identity};

/// How often a name's newest generation may be removed under us before we give up.
const TRIES: usize = 5;

/// Asks the store what a reference means, and makes that ready.
pub fn restore(work: &mut Work<'_>, reference: &Reference) -> Result<Restored> {
    let store = &*work.store()?;
    for _ in 0..TRIES {
        let (manifest, last_generation) =
            identity::confirm_beside(&work.catalog, store, || names::find(store, reference))?;
        collision::check(work, store, &manifest)?;
        let record = manifest.entry().record;
        let residency = manifest
            .layers()
            .map(|layer| Residency::of(&work.catalog, layer.id, Some(layer.data_bytes)));
        let Residency {
            resident_bytes,
            missing_bytes,
        } = residency.sum::<Result<_>>()?;
        let offered = |id| {
            let object = manifest.layers().find(|object| object.id == id)?.clone();
            Some(Origin {
                store: store.address().clone(),
                object,
            })
        };
        let Lacking { unheld, unbegun } = survey(work, &record.all_layers(), offered)?;
        let held = match unheld.is_empty() {
            true => None,
            false => hold::write(&work.catalog, store, unheld)?.ok(),
        };
        let objects: Vec<_> = manifest
            .layers()
            .filter(|layer| unbegun.contains(&layer.id))
            .collect();
        let (root, progress) = (work.catalog.root(), work.progress);
        let ((still_there, ()), begun) = parallel::join(
            || {
                let still_there = || {
                    held.as_ref()
                        .map_or(Ok(true), |_| is_live(store, &manifest))
                };
                parallel::join(still_there, || {
                    if missing_bytes > 0 {
                        hints::fetch(root, store, &record);
                    }
                })
            },
            || begin(root, store, &objects, &record, progress),
        );
        let is_ready = still_there.and_then(|there| {
            if there {
                begun.map(|()| true)
            } else {
                Ok(false)
            }
        });
        if !matches!(is_ready, Ok(true)) {
            held.into_iter()
                .for_each(|held| held.end(&work.catalog, store));
            work.litter.extend(&unbegun);
            is_ready?;
            continue;
        }
        let entry = work
            .catalog
            .edit(|edit| pull::remember(edit, store, &manifest))?;
        if let Some(held) = held {
            let lock = held.confirm(&work.catalog)?;
            work.hand_over(lock.as_fd())?;
        }
        return Ok(Restored {
            entry,
            last_generation,
            resident_bytes,
            missing_bytes,
        });
    }
    Err(Code::Busy.error("its generations are being removed as fast as they are found; try again"))
}

/// Makes ready the stack of a disk or a snapshot that this host knows.
///
/// A snapshot that is only a copy of a store's must still be there. A disk has no choice but to try.
pub fn resume(work: &mut Work<'_>, record: &Record) -> Result<()> {
    let Lacking { unheld, unbegun } = survey(work, &record.all_layers(), |_| None)?;
    for (address, objects) in origins::by_store(origins::choose(work, &unheld)?) {
        let held = hold_known(
            work,
            record,
            &address,
            objects.iter().map(|object| object.id).collect(),
        );
        match held {
            Err(error) if record.kind == Kind::Disk => {
                tracing::warn!("going on without a hold, until the daemon can write one: {error}")
            }
            held => held?,
        }
    }
    for (address, objects) in origins::by_store(origins::choose(work, &unbegun)?) {
        let (store, root, progress) = (
            &*work.stores.at(&address)?,
            work.catalog.root(),
            work.progress,
        );
        let begin = || begin(root, store, &Vec::from_iter(&objects), record, progress);
        parallel::join(begin, || hints::fetch(root, store, record)).0?;
    }
    Ok(())
}

/// Starts the fills. A VM's state is fetched at once, since it is small and a VMM reads all of it first.
fn begin(
    root: &Root,
    store: &dyn Store,
    objects: &[&StoredLayer],
    record: &Record,
    progress: &Progress,
) -> Result<()> {
    let mut downloads = pull::begin_all(root, store, objects, Some(record))?;
    let Some(vm) = &record.vm else { return Ok(()) };
    downloads.retain(|download| vm.vm_state.layers.contains(&download.fill.layer().id()));
    // The disk can do without it, and a resume tries again.
    let _ = download::download(&downloads, progress)
        .and_then(|_| downloads.iter().try_for_each(|it| it.fill.seal()));
    Ok(())
}

/// Holds layers of a record that this host knows, and checks that the store still names them.
fn hold_known(
    work: &mut Work<'_>,
    record: &Record,
    address: &StoreAddress,
    layers: Vec<LayerId>,
) -> Result<()> {
    let store = &*work.stores.at(address)?;
    identity::confirm(&work.catalog, store)?;
    let held = hold::write(&work.catalog, store, layers)?.ok();
    let snapshot = if record.kind == Kind::Disk {
        record.parent
    } else {
        Some(record.id)
    };
    let mut known = snapshot
        .map(|id| work.catalog.generations(id))
        .transpose()?
        .unwrap_or_default();
    known.retain(|known| known.store == address.url);
    let places = known
        .iter()
        .map(|known| Ok((known.name.parse()?, known.generation)))
        .collect::<Result<Vec<_>>>()?;
    let look = |(): &mut (), (name, number): &(Name, u64)| names::slot(store, name, *number);
    let slots = parallel::map(REQUEST_THREADS, &places, look)?;
    let live = slots.iter().find_map(|slot| match slot {
        Slot::Live(manifest) if Some(manifest.id) == snapshot => Some(manifest),
        _ => None,
    });
    // A manifest that is merely missing was not removed, and the objects may still be there.
    let is_removed = !slots.is_empty() && slots.iter().all(|slot| matches!(slot, Slot::Removed));
    match live {
        // It names the copies that are sure to exist.
        Some(manifest) => drop(
            work.catalog
                .edit(|edit| pull::remember(edit, store, manifest))?,
        ),
        None if record.kind == Kind::Snapshot && is_removed => {
            held.into_iter()
                .for_each(|held| held.end(&work.catalog, store));
            let forget = |edit: &snapblk_cache::catalog::Edit<'_>| {
                // A local name stays, so that its owner hears why it no longer works.
                let is_local = work
                    .catalog
                    .find(&Reference::Id(record.id), "")?
                    .is_some_and(|entry| entry.generation.is_none());
                places
                    .iter()
                    .filter(|_| !is_local)
                    .try_for_each(|(name, number)| {
                        edit.forget_generation(&address.url, name, *number)
                            .map(drop)
                    })
            };
            work.catalog.edit(forget)?;
            work.litter.extend(record.all_layers());
            let message = format!(
                "this host has only part of it, and it has been removed from {}",
                address.url
            );
            return Err(Code::NotFound.error(message));
        }
        None => {}
    }
    held.map_or(Ok(()), |held| {
        held.confirm(&work.catalog)
            .and_then(|lock| work.hand_over(lock.as_fd()))
    })
}

/// What some layers need before they can be served.
struct Lacking {
    /// Not sealed, and not covered by a hold.
    unheld: Vec<LayerId>,
    /// With no fill from this boot.
    unbegun: Vec<LayerId>,
}

fn survey(
    work: &mut Work<'_>,
    ids: &[LayerId],
    offered: impl Fn(LayerId) -> Option<Origin>,
) -> Result<Lacking> {
    let (mut unheld, mut unbegun, mut unsynced) = (Vec::new(), Vec::new(), Vec::new());
    for &id in ids {
        let layer = Layer::open(work.catalog.root(), id)?;
        work.hand_over(layer.as_fd())?;
        if layer.state() == State::Open {
            continue;
        }
        match replace::usable(work, &layer, offered(id))? {
            Some(contents) if contents.arrivals.is_none() => continue,
            Some(contents) if contents.is_complete()? => unsynced.push((layer, contents)),
            Some(_) => {}
            None => unbegun.push(id),
        }
        unheld.push(id);
    }
    for lock in hold::share_existing(&work.catalog, &mut unheld)? {
        work.hand_over(lock.as_fd())?;
    }
    // A pull has just brought these. Syncing them is quicker than a hold, and needs no store.
    for (layer, contents) in unsynced {
        if let (Some(arrivals), Some(at)) = (
            &contents.arrivals,
            unheld.iter().position(|&id| id == layer.id()),
        ) {
            Fill::begin(layer, &contents.extents, &arrivals.frames)?
                .map_or(Ok(()), |fill| fill.seal())?;
            unheld.remove(at);
        }
    }
    Ok(Lacking { unheld, unbegun })
}

fn is_live(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    Ok(names::get(store, &manifest.name, manifest.generation)?.as_ref() == Some(manifest))
}
