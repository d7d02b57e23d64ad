//! Push: holds a snapshot's layers, has the store get those that it lacks, and publishes a generation.

mod upload;

use snapblk_cache::catalog::{Attempt, StoredLayer};
use snapblk_cache::host::config::Config;
use snapblk_cache::model::limits::MAX_GENERATION;
use snapblk_cache::{Code, Context, Error, Result};

use crate::jobs::{Push, Pushed, Succession};
use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, Newest};
use crate::repository::objects;
use crate::store::{Store, keys};
use crate::transfer::hold::{self, Held};
use crate::transfer::work::Work;
use crate::transfer::{collision, hints, pull};
use crate::transfer::{identity, remove};

pub fn push(work: &mut Work<'_>, publication: &Push) -> Result<Pushed> {
    let store = &*work.store()?;
    // Nothing may evict a layer between the look at the store and the upload.
    let layers = publication.snapshot.record.all_layers();
    for &id in &layers {
        work.locked
            .push(snapblk_cache::layer::Layer::open(work.catalog.root(), id)?);
    }
    identity::confirm_or_create(&work.catalog, store)?;
    let newest = names::newest(store, &publication.name)?;
    let earlier = earlier_generation(work, store, publication, &newest)?;
    match &earlier {
        Some(_) if earlier == newest.manifest => {}
        // For an older one, a fresh copy would need a new generation, and that would turn the name back.
        Some(older) => match repair_older(work, store, publication, older)? {
            Some(repaired) => return finish(work, store, publication, older, &repaired),
            None => check_may_follow(work, store, publication, &newest)?,
        },
        None => check_may_follow(work, store, publication, &newest)?,
    }
    let held = hold::write(&work.catalog, store, layers)??;
    let pushed = push_held(work, store, publication, &held, newest, earlier);
    held.end(&work.catalog, store);
    pushed
}

/// Returns the lengths of the objects that it has written again, or `None` if the generation is not whole by then.
fn repair_older(
    work: &mut Work<'_>,
    store: &dyn Store,
    publication: &Push,
    older: &Manifest,
) -> Result<Option<Vec<u64>>> {
    let record = &publication.snapshot.record;
    let presence = upload::presence(
        store,
        &upload::candidates(work, store, record, Some(older))?,
    )?;
    let repaired = upload::repair(work, store, record, &presence)?;
    let is_whole = repaired.len()
        == presence
            .iter()
            .map(|presence| presence.damaged.len())
            .sum::<usize>()
        && objects::are_readable(store, older.layers())?;
    Ok(is_whole.then_some(repaired))
}

fn push_held(
    work: &mut Work<'_>,
    store: &dyn Store,
    publication: &Push,
    held: &Held,
    newest: Newest,
    earlier: Option<Manifest>,
) -> Result<Pushed> {
    let record = &publication.snapshot.record;
    let candidates = upload::candidates(work, store, record, earlier.as_ref())?;
    let (presence, honoured) = parallel::join(
        || upload::presence(store, &candidates),
        || held.store_honours_conditions(store),
    );
    if !honoured?
        && !Config::load(work.catalog.root())?
            .settings_of(&store.address().url)
            .allow_overwrites
    {
        return Err(ignores_conditions(store));
    }
    let presence = presence?;
    upload::repair(work, store, record, &presence)?;
    let (layers, uploaded) = upload::upload_lacking(work, store, record, presence)?;
    // If an object of the earlier generation is gone, a new generation names the fresh copy.
    let manifest = match earlier.filter(|earlier| earlier.layers().eq(&layers)) {
        Some(earlier) => earlier,
        None => publish(work, store, publication, newest, &layers)?,
    };
    finish(work, store, publication, &manifest, &uploaded)
}

/// What follows a manifest. `uploaded` has the length of each new object.
fn finish(
    work: &mut Work<'_>,
    store: &dyn Store,
    publication: &Push,
    manifest: &Manifest,
    uploaded: &[u64],
) -> Result<Pushed> {
    let (record, root) = (&publication.snapshot.record, work.catalog.root().clone());
    let pointer = keys::pointer(manifest.id, &manifest.name, manifest.generation);
    let point = || {
        let offer_hints = || hints::offer(&root, store, &manifest.entry().record);
        let (pointed, ()) = parallel::join(|| store.put(&pointer, &[]), offer_hints);
        pointed.context(|| format!("cannot write {}", store.url_of(&pointer)))
    };
    // The store may have been unmounted while we uploaded.
    identity::confirm_beside(&work.catalog, store, point)?;
    let entry = work.catalog.edit(|edit| {
        if work
            .catalog
            .record(publication.writer.unwrap_or(record.id))?
            .is_none()
        {
            // It was removed here meanwhile, and stays removed.
            return Ok(manifest.entry());
        }
        if let Some(disk) = publication.writer {
            edit.forget_earlier_attempts(disk, &attempt(store, manifest))?;
        }
        pull::remember(edit, store, manifest)
    })?;
    if let Some(keep) = publication.keep
        && let Err(error) = remove::keep_newest(work, store, manifest, keep)
    {
        tracing::warn!("older generations stay until the next push: {error}");
    }
    let store = store.address().url.clone();
    Ok(Pushed {
        entry,
        store,
        uploaded_layers: uploaded.len(),
        uploaded_bytes: uploaded.iter().sum(),
    })
}

