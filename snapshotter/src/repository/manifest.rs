//! Manifests: the JSON object, written last and only once, that makes a generation exist.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{
    Details, Entry, Kind, Limits, Part, PartContents, Platform, Record, StoredLayer, Vm, Volume,
};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::limits::{
    MAX_DISK_BYTES, MAX_LAYERS, MAX_VM_STATE_BYTES, MAX_VOLUMES, check_disk_size,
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
    /// The limits of the persistent disk that it is a generation of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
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
    /// A manifest that has any requires the feature [`format::VOLUMES`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    volumes: Vec<Volume<StoredLayer>>,
}

impl Parts {
    fn all(&self) -> impl Iterator<Item = &PartContents<StoredLayer>> {
        [&self.disk]
            .into_iter()
            .chain(&self.memory)
            .chain(&self.vm_state)
            .chain(self.volumes.iter().map(|volume| &volume.contents))
    }
}

impl Manifest {
    /// The manifest that publishes `snapshot` as `name@generation`. `objects` has one for each of its layers.
    pub fn new(name: &Name, generation: u64, snapshot: &Record, objects: &[StoredLayer]) -> Self {
        let stored = |part| Some(with_objects(&snapshot.part(part)?, objects));
        let mut volumes = Vec::new();
        for volume in snapshot.volumes() {
            volumes.push(Volume {
                attachment: volume.attachment.clone(),
                contents: with_objects(&volume.contents, objects),
            });
        }

        let mut format = format::MANIFEST.json_header();
        if !volumes.is_empty() {
            format.require(format::VOLUMES);
        }
        if snapshot.has_references() {
            format.require(format::REFERENCES);
        }
        Self {
            format,
            name: name.clone(),
            generation,
            id: snapshot.id,
            created: snapshot.created.clone(),
            parent: snapshot.parent,
            writer: None,
            details: snapshot.details.clone(),
            limits: None,
            vm: snapshot.vm.as_ref().map(|vm| vm.platform.clone()),
            parts: Parts {
                disk: stored(Part::Disk).expect("every record has a disk"),
                memory: stored(Part::Memory),
                vm_state: stored(Part::VmState),
                volumes,
            },
        }
    }

    /// The layers of all its parts, in the order of [`Record::all_layers`].
    pub fn layers(&self) -> impl Iterator<Item = &StoredLayer> {
        let mut seen = HashSet::new();
        self.parts
            .all()
            .flat_map(|part| &part.layers)
            .filter(move |object| seen.insert(object.id))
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
            shared_layers: disk.shared_layers,
            vm: None,
            details: self.details.clone(),
        };
        if let Some(platform) = &self.vm
            && let Some(memory) = &self.parts.memory
            && let Some(vm_state) = &self.parts.vm_state
        {
            let volumes = self.parts.volumes.iter().map(|volume| Volume {
                attachment: volume.attachment.clone(),
                contents: without_objects(&volume.contents),
            });
            record.vm = Some(Vm {
                memory: without_objects(memory),
                vm_state: without_objects(vm_state),
                platform: platform.clone(),
                disk_fingerprint: record.disk_fingerprint(),
                volumes: volumes.collect(),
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
        manifest.check_volumes()?;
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
                if possible_state_bytes.contains(&state.size_bytes)
                    && memory.shared_layers.is_default()
                    && state.shared_layers.is_default() =>
            {
                check_disk_size(memory.size_bytes).map_err(damaged)
            }
            _ => Err(damaged(
                "its VM lacks a part, or has a state of an impossible length",
            )),
        }
    }

    fn check_volumes(&self) -> Result<()> {
        let volumes = &self.parts.volumes;
        if volumes.is_empty() {
            return Ok(());
        }
        if self.vm.is_none() || !self.format.requires(format::VOLUMES) {
            return Err(damaged("it has volumes, but no VM that requires them"));
        }
        if volumes.len() > MAX_VOLUMES {
            return Err(damaged("it has too many volumes"));
        }
        for volume in volumes {
            check_disk_size(volume.contents.size_bytes).map_err(damaged)?;
        }
        Ok(())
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
        for part in self.parts.all() {
            let shared = part.shared_layers;
            let is_declared = !shared.has_references() || self.format.requires(format::REFERENCES);
            if !is_declared || !shared.is_possible(part.layers.len()) {
                return Err(damaged("it divides its layers in an impossible way"));
            }
        }
        Ok(())
    }

    /// The disk and the volumes may descend from one image, and so share layers. No other stacks may.
    fn has_a_layer_twice(&self) -> bool {
        let parts = &self.parts;
        let of_vm = parts.memory.iter().chain(&parts.vm_state);
        let volumes = parts.volumes.iter().map(|volume| &volume.contents);

        let mut objects = HashMap::new();
        for disk in volumes.chain([&parts.disk]) {
            let mut seen = HashSet::new();
            for object in of_vm.clone().chain([disk]).flat_map(|part| &part.layers) {
                let is_same_object = *objects.entry(object.id).or_insert(object) == object;
                if !seen.insert(object.id) || !is_same_object {
                    return true;
                }
            }
        }
        false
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
    let object_of = |&id| objects.iter().find(|object| object.id == id).cloned();
    let layers = part.layers.iter().filter_map(object_of).collect();
    PartContents {
        size_bytes: part.size_bytes,
        shared_layers: part.shared_layers,
        layers,
    }
}

/// The inverse of [`with_objects`].
fn without_objects(part: &PartContents<StoredLayer>) -> PartContents {
    PartContents {
        size_bytes: part.size_bytes,
        shared_layers: part.shared_layers,
        layers: part.layers.iter().map(|object| object.id).collect(),
    }
}
