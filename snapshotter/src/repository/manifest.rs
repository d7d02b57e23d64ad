//! Manifests: the JSON object, written last and only once, that makes a generation exist.

use std::collections::HashSet;
use std::fmt::Display;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{
    Details, Entry, Kind, Part, PartContents, Platform, Record, StoredLayer, Vm,
};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::limits::{
    MAX_DISK_BYTES, MAX_LAYERS, MAX_VM_STATE_BYTES, check_disk_size,
};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Error, Result};

use crate::store::keys;
use crate::vhs::MAX_INDEX_BYTES;

/// A longer object is not read.
pub const MAX_MANIFEST_BYTES: u64 = 1 << 20;
/// The limit on all of a snapshot's indexes together, since a restore has them in memory at once.
const MAX_TOTAL_INDEX_BYTES: u64 = 1 << 30;
/// The limit on one layer's object. No disk comes near it, even if its data does not compress.
const MAX_OBJECT_BYTES: u64 = 2 * MAX_DISK_BYTES;

/// One generation of a name: a snapshot, and the objects that have its layers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    format: JsonHeader,
    pub name: Name,
    pub generation: u64,
    /// The snapshot's ID.
    pub id: RecordId,
    created: String,
    parent: Option<RecordId>,
    /// The disk that pushed it. Only the first release writes this, since two copies of a root would name the same disk.
    pub writer: Option<RecordId>,
    #[serde(flatten)]
    details: Details,
    /// Present if and only if the parts `memory` and `vm_state` are.
    vm: Option<Platform>,
    parts: Parts,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Parts {
    disk: PartContents<StoredLayer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<PartContents<StoredLayer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vm_state: Option<PartContents<StoredLayer>>,
}

impl Parts {
    fn all(&self) -> impl Iterator<Item = &PartContents<StoredLayer>> {
        [&self.disk]
            .into_iter()
            .chain(&self.memory)
            .chain(&self.vm_state)
    }
}

impl Manifest {
    /// The manifest that publishes `snapshot` as `name@generation`. `objects` has one for each of its layers, in order.
    pub fn new(name: &Name, generation: u64, snapshot: &Record, objects: &[StoredLayer]) -> Self {
        let stored = |part| Some(with_objects(&snapshot.part(part)?, objects));
        Self {
            format: format::MANIFEST.json_header(),
            name: name.clone(),
            generation,
            id: snapshot.id,
            created: snapshot.created.clone(),
            parent: snapshot.parent,
            writer: None,
            details: snapshot.details.clone(),
            vm: snapshot.vm.as_ref().map(|vm| vm.platform.clone()),
            parts: Parts {
                disk: stored(Part::Disk).expect("every record has a disk"),
                memory: stored(Part::Memory),
                vm_state: stored(Part::VmState),
            },
        }
    }

    /// The layers of all its parts, in the order of [`Record::all_layers`].
    pub fn layers(&self) -> impl Iterator<Item = &StoredLayer> {
        self.parts.all().flat_map(|part| &part.layers)
    }

    /// The object that it names for a layer.
    pub fn object_of(&self, layer: LayerId) -> Option<&StoredLayer> {
        self.layers().find(|object| object.id == layer)
    }

    /// The snapshot, under the name and the number of this generation.
    pub fn entry(&self) -> Entry {
        let disk = without_objects(&self.parts.disk);
        let mut record = Record {
            id: self.id,
            kind: Kind::Snapshot,
            size_bytes: disk.size_bytes,
            created: self.created.clone(),
            parent: self.parent,
            layers: disk.layers,
            vm: None,
            details: self.details.clone(),
        };
        if let Some(platform) = &self.vm
            && let Some(memory) = &self.parts.memory
            && let Some(vm_state) = &self.parts.vm_state
        {
            record.vm = Some(Vm {
                memory: without_objects(memory),
                vm_state: without_objects(vm_state),
                platform: platform.clone(),
                disk_fingerprint: record.disk_fingerprint(),
            });
        }
        Entry {
            name: self.name.clone(),
            generation: Some(self.generation),
            record,
        }
    }

    /// Reads a manifest, and checks all of it, since a store's contents are not trusted.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let manifest: Self = format::MANIFEST.parse_json(bytes, "the manifest")?;
        manifest.details.check().map_err(damaged)?;
        check_disk_size(manifest.parts.disk.size_bytes).map_err(damaged)?;
        manifest.check_times()?;
        manifest.check_vm()?;
        manifest.check_stacks()?;
        manifest.check_objects()?;
        Ok(manifest)
    }

    fn check_times(&self) -> Result<()> {
        if let Some(expires) = &self.details.expires {
            humantime::parse_rfc3339(expires).map_err(damaged)?;
        }
        humantime::parse_rfc3339(&self.created).map_err(damaged)?;
        Ok(())
    }

    fn check_vm(&self) -> Result<()> {
        let possible_state_bytes = 1..=MAX_VM_STATE_BYTES;
        match (&self.vm, &self.parts.memory, &self.parts.vm_state) {
            (None, None, None) => Ok(()),
            (Some(_), Some(memory), Some(state))
                if possible_state_bytes.contains(&state.size_bytes) =>
            {
                check_disk_size(memory.size_bytes).map_err(damaged)
            }
            _ => Err(damaged(
                "its VM lacks a part, or has a state of an impossible length",
            )),
        }
    }

    fn check_stacks(&self) -> Result<()> {
        // A disk that is made from the snapshot needs room for its overlay.
        let is_too_deep = self.parts.all().any(|part| part.layers.len() >= MAX_LAYERS);
        if is_too_deep {
            return Err(damaged("it has too many layers"));
        }
        if self.has_a_layer_twice() {
            return Err(damaged("it names a layer twice"));
        }
        Ok(())
    }

    fn has_a_layer_twice(&self) -> bool {
        let distinct: HashSet<LayerId> = self.layers().map(|layer| layer.id).collect();
        distinct.len() < self.layers().count()
    }

    fn check_objects(&self) -> Result<()> {
        if let Some(layer) = self.layers().find(|layer| !is_possible(layer)) {
            let id = layer.id;
            return Err(damaged(format!(
                "layer {id} has an impossible key or index"
            )));
        }
        let total_index_bytes: u64 = self.layers().map(|layer| layer.index_bytes).sum();
        if total_index_bytes > MAX_TOTAL_INDEX_BYTES {
            return Err(damaged("its layers' indexes take more than 1 GiB"));
        }
        Ok(())
    }
}

/// Whether a push could have written this object.
fn is_possible(object: &StoredLayer) -> bool {
    keys::is_layer(object.id, &object.key)
        && (1..=MAX_INDEX_BYTES as u64).contains(&object.index_bytes)
        && object.stored_bytes() <= MAX_OBJECT_BYTES
        && object.data_bytes <= MAX_DISK_BYTES
}

fn damaged(why: impl Display) -> Error {
    Code::Corrupt.error(format!("the manifest is damaged: {why}"))
}

/// A part, with the object of each layer in place of its ID.
fn with_objects(part: &PartContents, objects: &[StoredLayer]) -> PartContents<StoredLayer> {
    let layers = objects
        .iter()
        .filter(|object| part.layers.contains(&object.id))
        .cloned()
        .collect();
    PartContents {
        size_bytes: part.size_bytes,
        layers,
    }
}

/// The inverse of [`with_objects`].
fn without_objects(part: &PartContents<StoredLayer>) -> PartContents {
    PartContents {
        size_bytes: part.size_bytes,
        layers: part.layers.iter().map(|object| object.id).collect(),
    }
}
