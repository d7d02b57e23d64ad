//! `snapshot`: swaps a new overlay in, and gives the layers below it a name.

use serde::Serialize;
use snapblk_cache::catalog::{Entry, Kind, Record, Standing};
use snapblk_cache::layer::State;
use snapblk_cache::lock::Lock;
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::{Context, Result, hints};
use snapblk_snapshotter::job::{Marks, Pushed};

use super::{restore, stack, transfer};
use crate::host::Host;

#[derive(Debug, Serialize)]
pub struct Taken {
    #[serde(flatten)]
    pub entry: Entry,
    /// The blocks that were written or zeroed in the overlay that was swapped out.
    pub changed_bytes: u64,
    pub push: Option<Pushed>,
}

pub fn snapshot(host: &Host, disk: &Reference, name: &Name, marks: &Marks, push: bool) -> Result<Taken> {
    let (entry, changed_bytes) =
        take(host, disk, name, marks).context(|| format!("cannot snapshot \"{disk}\""))?;
    let push = push.then(|| transfer::push(host, &Reference::Name(name.clone()), None));
    let push = push.transpose().context(|| format!("took \"{name}\", which stays on this host"))?;
    Ok(Taken { entry, changed_bytes, push })
}

fn take(host: &Host, disk: &Reference, name: &Name, marks: &Marks) -> Result<(Entry, u64)> {
    let id = host.get(disk, Kind::Disk)?.record.id;
    let _editing = Lock::edit(host.root(), id)?;
    host.catalog.check_free(name)?;
    let mut disk = host.catalog.reload(id)?;
    // The layers of a clean disk may have been evicted, and a snapshot that was never pushed must not lose them.
    let is_clean = host.catalog.persistence(id)?.is_some_and(|known| known.state == Standing::Clean);
    let layers = is_clean.then(|| restore::lock(host, &disk)).transpose()?;
    if layers.iter().flatten().any(|layer| layer.state() == State::Incomplete) {
        host.catalog.edit(|edit| edit.owe(id))?;
        restore::make_servable(host, &disk)?;
    }
    let size_bytes = disk.size_bytes;
    stack::swap_overlay(host, &mut disk, size_bytes, |edit, disk, changed_bytes| {
        let layers = disk.layers[..disk.layers.len() - 1].to_vec();
        let mut snapshot = Record::new(Kind::Snapshot, size_bytes, disk.parent, layers);
        snapshot.details.image.clone_from(&disk.details.image);
        marks.apply(&mut snapshot);
        hints::inherit(host.root(), snapshot.id, [id].into_iter().chain(disk.parent.replace(snapshot.id)));
        Ok((edit.add(name, &snapshot)?, changed_bytes))
    })
}
