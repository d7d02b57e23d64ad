//! Lists a store's objects.

use snapblk_cache::{Context, Result};

use crate::progress::Progress;
use crate::store::{Listed, Store, keys};

/// The limit that lists everything.
pub const NO_LIMIT: usize = usize::MAX;

/// Every object whose key starts with `prefix`, without the folder placeholders.
pub fn all(store: &dyn Store, prefix: &str) -> Result<Vec<Listed>> {
    let mut listed = first(store, prefix, NO_LIMIT)?;
    listed.retain(|object| !is_folder_placeholder(object));
    Ok(listed)
}

/// The numbers of the epochs or the beats that have this prefix, lowest first.
pub fn numbers(store: &dyn Store, prefix: &str) -> Result<Vec<u64>> {
    let objects = all(store, prefix)?;
    let number = |object: &Listed| keys::parse_number(prefix, &object.key);
    let mut numbers: Vec<u64> = objects.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// Visits the objects that [`all`] would return, in any order and in bounded memory. This is a stage of `progress`.
pub fn for_each(
    store: &dyn Store,
    prefix: &str,
    progress: &Progress,
    mut visit: impl FnMut(Listed) -> Result<()>,
) -> Result<()> {
    progress.count(&format!("listing {prefix}"), 0);
    let scanned = store.scan(prefix, &mut |object| {
        if !is_folder_placeholder(&object) {
            visit(object)?;
        }
        progress.advance(1)
    });
    scanned.context(|| format!("cannot list {}", store.url_of(prefix)))
}

/// The first `limit` objects whose keys start with `prefix`. Folder placeholders are among them.
pub fn first(store: &dyn Store, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
    store
        .list(prefix, limit)
        .context(|| format!("cannot list {}", store.url_of(prefix)))
}

/// Whether this is one of the empty objects that S3 consoles create to stand for a folder.
pub fn is_folder_placeholder(object: &Listed) -> bool {
    object.key.ends_with('/')
}
