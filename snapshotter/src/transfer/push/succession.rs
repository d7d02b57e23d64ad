//! Decides whether a push may follow the newest generation of its name.

use snapblk_cache::catalog::{Attempt, Catalog};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::{Code, Context, Result};

use super::request::{Push, Succession};
use crate::repository::manifest::Manifest;
use crate::repository::names::Newest;
use crate::store::Store;

/// Fails with `exists` or `diverged` unless the push may become the generation after `newest`.
pub fn check(catalog: &Catalog, store: &dyn Store, request: &Push, newest: &Newest) -> Result<()> {
    // After a lost reply or a crash, a disk may not know that its last push has worked.
    let attempts = match request.writer {
        Some(disk) => catalog.attempts(disk)?,
        None => Vec::new(),
    };
    let is_ours = |manifest: &Manifest| {
        attempts.contains(&attempt(store, manifest))
            || is_ours_from_first_release(request, manifest)
    };

    let verdict = match request.succession {
        Succession::Next => Ok(()),
        Succession::First => check_name_is_free(request, newest, is_ours),
        Succession::After(known) => check_not_diverged(request, newest, known, is_ours),
        Succession::Diverged => Err(Code::Diverged.error(format!(
            "this host's \"{}\" has diverged from the store's",
            request.name
        ))),
    };
    verdict.context(|| format!("in {}", store.address().url))
}

/// Whether a persistent disk could push the generation after `newest`.
pub fn can_follow(
    catalog: &Catalog,
    store: &dyn Store,
    disk: RecordId,
    newest: &Newest,
) -> Result<bool> {
    let Some(persistence) = catalog.persistence(disk)? else {
        return Ok(false);
    };
    let attempts = catalog.attempts(disk)?;
    let is_ours = |manifest: &Manifest| attempts.contains(&attempt(store, manifest));
    Ok(is_successor(newest, persistence.generation, is_ours))
}

/// What the catalog records of a manifest that a disk is about to write.
pub fn attempt(store: &dyn Store, manifest: &Manifest) -> Attempt {
    Attempt {
        store: store.address().url.clone(),
        name: manifest.name.to_string(),
        snapshot: manifest.id,
    }
}

fn check_name_is_free(
    request: &Push,
    newest: &Newest,
    is_ours: impl Fn(&Manifest) -> bool,
) -> Result<()> {
    if let Some(other) = &newest.manifest
        && !is_ours(other)
    {
        let Push { snapshot, name, .. } = request;
        let remedy =
            format!("make the next generation with \"snapblk push {snapshot} --as {name}\"");
        return Err(other.entry().name_taken_error(&remedy));
    }
    Ok(())
}

fn check_not_diverged(
    request: &Push,
    newest: &Newest,
    known: u64,
    is_ours: impl Fn(&Manifest) -> bool,
) -> Result<()> {
    if is_successor(newest, known, is_ours) {
        return Ok(());
    }
    let name = &request.name;
    let last = newest.last_generation;
    let message = match &newest.manifest {
        Some(manifest) if manifest.generation == last => {
            format!("another host has pushed {name}@{last}")
        }
        _ => format!("another host has taken {name}@{last}, by a push or with its lease"),
    };
    Err(Code::Diverged.error(message))
}

/// `known` is the last number that the disk knows its name to have used.
fn is_successor(newest: &Newest, known: u64, is_ours: impl Fn(&Manifest) -> bool) -> bool {
    let last = newest.last_generation;
    if last == known {
        return true;
    }
    match &newest.manifest {
        Some(manifest) => manifest.generation == last && is_ours(manifest),
        // The store has fallen behind the disk, and has no generation that the push would supersede.
        None => last < known,
    }
}

/// Whether the first release wrote this manifest for the disk that is pushing, and the push may follow it.
///
/// That release named the disk in its manifests. But the disk's record may be older than that push, and so lack what
/// was pushed. So the name alone lets no push replace a generation.
fn is_ours_from_first_release(request: &Push, manifest: &Manifest) -> bool {
    let names_this_disk = request.writer.is_some() && manifest.writer == request.writer;
    let pushed_layers = manifest.entry().record.layers;
    let continues_it = request.snapshot.record.layers.starts_with(&pushed_layers);
    let replaces_nothing = request.succession == Succession::First && request.keep.is_none();
    names_this_disk && (continues_it || replaces_nothing)
}
