//! `resize`: grows a disk, served or not, by swapping in a larger overlay.

use std::cmp::Ordering;

use snapblk_backend::owner::control;
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Event;
use snapblk_cache::{Code, Result};

use crate::engine::apply::apply_record;
use crate::engine::host::Host;
use crate::engine::{restore, stack};

/// Takes the disk's edit lock, and releases it before it returns.
pub fn resize(host: &Host, disk: &Reference, size_bytes: u64) -> Result<Entry> {
    let entry = host.get(disk, Kind::Disk)?;
    let _editing = Lock::edit(host.root(), entry.record.id)?;
    let mut record = host.catalog.reload(entry.record.id)?;

    match size_bytes.cmp(&record.size_bytes) {
        Ordering::Less => {
            return Err(Code::Usage.error(format!(
                "it has {} bytes, and a disk can only grow; give at least that",
                record.size_bytes
            )));
        }
        Ordering::Equal => {
            // An earlier resize may have been killed before it could tell the server.
            stack::prepare_to_seal(host, &mut record)?;
            apply_record(host, &record)?;
        }
        Ordering::Greater => {
            host.catalog
                .edit(|edit| edit.apply(record.id, Event::MayChange))?;
            restore::make_servable(host, &record)?;
            stack::swap_overlay(host, &mut record, size_bytes, |_, _, _| Ok(()))?;
        }
    }
    control::write_back(host.root(), record.id)?;
    Ok(Entry { record, ..entry })
}
