//! Finds out which generations a name has in the store, without fetching any of them.

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{self, NameStatus};

use super::host::Host;
use super::snapshotter;

/// Asks the store for a name's newest generation, and for the last number that the name has used.
pub fn name_status(host: &Host, name: &Name) -> Result<NameStatus> {
    snapshotter::run(host, jobs::LookUp { name: name.clone() })
}

/// The highest generation of `name` in `store` that the catalog knows a snapshot to be.
pub fn generation_of(
    host: &Host,
    snapshot: RecordId,
    store: &str,
    name: &Name,
) -> Result<Option<u64>> {
    let generations = host.catalog.generations(snapshot)?;
    let highest = generations
        .iter()
        .filter(|known| known.store == store && known.name == name.as_str())
        .map(|known| known.generation)
        .max();
    Ok(highest)
}

/// A disk or a snapshot that must be on this host. Only `NAME@latest` asks the store.
pub fn get_local(host: &Host, reference: &Reference) -> Result<Entry> {
    let resolved = resolve_latest(host, reference)?;
    host.catalog.get(&resolved, &host.store)
}

/// Turns `NAME@latest` into the `NAME@N` that it means now, which must be on this host. Any other
/// reference is returned as it is.
pub fn resolve_latest(host: &Host, reference: &Reference) -> Result<Reference> {
    let Reference::Latest(name) = reference else {
        return Ok(reference.clone());
    };
    let Some(newest) = name_status(host, name)?.newest else {
        return Err(Code::NotFound.error(format!("no snapshot \"{name}\" in {}", host.store)));
    };

    let resolved = newest.reference();
    match host.find(&resolved)? {
        Some(local) if local.record.id == newest.record.id => Ok(resolved),
        _ => Err(Code::NotFound.error(format!(
            "the newest generation is \"{resolved}\", which is not on this host; fetch it with \
             \"snapblk pull\""
        ))),
    }
}
