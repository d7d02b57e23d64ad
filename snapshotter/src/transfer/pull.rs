//! Pull: downloads every block of a generation into the cache.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Entry;
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::residency;
use snapblk_cache::{Code, Result};

use super::fetch::Wanted;
use super::work::Work;
use super::{collision, fetch, identity, origins, verify};
use crate::repository::names;

/// The result of a pull.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pulled {
    /// The generation.
    #[serde(flatten)]
    pub entry: Entry,
    /// The store's URL.
    pub store: String,
    /// How many layers this host lacked.
    pub downloaded_layers: usize,
    /// The length of the indexes and frames that were fetched.
    pub downloaded_bytes: u64,
}

/// Downloads the layers that this host lacks of a generation, and adds the generation to the catalog.
pub fn pull(work: &mut Work<'_>, reference: &Reference) -> Result<Pulled> {
    let store = &*work.store()?;
    let found = identity::confirm_during(&work.catalog, store, || names::find(store, reference))?;
    let manifest = found.manifest;
    collision::resolve(work, store, &manifest)?;

    let mut missing = Vec::new();
    for object in manifest.layers() {
        let origin = origins::in_store(store, object);
        let is_here = fetch::lock_and_check(work, object.id, Some(origin))?;
        if !is_here {
            missing.push(object.clone());
        }
    }

    let record = manifest.entry().record;
    // Such layers go through the fetch all the same, which makes the frames that they have durable.
    let lacks_only_hidden_frames = residency::is_all_here(work.catalog.root(), &record);
    let fetched_bytes = match fetch::fetch_objects(work, store, &missing, Wanted::Record(&record)) {
        Ok(bytes) => bytes,
        Err(error) if error.code == Code::Corrupt => {
            // A pull writes no hold, so its objects may have gone with their generation. If so, we report that.
            let generation = Reference::Generation(manifest.name.clone(), manifest.generation);
            names::find(store, &generation)?;
            return Err(error);
        }
        Err(error) => return Err(error),
    };

    verify::check_references(work.catalog.root(), &record)?;
    let (downloaded_layers, downloaded_bytes) = if lacks_only_hidden_frames {
        (0, 0)
    } else {
        (missing.len(), fetched_bytes)
    };

    // An interrupted pull records nothing.
    work.progress.check_not_interrupted()?;
    let entry = work
        .catalog
        .edit(|edit| origins::record_generation(edit, store, &manifest))?;
    Ok(Pulled {
        entry,
        store: store.address().url.clone(),
        downloaded_layers,
        downloaded_bytes,
    })
}
