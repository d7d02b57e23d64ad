//! `create`: a new, empty overlay on top of a snapshot's layers.

use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result};

use super::{stack, transfer};
use crate::host::Host;

pub fn create(host: &Host, name: &Name, from: Option<&Reference>, size_bytes: Option<u64>) -> Result<Entry> {
    let create = || {
        host.catalog.check_free(name)?;
        let base = from.map(|from| transfer::find_or_pull(host, from)).transpose()?.map(|entry| entry.record);
        let least = base.as_ref().map_or(0, |base| base.size_bytes);
        let size_bytes = size_bytes.unwrap_or(least);
        if size_bytes < least {
            return Err(Code::Usage.error(format!(
                "--size {size_bytes} would cut off a snapshot of {least} bytes; give at least that"
            )));
        }
        let (parent, layers) = base.map_or((None, Vec::new()), |base| (Some(base.id), base.layers));
        let mut disk = Record::new(Kind::Disk, size_bytes, parent, layers);
        stack::with_new_overlay(host, &mut disk, |edit, disk| {
            // While the snapshot exists, nobody has deleted its layers.
            parent.map(|parent| host.catalog.reload(parent)).transpose()?;
            edit.add(name, disk)
        })
    };
    create().context(|| format!("cannot create \"{name}\""))
}