/// Takes the name's next number, for as long as others take it first and may be followed.
fn publish(
    work: &Work<'_>,
    store: &dyn Store,
    publication: &Push,
    mut newest: Newest,
    layers: &[StoredLayer],
) -> Result<Manifest> {
    let name = &publication.name;
    loop {
        let generation = newest.last_generation + 1;
        if generation > MAX_GENERATION {
            return Err(Code::Failed.error(format!(
                "\"{name}\" has used up its generations; choose another name"
            )));
        }
        work.progress.advance(0)?;
        let manifest = Manifest::new(publication, generation, layers);
        if let Some(disk) = publication.writer {
            work.catalog
                .edit(|edit| edit.add_attempt(disk, &attempt(store, &manifest)))?;
        }
        if names::publish(store, &manifest)? {
            return Ok(manifest);
        }
        newest = names::newest(store, name)?;
        newest.last_generation = newest.last_generation.max(generation);
        match &newest.manifest {
            Some(winner) if winner.id == manifest.id && winner.generation >= generation => {
                return Ok(winner.clone());
            }
            _ => check_may_follow(work, store, publication, &newest)?,
        }
    }
}

fn attempt(store: &dyn Store, manifest: &Manifest) -> Attempt {
    Attempt {
        store: store.address().url.clone(),
        name: manifest.name.to_string(),
        snapshot: manifest.id,
    }
}

fn check_may_follow(
    work: &Work<'_>,
    store: &dyn Store,
    publication: &Push,
    newest: &Newest,
) -> Result<()> {
    let Push {
        snapshot,
        name,
        writer,
        ..
    } = publication;
    // After a lost reply or a crash, a disk may not know that its last push has worked.
    let attempts = writer.map_or(Ok(Vec::new()), |disk| work.catalog.attempts(disk))?;
    let is_ours = |manifest: &Manifest| {
        attempts.contains(&attempt(store, manifest))
            || is_ours_from_first_release(publication, manifest)
    };
    let last = newest.last_generation;
    let refusal = match (publication.succession, &newest.manifest) {
        (Succession::Next, _) | (Succession::First, None) => return Ok(()),
        (Succession::First, Some(other)) if is_ours(other) => return Ok(()),
        (Succession::First, Some(other)) => other.entry().taken(&format!(
            "make the next generation with \"snapblk push {snapshot} --as {name}\""
        )),
        (Succession::After(known), _) if last == known => return Ok(()),
        (Succession::After(known), None) if last < known => return Ok(()),
        (Succession::After(_), Some(other)) if other.generation == last && is_ours(other) => {
            return Ok(());
        }
        (Succession::After(_), _) => {
            Code::Diverged.error(format!("another host has pushed {name}@{last}"))
        }
    };
    Err(refusal).context(|| format!("in {}", store.address().url))
}

/// The first release named the disk in its manifests. That does not show that the disk still has what it pushed, since
/// its record may be an older one, so alone it lets no push replace a generation.
fn is_ours_from_first_release(publication: &Push, manifest: &Manifest) -> bool {
    let Push {
        snapshot,
        succession,
        writer,
        keep,
        ..
    } = publication;
    let is_continued = snapshot
        .record
        .layers
        .starts_with(&manifest.entry().record.layers);
    let replaces_nothing = *succession == Succession::First && keep.is_none();
    writer.is_some() && manifest.writer == *writer && (is_continued || replaces_nothing)
}

/// The generation that the snapshot already is.
fn earlier_generation(
    work: &Work<'_>,
    store: &dyn Store,
    Push {
        snapshot,
        name,
        succession,
        writer,
        ..
    }: &Push,
    newest: &Newest,
) -> Result<Option<Manifest>> {
    let (Some(last), record) = (&newest.manifest, &snapshot.record) else {
        return Ok(None);
    };
    // A disk's snapshot has a new ID at each push, so its contents decide.
    let has_same_layers =
        writer.is_some() && last.entry().record.fingerprint() == record.fingerprint();
    if last.id == record.id || has_same_layers && collision::holds_for_all(work, store, last)? {
        return Ok(Some(last.clone()));
    }
    if *succession != Succession::First {
        return Ok(None);
    }
    let known = work.catalog.generations(record.id)?;
    let known = known
        .iter()
        .filter(|known| known.name == name.as_str())
        .map(|known| known.generation)
        .max();
    Ok(names::get(store, name, known.unwrap_or(1))?.filter(|manifest| manifest.id == record.id))
}

pub fn ignores_conditions(store: &dyn Store) -> Error {
    Code::Unsupported.error(format!(
        "{} ignores conditional writes (If-None-Match), so two hosts could overwrite each other's generation; \
         if only one host ever pushes a name, set allow_overwrites = true for this store in snapblk.toml",
        store.address().url
    ))
}
