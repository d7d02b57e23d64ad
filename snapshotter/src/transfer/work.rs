//! The state of one job, from its start until its process exits.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Record};
use snapblk_cache::layer::{Fill, Layer};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::sweep;

use crate::progress::Progress;
use crate::store::{Store, Stores};

/// What a job works with, and what it leaves to be done when it ends.
pub struct Work<'a> {
    pub catalog: Catalog,
    /// The store that the command named.
    pub store_url: String,
    pub stores: Stores,
    pub progress: &'a Progress,
    /// The command's own input or output, if the job is to use that in place of a file.
    pub stream: Option<File>,
    /// Layers that have arrived and can be read. They are synced and sealed later, so that the command need not wait.
    pub unsealed_fills: Vec<Fill>,
    /// Layers that nobody may evict until the job has its result.
    pub locked_layers: Vec<Layer>,
    /// Layers to delete at the end, unless a record names them by then.
    pub layers_to_sweep: Vec<LayerId>,
    /// Locks that go to the command with the result, if the job succeeds.
    pub locks_for_command: Vec<OwnedFd>,
}

impl<'a> Work<'a> {
    pub fn new(
        catalog: Catalog,
        store_url: String,
        stores: Stores,
        progress: &'a Progress,
        stream: Option<File>,
    ) -> Self {
        Self {
            catalog,
            store_url,
            stores,
            progress,
            stream,
            unsealed_fills: Vec::new(),
            locked_layers: Vec::new(),
            layers_to_sweep: Vec::new(),
            locks_for_command: Vec::new(),
        }
    }

    /// Opens the store that the command named.
    pub fn store(&self) -> Result<Arc<dyn Store>> {
        self.stores.at_url(&self.store_url)
    }

    /// Keeps a record's layers from eviction until the job has its result.
    pub fn lock_layers(&mut self, record: &Record) -> Result<()> {
        for id in record.all_layers() {
            let layer = Layer::open(self.catalog.root(), id)?;
            self.locked_layers.push(layer);
        }
        Ok(())
    }

    /// Has the command keep a lock, if the job succeeds.
    pub fn pass_to_command(&mut self, lock: BorrowedFd<'_>) -> Result<()> {
        self.locks_for_command.push(lock.try_clone_to_owned()?);
        Ok(())
    }

    /// Syncs what has arrived, and seals the layers that are complete. One that fails to sync is fetched again when it is next needed.
    pub fn seal_fills(&mut self) {
        let fills = std::mem::take(&mut self.unsealed_fills);
        for fill in &fills {
            if fill.finish().is_ok() {
                // Its record may have been removed while we had it locked.
                self.layers_to_sweep.push(fill.layer().id());
            }
        }
    }

    /// Deletes those layers in [`Self::layers_to_sweep`] that no record names.
    pub fn sweep(&mut self) {
        let layers = std::mem::take(&mut self.layers_to_sweep);
        // A layer that stays only takes up space, until the next `gc` or eviction.
        let _ = sweep::sweep(self.catalog.root(), &self.catalog, &layers);
    }
}
