//! Makes layers ready to be served while their frames are still in a store, for a restore and for a resume.
//!
//! Each layer that this host lacks needs its index, so that its fill can begin, and a hold. The locks on the layers and
//! on the holds go to the command, which keeps them until a record needs both.

use std::os::fd::AsFd;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Origin, Record, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{Contents, Fill, Layer, State};
use snapblk_cache::model::id::LayerId;

use super::download::{self, Download};
use super::hold::{self, PendingHold};
use super::work::Work;
use super::{fetch, replace};
use crate::progress::Progress;
use crate::store::Store;

/// What some layers need before they can be served.
#[derive(Default)]
pub struct Needs {
    /// The layers that are not sealed, and that no hold covers.
    pub hold: Vec<LayerId>,
    /// The layers that have no fill from this boot.
    pub fill: Vec<LayerId>,
}

/// A layer of which every frame has arrived, and that nobody has sealed yet.
struct Unsealed {
    layer: Layer,
    contents: Contents,
}

impl Unsealed {
    fn seal(self) -> Result<()> {
        // There is no fill if another process has sealed it meanwhile.
        if let Some(arrivals) = &self.contents.arrivals
            && let Some(fill) = Fill::begin(self.layer, &self.contents.extents, &arrivals.frames)?
        {
            fill.seal()?;
        }
        Ok(())
    }
}

/// Locks some layers and the holds that cover them for the command, and finds out what the layers still need.
///
/// `new_origin` gives a layer's copy that the catalog may not know of yet, from which the layer can be repaired.
pub fn lock_and_survey(
    work: &mut Work<'_>,
    layers: &[LayerId],
    new_origin: impl Fn(LayerId) -> Option<Origin>,
) -> Result<Needs> {
    let mut needs = Needs::default();
    let mut unsealed_layers = Vec::new();
    for &id in layers {
        let layer = Layer::open(work.catalog.root(), id)?;
        work.pass_to_command(layer.as_fd())?;
        let is_overlay = layer.state() == State::Open;
        if is_overlay {
            continue;
        }

        let Some(contents) = replace::open_repaired(work, &layer, new_origin(id))? else {
            needs.fill.push(id);
            needs.hold.push(id);
            continue;
        };
        let is_sealed = contents.arrivals.is_none();
        if is_sealed {
            continue;
        }
        needs.hold.push(id);
        if contents.is_complete()? {
            unsealed_layers.push(Unsealed { layer, contents });
        }
    }

    for lock in hold::share_existing(&work.catalog, &mut needs.hold)? {
        work.pass_to_command(lock.as_fd())?;
    }

    // A pull has just brought these. Syncing them is quicker than writing a hold, and needs no store.
    for unsealed in unsealed_layers {
        let id = unsealed.layer.id();
        if let Some(position) = needs.hold.iter().position(|&other| other == id) {
            unsealed.seal()?;
            needs.hold.remove(position);
        }
    }
    Ok(needs)
}

/// Begins a fill for each of these objects of a record.
///
/// A VM's state is downloaded at once, since it is small and a VMM reads all of it first.
pub fn begin_fills(
    root: &Root,
    store: &dyn Store,
    objects: &[StoredLayer],
    record: &Record,
    progress: &Progress,
) -> Result<()> {
    let mut downloads = fetch::begin_all(root, store, objects, Some(record))?;

    if let Some(vm) = &record.vm {
        downloads.retain(|download| vm.vm_state.layers.contains(&download.fill.layer().id()));
        // The disk can be served without the VM's state, and resuming the VM tries again.
        let _ = download_and_seal(&downloads, progress);
    }
    Ok(())
}

fn download_and_seal(downloads: &[Download<'_>], progress: &Progress) -> Result<()> {
    download::download(downloads, progress)?;
    for download in downloads {
        download.fill.seal()?;
    }
    Ok(())
}

/// Confirms a hold, and has the command keep its lock.
pub fn confirm_for_command(work: &mut Work<'_>, hold: PendingHold) -> Result<()> {
    let lock = hold.confirm(&work.catalog)?;
    work.pass_to_command(lock.as_fd())
}
