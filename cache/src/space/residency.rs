//! How much of a stack's data is on this host.

use std::iter::Sum;

use serde::Serialize;

use crate::Result;
use crate::catalog::Catalog;
use crate::host::root::Root;
use crate::layer::{self, Layer, State};
use crate::model::id::LayerId;

/// The data of some layers, by where it is.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Residency {
    /// The data that is on this host.
    pub resident_bytes: u64,
    /// The data that is only in a store.
    pub missing_bytes: u64,
}

impl Residency {
    /// The residency of one layer. `data_bytes` is the length of its data, if the caller knows that
    /// from a manifest.
    pub fn of(catalog: &Catalog, id: LayerId, data_bytes: Option<u64>) -> Result<Self> {
        let root = catalog.root();
        if layer::state(root, id) != State::Incomplete {
            return Ok(Self {
                resident_bytes: layer::allocated_bytes(root, id),
                missing_bytes: 0,
            });
        }

        let data_bytes = match data_bytes {
            Some(bytes) => bytes,
            None => stored_data_bytes(catalog, id)?,
        };
        let missing_bytes = match bytes_left_to_fill(root, id) {
            // The last frame is counted as full, so that number can be too large.
            Some(bytes) => bytes.min(data_bytes),
            None => data_bytes,
        };
        Ok(Self {
            resident_bytes: data_bytes - missing_bytes,
            missing_bytes,
        })
    }

    /// The residency of several layers together.
    pub fn of_stack(catalog: &Catalog, layers: &[LayerId]) -> Result<Self> {
        layers.iter().map(|&id| Self::of(catalog, id, None)).sum()
    }

    /// The share of the data that is on this host, from 0 to 1.
    pub fn share(self) -> f64 {
        if self.missing_bytes == 0 {
            return 1.0;
        }
        let total_bytes = self.resident_bytes + self.missing_bytes;
        self.resident_bytes as f64 / total_bytes as f64
    }
}

impl Sum for Residency {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        for part in parts {
            total.resident_bytes += part.resident_bytes;
            total.missing_bytes += part.missing_bytes;
        }
        total
    }
}

/// The length of a layer's data in a store, or 0 if no store is known to have it.
fn stored_data_bytes(catalog: &Catalog, id: LayerId) -> Result<u64> {
    match catalog.origins(id, "")?.first() {
        Some(origin) => Ok(origin.object.data_bytes),
        None => Ok(0),
    }
}

/// What a layer's fill has still to fetch, or `None` if the fill has not begun or is damaged.
fn bytes_left_to_fill(root: &Root, id: LayerId) -> Option<u64> {
    // Opening the layer would make a folder for it.
    if !root.layer(id).exists() {
        return None;
    }
    let begun = Layer::open(root, id).ok()?.contents_if_begun();
    let Ok(Some(contents)) = begun else {
        return None;
    };
    match contents.arrivals {
        Some(arrivals) => arrivals.missing_bytes().ok(),
        // The layer has been sealed in the meantime.
        None => Some(0),
    }
}
