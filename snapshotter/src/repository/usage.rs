//! Finds the space that some generations use in a store, and what removing them would free.

use std::collections::HashSet;

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::usage::{Tally, Usage};
use snapblk_cache::{Code, Result};

use super::holds;
use super::manifest::Manifest;
use super::names::{self, GenerationRef, MANIFEST_BATCH};
use crate::parallel;
use crate::store::Store;

/// Reads every manifest, since any of them may share a layer with the selected ones. What a hold keeps counts as shared.
pub fn measure(store: &dyn Store, is_selected: impl Fn(&Entry) -> bool) -> Result<Usage> {
    let held: HashSet<LayerId> = holds::list(store)?
        .into_iter()
        .flat_map(|hold| hold.layers)
        .collect();

    let mut tally = Tally::default();
    for batch in names::generations(store, "")?.chunks(MANIFEST_BATCH) {
        let manifests = parallel::map_requests(batch, |generation| read(store, generation))?;
        for manifest in manifests.into_iter().flatten() {
            let entry = manifest.entry();
            if is_selected(&entry) {
                tally.add_selected(
                    entry,
                    manifest
                        .layers()
                        .map(|object| (object.key.clone(), object.stored_bytes())),
                );
                let held_objects = manifest.layers().filter(|object| held.contains(&object.id));
                tally.add_other(held_objects.map(|object| object.key.clone()));
            } else {
                tally.add_other(manifest.layers().map(|object| object.key.clone()));
            }
        }
    }
    Ok(tally.finish())
}

fn read(store: &dyn Store, generation: &GenerationRef) -> Result<Option<Manifest>> {
    match names::get(store, &generation.name, generation.number) {
        Err(error) if matches!(error.code, Code::Corrupt | Code::Unsupported) => {
            tracing::warn!("{generation} is not counted: {error}");
            Ok(None)
        }
        result => result,
    }
}
