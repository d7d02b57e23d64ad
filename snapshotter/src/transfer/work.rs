//! What one job works with.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::layer::{Fill, Layer};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::sweep;

use crate::progress::Progress;
use crate::store::{Store, Stores};

/// What a job works with, and what it leaves to be done after its answer.
pub struct Work<'a> {
    pub catalog: Catalog,
    pub store_url: String,
    pub stores: Stores,
    pub progress: &'a Progress,
    /// Layers that are readable, and still to be synced and sealed.
    pub unsynced: Vec<Fill>,
    /// Layers that nobody may evict until the job has answered.
    pub locked: Vec<Layer>,
    /// Layers to delete at the end, unless a record names them.
    pub litter: Vec<LayerId>,
    /// Locks that go to the command with the answer.
    pub handed: Vec<OwnedFd>,
}

impl Work<'_> {
    /// The store that the command named.
    pub fn store(&self) -> Result<Arc<dyn Store>> {
        self.stores.at_url(&self.store_url)
    }

    /// Has the command keep a lock, if the job succeeds.
    pub fn hand_over(&mut self, lock: BorrowedFd<'_>) -> Result<()> {
        self.handed.push(lock.try_clone_to_owned()?);
        Ok(())
    }

    /// Says whether there was anything to seal. A layer that fails to sync is fetched again when it is next needed.
    pub fn seal(&mut self) -> bool {
        let fills = std::mem::take(&mut self.unsynced);
        self.litter.extend(
            fills
                .iter()
                .filter(|fill| fill.seal().is_ok())
                .map(|fill| fill.layer().id()),
        );
        !fills.is_empty()
    }

    pub fn sweep(&mut self) {
        let _ = sweep::sweep(
            self.catalog.root(),
            &self.catalog,
            &std::mem::take(&mut self.litter),
        );
    }
}
