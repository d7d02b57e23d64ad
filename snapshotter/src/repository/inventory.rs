//! Describes the generations in a store, for listing them.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Entry;
use snapblk_cache::{Code, Result};

use super::names::{self, GenerationRef};
use crate::parallel;
use crate::store::Store;

/// Generations in a store.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// Those that this release can read.
    pub stored: Vec<StoredGeneration>,
    /// Those that need a later release, each as `NAME@N`.
    pub unsupported: Vec<String>,
    /// Those whose manifests are damaged, each as `NAME@N`.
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

/// What came of reading the manifest of a generation that was listed.
enum Outcome {
    Stored(Box<StoredGeneration>),
    Unsupported,
    Damaged,
    RemovedMeanwhile,
}

/// Describes every generation of the names that start with `prefix`.
///
/// Hosts with different releases can share a store, so a manifest of a later release is reported, and is no error.
/// Nor does a damaged one hide the others.
pub fn take(store: &dyn Store, prefix: &str) -> Result<Inventory> {
    let generations = names::generations(store, prefix)?;
    let outcomes = parallel::map_requests(&generations, |generation| describe(store, generation))?;

    let mut inventory = Inventory::default();
    for (generation, outcome) in generations.iter().zip(outcomes) {
        match outcome {
            Outcome::Stored(stored) => inventory.stored.push(*stored),
            Outcome::Unsupported => inventory.unsupported.push(generation.to_string()),
            Outcome::Damaged => inventory.damaged.push(generation.to_string()),
            Outcome::RemovedMeanwhile => {}
        }
    }
    Ok(inventory)
}

fn describe(store: &dyn Store, generation: &GenerationRef) -> Result<Outcome> {
    match names::get(store, &generation.name, generation.number) {
        Ok(Some(manifest)) => Ok(Outcome::Stored(Box::new(StoredGeneration {
            entry: manifest.entry(),
            data_bytes: manifest.layers().map(|layer| layer.data_bytes).collect(),
        }))),
        Ok(None) => Ok(Outcome::RemovedMeanwhile),
        Err(error) if error.code == Code::Unsupported => Ok(Outcome::Unsupported),
        Err(error) if error.code == Code::Corrupt => Ok(Outcome::Damaged),
        Err(error) => Err(error),
    }
}
