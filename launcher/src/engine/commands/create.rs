//! `create`: a new, empty overlay on top of a snapshot's layers.

use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::{Persistence, Policy};
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::Annotations;

use crate::engine::host::Host;
use crate::engine::images::Source;
use crate::engine::restore::Base;
use crate::engine::{persist, stack};

/// What a new disk is to be.
#[derive(Debug, Default)]
pub struct Recipe {
    pub from: Option<Source>,
    pub size_bytes: Option<u64>,
    pub annotations: Annotations,
    /// Makes it persistent.
    pub persist: Option<Policy>,
}

pub fn create(host: &Host, name: &Name, recipe: &Recipe) -> Result<Entry> {
    try_create(host, name, recipe).context(|| format!("cannot create \"{name}\""))
}

fn try_create(
    host: &Host,
    name: &Name,
    Recipe {
        from,
        size_bytes,
        annotations,
        persist,
    }: &Recipe,
) -> Result<Entry> {
    host.catalog.check_free(name)?;
    let (resumed, generation) = if persist.is_some() {
        find_resumable(host, name)?
    } else {
        (None, 0)
    };
    let is_resumed = resumed.is_some();
    let base = match (resumed, from, size_bytes) {
        (Some(base), ..) => Some(base),
        (None, Some(from), _) => Some(Base::find(host, &from.snapshot(host)?)?),
        (None, None, Some(_)) => None,
        (None, None, None) => {
            let message = format!(
                "{} has no generation of it to resume; give --from or --size",
                host.store
            );
            return Err(Code::NotFound.error(message));
        }
    };
    let below = base.as_ref().map(|base| &base.entry.record);
    let least = below.map_or(0, |below| below.size_bytes);
    // The command that made a sandbox also resumes it, however it has grown since.
    if let Some(size_bytes) = size_bytes.filter(|&size_bytes| size_bytes < least && !is_resumed) {
        let message = format!(
            "--size {size_bytes} would cut off a snapshot of {least} bytes; give at least that"
        );
        return Err(Code::Usage.error(message));
    }
    let (parent, layers) = below.map_or((None, Vec::new()), |below| {
        (Some(below.id), below.layers.clone())
    });
    let mut disk = Record::new(
        Kind::Disk,
        size_bytes.unwrap_or(0).max(least),
        parent,
        layers,
    );
    disk.vm = below.and_then(|below| below.vm.clone());
    disk.details.image = below.and_then(|below| below.details.image.clone());
    if let Some(last) = below.filter(|_| is_resumed) {
        Annotations {
            labels: last.details.labels.clone(),
            ttl: last.ttl(),
        }
        .apply(&mut disk);
    }
    annotations.apply(&mut disk);
    let policy = persist.map(|policy| Policy {
        ttl_ms: disk.ttl().map(persist::milliseconds),
        ..policy
    });
    let entry = stack::with_new_overlay(host, &mut disk, |edit, disk| {
        // While the snapshot exists, nobody has deleted its layers.
        parent
            .map(|parent| host.catalog.reload(parent))
            .transpose()?;
        let entry = edit.add(name, disk)?;
        if let Some(policy) = policy {
            let resumed = parent.filter(|_| is_resumed);
            let persistence = Persistence::new(
                host.store.clone(),
                policy,
                generation,
                resumed,
                disk.fingerprint(),
            );
            edit.add_persistence(disk.id, &persistence)?;
        }
        Ok(entry)
    })?;
    base.inspect(|base| base.count(host));
    Ok(entry)
}

/// The store's newest generation of a name, and the last number that the name has used.
fn find_resumable(host: &Host, name: &Name) -> Result<(Option<Base>, u64)> {
    loop {
        match Base::find(host, &Reference::Latest(name.clone())) {
            Err(error) if error.code == Code::NotFound => {}
            base => {
                return base
                    .map(|base| (base.last_generation, base))
                    .map(|(last, base)| (Some(base), last));
            }
        }
        let standing = persist::standing(host, name)?;
        if standing.newest.is_none() {
            return Ok((None, standing.last_generation));
        }
    }
}
