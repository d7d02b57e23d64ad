//! Puts a change to a disk's record into effect, whether or not the disk is being served.

use snapblk_backend::owner::control::{self, Access, OwnerConnection};
use snapblk_cache::catalog::Record;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::{Code, Result};

use super::host::Host;

/// Has the disk's server, if it has one, switch to the record that is in the catalog. Afterwards
/// every layer but the top one is sealed. The caller holds the disk's edit lock.
///
/// The record is synced before this, and a layer is sealed only once its writer has confirmed the
/// swap. So a crash at any step leaves at worst an empty overlay on top, which is harmless.
pub fn apply_record(host: &Host, disk: &Record) -> Result<()> {
    loop {
        match control::reach(host.root(), disk.id)? {
            Access::Served(server) => {
                // There is no answer if the server has just exited, so we then look again.
                if server.reload()?.is_some() {
                    return Ok(());
                }
            }
            Access::Stopped(_writer_lock) => return seal_old_overlays(host, disk),
        }
    }
}

/// Refuses a server that cannot pause writes, cap a whole disk, or read a record that has volumes or references.
pub fn check_is_of_this_release(server: OwnerConnection) -> Result<()> {
    // A server that has just exited is in nobody's way.
    if server.can_pause()? == Some(false) {
        return Err(Code::Busy.error(
            "a process of the first release serves it, and that does not know snapshots of several \
             disks, references or --max-bytes; restart its server from this release",
        ));
    }
    Ok(())
}

/// The caller holds the disk's writer lock.
fn seal_old_overlays(host: &Host, disk: &Record) -> Result<()> {
    // The record may come from a command that was killed before it could sync it.
    host.catalog.sync()?;

    for &id in disk.fixed_layers() {
        if !layer::has_overlay_map(host.root(), id) {
            continue;
        }
        let layer = Layer::open(host.root(), id)?;
        if layer.state() == State::Open {
            layer.seal_overlay()?;
        } else {
            layer.finish_seal()?;
        }
    }
    Ok(())
}
