//! Changing a disk's stack, whether or not it is being served. The caller holds the disk's edit lock.

use snapblk_backend::control::{self, Access};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Edit, Record};
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::sweep;

use crate::host::Host;

/// Puts a new, durable overlay on top of `disk`, and has `record` store that in one transaction.
pub fn with_new_overlay<T>(
    host: &Host,
    disk: &mut Record,
    record: impl FnOnce(&Edit<'_>, &Record) -> Result<T>,
) -> Result<T> {
    let overlay = Layer::create(host.root())?;
    let id = overlay.id();
    disk.layers.push(id);
    let recorded =
        overlay.start_overlay(disk.end()).and_then(|()| host.catalog.edit(|edit| record(edit, disk)));
    drop(overlay);
    recorded.inspect_err(|_| tidy(host, &[id]))
}

/// Makes the stored record the one in force: a keeper turns to it, and every layer but the top is sealed.
///
/// The record is synced before this, and a layer is sealed only once its writer has confirmed the
/// swap. So a crash at any step leaves at worst an empty overlay on top, which is harmless.
pub fn settle(host: &Host, disk: &Record) -> Result<()> {
    loop {
        match control::reach(host.root(), disk.id)? {
            Access::Served(keeper) => {
                if keeper.reload()?.is_some() {
                    return Ok(());
                }
            }
            Access::Stopped(_writer_lock) => {
                for &id in &disk.layers[..disk.layers.len() - 1] {
                    if layer::state(host.root(), id) == State::Open {
                        Layer::open(host.root(), id)?.seal_overlay()?;
                    }
                }
                return Ok(());
            }
        }
    }
}

/// Deletes those of the layers that nothing needs. What cannot be deleted now is only litter.
pub fn tidy(host: &Host, layers: &[LayerId]) {
    let _ = sweep::sweep(host.root(), &host.catalog, layers);
}
