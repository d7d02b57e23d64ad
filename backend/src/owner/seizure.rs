//! Becoming a disk's one writer, as a keeper and a mount both do.

use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::model::id::RecordId;

use super::layers::Layers;
use crate::owner::control;

const SECOND_WRITER: &str = "stop that one, or fork it with \"snapblk snapshot\"";

/// A disk that is locked and recovered.
pub struct Seizure {
    pub layers: Layers,
    /// Where commands connect.
    pub control: Socket,
    pub writer_lock: Lock,
    /// Keeps commands from changing the record, until the caller can answer them.
    pub edit_lock: Lock,
}

impl Seizure {
    pub fn of(catalog: &Catalog, disk: RecordId) -> Result<Self> {
        let root = catalog.root();
        let edit_lock = Lock::edit(root, disk)?;
        let writer_lock = control::lock_stopped(root, disk, SECOND_WRITER)?;
        let mut layers = Layers::open(catalog, disk)?;
        layers.seal_if_possible();
        // Every flush would cover that overlay too, and so fail for the new writes as well.
        layers.check_no_sync_failed_below_top()?;
        let control = Socket::bind(&root.run_file(disk, RunFile::ControlSocket))?;
        Ok(Self {
            layers,
            control,
            writer_lock,
            edit_lock,
        })
    }
}
