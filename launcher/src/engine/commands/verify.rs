//! `verify`: reads every layer of a disk or a snapshot, and checks it against its hash.

use snapblk_cache::model::name::Reference;
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::{self, Verified};

use crate::engine::host::Host;
use crate::engine::{lookup, restore, snapshotter};

/// Verifies this host's copy.
pub fn verify(host: &Host, reference: &Reference) -> Result<Verified> {
    let entry = lookup::get_local(host, reference)?;
    let (entry, _layers) = restore::lock_current(host, entry)?;
    snapshotter::run(host, jobs::Verify { entry }).context(|| failure(reference))
}

/// Verifies the store's copy.
pub fn verify_remote(host: &Host, reference: &Reference) -> Result<Verified> {
    let job = jobs::VerifyRemote {
        reference: reference.clone(),
    };
    snapshotter::run(host, job).context(|| failure(reference))
}

fn failure(reference: &Reference) -> String {
    format!("\"{reference}\" fails verification")
}
