//! Finds the space that some generations use in a store, and what removing them would free.

use std::collections::HashSet;

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::usage::{Tally, Usage};
use snapblk_cache::{Code, Result};

use super::{holds, walk};
use crate::progress::Progress;
use crate::store::Store;

/// Reads every manifest, since any of them may share a layer with the selected ones. What a hold keeps counts as shared.
pub fn measure(
    store: &dyn Store,
    progress: &Progress,
    is_selected: impl Fn(&Entry) -> Result<bool>,
) -> Result<Usage> {
    let held: HashSet<LayerId> = holds::list(store)?
        .into_iter()
        .flat_map(|hold| hold.layers)
        .collect();

    let mut tally = Tally::default();
    let live = walk::live_generations(store, "", progress)?;
    walk::read_manifests(store, &live, progress, |generation, manifest| {
        let manifest = match manifest {
            Ok(Some(manifest)) => manifest,
            Ok(None) => return Ok(()),
            Err(error) if matches!(error.code, Code::Corrupt | Code::Unsupported) => {
                tracing::warn!("{generation} is not counted: {error}");
                return Ok(());
            }
            Err(error) => return Err(error),
        };

        let entry = manifest.entry();
        if is_selected(&entry)? {
            let objects = manifest.layers();
            tally.add_selected(
                entry,
                objects.map(|object| (object.key.clone(), object.stored_bytes())),
            );
            let held_objects = manifest.layers().filter(|object| held.contains(&object.id));
            tally.add_other(held_objects.map(|object| object.key.clone()));
        } else {
            tally.add_other(manifest.layers().map(|object| object.key.clone()));
        }
        Ok(())
    })?;
    Ok(tally.finish())
}
