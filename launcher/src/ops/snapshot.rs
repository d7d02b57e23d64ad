//! `snapshot`: swaps a new overlay in, and gives the layers below it a name.

use serde::Serialize;
use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::extents::Content;
use snapblk_cache::layer::Layer;
use snapblk_cache::limits::MAX_LAYERS;
use snapblk_cache::lock::Lock;
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::job::Pushed;

use super::{merge, stack, transfer};
use crate::host::Host;

#[derive(Debug, Serialize)]
pub struct Taken {
    #[serde(flatten)]
    pub entry: Entry,
    /// The blocks that were written or zeroed since the disk's last snapshot.
    pub changed_bytes: u64,
    pub push: Option<Pushed>,
}

pub fn snapshot(host: &Host, disk: &Reference, name: &Name, push: bool) -> Result<Taken> {
    let (entry, changed_bytes) = take(host, disk, name).context(|| format!("cannot snapshot \"{disk}\""))?;
    let push = push.then(|| transfer::push(host, &Reference::Name(name.clone()), None));
    let push = push.transpose().context(|| format!("took \"{name}\", which stays on this host"))?;
    Ok(Taken { entry, changed_bytes, push })
}

fn take(host: &Host, disk: &Reference, name: &Name) -> Result<(Entry, u64)> {
    let id = host.get(disk, Kind::Disk)?.record.id;
    let _editing = Lock::edit(host.root(), id)?;
    host.catalog.check_free(name)?;
    let mut disk = host.catalog.reload(id)?;
    if disk.layers.len() >= MAX_LAYERS {
        merge::shorten_now(host, &mut disk)?;
    }
    stack::with_new_overlay(host, &mut disk, |edit, disk| edit.update(disk))?;
    stack::settle(host, &disk)?;

    let swapped_out = disk.layers.len() - 2;
    let extents = Layer::open(host.root(), disk.layers[swapped_out])?.contents()?.extents;
    let changed_bytes = extents.bytes(Content::Data) + extents.bytes(Content::Zero);
    // An empty layer would only deepen the stack, and be one more object to push.
    let empty = (changed_bytes == 0).then(|| disk.layers.remove(swapped_out));
    let snapshot = Record::new(
        Kind::Snapshot,
        disk.size_bytes,
        disk.parent,
        disk.layers[..disk.layers.len() - 1].to_vec(),
    );
    disk.parent = Some(snapshot.id);
    let entry = host.catalog.edit(|edit| edit.update(&disk).and_then(|()| edit.add(name, &snapshot)))?;
    if let Some(empty) = empty
        && stack::settle(host, &disk).is_ok()
    {
        stack::tidy(host, &[empty]);
    }
    Ok((entry, changed_bytes))
}
