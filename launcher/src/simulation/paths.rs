//! The paths that all the simulated hosts share.

use std::path::PathBuf;

#[derive(Clone)]
pub struct Paths {
    /// Where the hosts look for the store.
    pub mount_point: PathBuf,
    /// Where the store really is. That is elsewhere while it is unmounted.
    pub store: PathBuf,
    /// The file that `export` writes.
    pub export: PathBuf,
    /// The OCI layout that hosts import from.
    pub layout: PathBuf,
    /// The observer's root, which has nothing but the counters of its reads.
    pub observer_root: PathBuf,
}
