//! Describes the generations in a store, for listing them.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Entry;
use snapblk_cache::{Code, Result};

use super::walk::{self, Generations};
use crate::progress::Progress;
use crate::store::Store;

/// The generations that could not be described, each as `NAME@N`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Unreadable {
    /// Those that need a later release.
    pub unsupported: Vec<String>,
    /// Those whose manifests are damaged.
    pub damaged: Vec<String>,
}

/// A generation in a store.
#[derive(Debug, Serialize, Deserialize)]
pub struct StoredGeneration {
    /// The generation.
    pub entry: Entry,
    /// The length of each layer's data.
    pub data_bytes: Vec<u64>,
}

/// Describes the generations to `visit`, in order.
///
/// Hosts with different releases can share a store, so a manifest of a later release is reported, and is no error.
/// Nor does a damaged one hide the others.
pub fn describe(
    store: &dyn Store,
    generations: &Generations,
    progress: &Progress,
    mut visit: impl FnMut(StoredGeneration) -> Result<()>,
) -> Result<Unreadable> {
    let mut unreadable = Unreadable::default();
    walk::read_manifests(store, generations, progress, |generation, manifest| {
        match manifest {
            Ok(Some(manifest)) => visit(StoredGeneration {
                entry: manifest.entry(),
                data_bytes: manifest.layers().map(|layer| layer.data_bytes).collect(),
            })?,
            Ok(None) => {}
            Err(error) => match error.code {
                Code::Unsupported => unreadable.unsupported.push(generation.to_string()),
                Code::Corrupt => unreadable.damaged.push(generation.to_string()),
                _ => return Err(error),
            },
        }
        Ok(())
    })?;
    Ok(unreadable)
}
