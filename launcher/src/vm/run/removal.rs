//! `run --rm`: removes the disk once its VM has ended.

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::PushState;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::Selection;

use crate::engine::commands::remove;
use crate::engine::host::Host;

/// Call this once the disk's backend has stopped. A persistent disk stays unless its store has all of it.
pub fn remove_disk(host: &Host, disk: &Entry) -> Result<()> {
    let left_in_place = || format!("--rm has left \"{disk}\" in place");
    let unpushed =
        || Code::Unpushed.error("its store lacks some of it; push it, and then remove it");

    let id = disk.record.id;
    let persistence = host.catalog.persistence(id)?;
    // `if_pushed` alone would be content with a snapshot on this host that has the same layers.
    if persistence
        .as_ref()
        .is_some_and(|found| found.state == PushState::Owed)
    {
        return Err(unpushed()).context(left_in_place);
    }
    let options = remove::Options {
        if_pushed: persistence.is_some(),
        dry_run: false,
    };
    let selection = Selection::References(vec![Reference::Id(id)]);
    match remove::remove(host, selection, options) {
        Ok(_) => Ok(()),
        Err(error) if error.code == Code::NotFound => Ok(()),
        Err(error) if error.code == Code::Unpushed => Err(unpushed()).context(left_in_place),
        Err(error) => Err(error).context(left_in_place),
    }
}
