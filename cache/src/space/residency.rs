//! How much of a stack's data is on this host.

use std::iter::Sum;

use serde::Serialize;

use crate::Result;
use crate::catalog::Catalog;
use crate::layer::{self, Layer, State};
use crate::model::id::LayerId;

/// The data of some layers, by where it is.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Residency {
    /// On this host.
    pub resident_bytes: u64,
    /// Only in a store.
    pub missing_bytes: u64,
}

impl Residency {
    /// Of one layer. `data_bytes` is its length, if a manifest has just given that.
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
            None => catalog
                .origins(id, "")?
                .first()
                .map_or(0, |origin| origin.object.data_bytes),
        };
        // A fill that is absent or damaged counts as one of which nothing has arrived.
        let missing = || {
            root.layer(id).exists().then_some(())?;
            let contents = Layer::open(root, id).ok()?.begun().ok()??;
            contents
                .arrivals
                .map_or(Some(0), |arrivals| arrivals.missing_bytes().ok())
        };
        let missing_bytes = missing().unwrap_or(data_bytes).min(data_bytes);
        Ok(Self {
            resident_bytes: data_bytes - missing_bytes,
            missing_bytes,
        })
    }

    /// Of several layers together.
    pub fn of_stack(catalog: &Catalog, layers: &[LayerId]) -> Result<Self> {
        layers.iter().map(|&id| Self::of(catalog, id, None)).sum()
    }

    /// From 0 to 1.
    pub fn share(self) -> f64 {
        match self.missing_bytes {
            0 => 1.0,
            missing => self.resident_bytes as f64 / (self.resident_bytes + missing) as f64,
        }
    }
}

impl Sum for Residency {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            resident_bytes: sum.resident_bytes + part.resident_bytes,
            missing_bytes: sum.missing_bytes + part.missing_bytes,
        })
    }
}
