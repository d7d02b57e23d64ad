//! `pull`: downloads a snapshot from the store.

use snapblk_cache::model::name::Reference;
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::{self, Pulled};

use crate::engine::host::Host;
use crate::engine::snapshotter;

pub fn pull(host: &Host, snapshot: &Reference) -> Result<Pulled> {
    let job = jobs::Pull {
        reference: snapshot.clone(),
    };
    snapshotter::run(host, job).context(|| format!("cannot pull \"{snapshot}\""))
}
