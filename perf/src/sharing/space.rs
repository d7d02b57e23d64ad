//! The space that a host and its directory store take.

use std::os::unix::fs::MetadataExt;

use snapblk_tests::MIB;
use snapblk_tests::host::{Host, files_in};

/// In MiB.
#[derive(Clone, Copy)]
pub struct Space {
    /// The lengths of the objects.
    pub store: f64,
    /// The blocks that the files of the layers have been given.
    pub host: f64,
}

impl Space {
    /// The host must have its store in the folder `store`.
    pub fn of(host: &Host) -> Self {
        rustix::fs::sync();
        let sizes = |folder| {
            let files = files_in(folder).into_iter();
            files.flat_map(|file| file.metadata())
        };
        Self {
            store: mib(sizes(host.path("store")).map(|file| file.len()).sum()),
            host: mib(sizes(host.root.join("layers"))
                .map(|file| file.blocks() * 512)
                .sum()),
        }
    }

    pub fn added_by(host: &Host, work: impl FnOnce()) -> Self {
        let before = Self::of(host);
        work();
        let after = Self::of(host);
        Self {
            store: after.store - before.store,
            host: after.host - before.host,
        }
    }
}

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}
