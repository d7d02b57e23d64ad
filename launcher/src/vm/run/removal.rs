//! `run --rm`: removes the disk once its VM has ended.

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::Selection;

use crate::engine::commands::remove;
use crate::engine::host::Host;

/// Call this once the disk's backend has stopped. A persistent disk stays unless its store has all of it.
pub fn remove_disk(host: &Host, disk: &Entry) -> Result<()> {
    let id = disk.record.id;
    let options = remove::Options {
        if_pushed: host.catalog.persistence(id)?.is_some(),
        dry_run: false,
    };
    match remove::remove(
        host,
        Selection::References(vec![Reference::Id(id)]),
        options,
    ) {
        Ok(_) => Ok(()),
        Err(error) if error.code == Code::NotFound => Ok(()),
        Err(error) => Err(error).context(|| format!("--rm has left \"{disk}\" in place")),
    }
}
