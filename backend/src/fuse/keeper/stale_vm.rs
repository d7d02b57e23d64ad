//! Takes a suspended VM out of a mounted disk's record once it can no longer be resumed.
//!
//! So while a mount is ready and nobody has written to it, a VM in the disk's record can be resumed.

use snapblk_cache::Result;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::space::sweep;

use crate::owner::DiskOwner;

/// Drops the disk's VM if the disk has changed since it was suspended.
pub fn drop_if_stale(owner: &DiskOwner, _edit_lock: &Lock) -> Result<()> {
    let record = owner.catalog().reload(owner.disk())?;
    if record.vm.is_none() {
        return Ok(());
    }

    let can_be_resumed = record.current_vm().is_some() && owner.layers().is_unwritten()?;
    if !can_be_resumed {
        sweep::drop_vm(owner.catalog(), record)?;
    }
    Ok(())
}

/// Does the same as a mount ends, unless a command holds the edit lock. That command may be waiting
/// for us, so the work is then left to the next mount.
pub fn drop_if_stale_at_exit(owner: &DiskOwner) -> Result<()> {
    let root = owner.catalog().root();
    let edit_lock = Lock::try_take(&root.run_file(owner.disk(), RunFile::EditLock))?;
    match edit_lock {
        Some(edit_lock) => drop_if_stale(owner, &edit_lock),
        None => Ok(()),
    }
}
