//! `import`: makes a snapshot from a disk image, a folder, a tar or a container image.

use snapblk_cache::Result;
use snapblk_cache::model::name::Name;
use snapblk_snapshotter::jobs::{self, Annotations, Copied, Format};

use super::endpoint::Endpoint;
use crate::engine::host::Host;
use crate::engine::snapshotter;

/// Without a size or a format, the snapshotter works it out from the source.
pub fn import(
    host: &Host,
    source: Endpoint<'_>,
    name: Name,
    size_bytes: Option<u64>,
    format: Option<Format>,
    annotations: Annotations,
) -> Result<Copied> {
    let job = jobs::Import {
        source: source.name,
        name,
        size_bytes,
        format,
        annotations,
    };
    snapshotter::run_with_stream(host, job, source.stream)
}
