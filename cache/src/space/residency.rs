//! How much of a stack's data is on this host.

use std::collections::HashMap;
use std::iter::Sum;

use serde::Serialize;

use crate::Result;
use crate::catalog::{Catalog, Record};
use crate::host::root::Root;
use crate::layer::stack::Stack;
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

    /// The residency of all of a record's layers. Frames that its disk hides are not missing.
    pub fn of_record(catalog: &Catalog, record: &Record) -> Result<Self> {
        Self::of_record_with(catalog, record, |_, id| Self::of(catalog, id, None))
    }

    /// Like [`Self::of_record`]. `of_layer` gives [`Self::of`] for the layer that has this index in
    /// [`Record::all_layers`].
    pub fn of_record_with(
        catalog: &Catalog,
        record: &Record,
        of_layer: impl FnMut(usize, LayerId) -> Result<Self>,
    ) -> Result<Self> {
        let layers = Self::by_layer(catalog, record, of_layer)?;
        Ok(layers.into_iter().map(|(_, residency)| residency).sum())
    }

    /// The data of some records that is only in a store. A layer that they share counts once.
    pub fn missing_bytes_of<'a>(
        catalog: &Catalog,
        records: impl Iterator<Item = &'a Record>,
    ) -> Result<u64> {
        let mut missing: HashMap<LayerId, u64> = HashMap::new();
        for record in records {
            for (id, residency) in
                Self::by_layer(catalog, record, |_, id| Self::of(catalog, id, None))?
            {
                let bytes = missing.entry(id).or_default();
                *bytes = residency.missing_bytes.max(*bytes);
            }
        }
        Ok(missing.values().sum())
    }

    fn by_layer(
        catalog: &Catalog,
        record: &Record,
        mut of_layer: impl FnMut(usize, LayerId) -> Result<Self>,
    ) -> Result<Vec<(LayerId, Self)>> {
        let shown_missing = shown_missing_bytes(catalog.root(), record);
        let mut layers = Vec::new();
        for (index, id) in record.all_layers().into_iter().enumerate() {
            let mut residency = of_layer(index, id)?;
            if let Some(&bytes) = shown_missing.get(&id) {
                residency.missing_bytes = residency.missing_bytes.min(bytes);
            }
            layers.push((id, residency));
        }
        Ok(layers)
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

/// Whether every block of a record can be read without a store.
pub fn is_all_here(root: &Root, record: &Record) -> bool {
    let shown_missing = shown_missing_bytes(root, record);
    let is_here =
        |id| layer::state(root, id) != State::Incomplete || shown_missing.get(&id) == Some(&0);
    record.all_layers().into_iter().all(is_here)
}

/// For each layer of a record's disk that is being filled, how much of what shows is missing. It has none
/// if that cannot be told, and none that the record's VM has too.
fn shown_missing_bytes(root: &Root, record: &Record) -> HashMap<LayerId, u64> {
    let is_incomplete = |&id: &LayerId| layer::state(root, id) == State::Incomplete;
    if !record.layers.iter().any(is_incomplete) {
        return HashMap::new();
    }
    let mut layers = record.layers.clone();
    layers.retain(|&id| layer::state(root, id) != State::Open);
    let Ok(Some(stack)) = Stack::open_begun(root, &layers) else {
        return HashMap::new();
    };
    let of_vm = record.vm_layers();
    let missing = stack.missing_bytes().unwrap_or_default();
    missing
        .into_iter()
        .filter(|(id, _)| !of_vm.contains(id))
        .collect()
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
