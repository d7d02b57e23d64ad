//! `import`: makes a snapshot from a disk image, a folder, a tar or a container image.

use std::os::fd::BorrowedFd;

use snapblk_cache::Result;
use snapblk_snapshotter::jobs::{Import, Imported};

use crate::engine::host::Host;
use crate::engine::snapshotter;

/// If there is a `stream`, it is read in place of the request's source.
pub fn import(host: &Host, request: Import, stream: Option<BorrowedFd<'_>>) -> Result<Imported> {
    snapshotter::run_with_stream(host, request, stream)
}
