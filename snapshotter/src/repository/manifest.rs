//! Manifests: the JSON object, written last and only once, that makes a generation exist.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{
    Details, Entry, Kind, Layered, Part, Platform, Record, StoredLayer, Vm,
};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::limits::{
    MAX_DISK_BYTES, MAX_LAYERS, MAX_VM_STATE_BYTES, check_disk_size,
};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Result};

use crate::jobs::Push;
use crate::store::keys;
use crate::vhs::MAX_INDEX_BYTES;

pub const MAX_MANIFEST_BYTES: u64 = 1 << 20;
/// A restore has all of a snapshot's indexes in memory at once.
const MAX_INDEXES_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    format: JsonHeader,
    pub name: Name,
    pub generation: u64,
    pub id: RecordId,
    created: String,
    parent: Option<RecordId>,
    /// The disk that pushed it, which only the first release gives. Two copies of a root would give the same.
    pub writer: Option<RecordId>,
    #[serde(flatten)]
    details: Details,
    /// Given with the parts `memory` and `vm_state`, and only then.
    vm: Option<Platform>,
    parts: Parts,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Parts {
    disk: Layered<StoredLayer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<Layered<StoredLayer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vm_state: Option<Layered<StoredLayer>>,
}

impl Parts {
    fn all(&self) -> impl Iterator<Item = &Layered<StoredLayer>> {
        [&self.disk]
            .into_iter()
            .chain(&self.memory)
            .chain(&self.vm_state)
    }
}

impl Manifest {
    /// `objects` has one for each of the snapshot's layers.
    pub fn new(publication: &Push, generation: u64, objects: &[StoredLayer]) -> Self {
        let snapshot = &publication.snapshot.record;
        let part = |part| {
            let Layered { size_bytes, layers } = snapshot.part(part)?;
            let layers = objects
                .iter()
                .filter(|object| layers.contains(&object.id))
                .cloned()
                .collect();
            Some(Layered { size_bytes, layers })
        };
        let disk = part(Part::Disk).expect("every record has a disk");
        Self {
            format: format::MANIFEST.json_header(),
            name: publication.name.clone(),
            generation,
            id: snapshot.id,
            created: snapshot.created.clone(),
            parent: snapshot.parent,
            writer: None,
            details: snapshot.details.clone(),
            vm: snapshot.vm.as_ref().map(|vm| vm.platform.clone()),
            parts: Parts {
                disk,
                memory: part(Part::Memory),
                vm_state: part(Part::VmState),
            },
        }
    }

    /// The layers of all its parts, in the order of [`Record::all_layers`].
    pub fn layers(&self) -> impl Iterator<Item = &StoredLayer> {
        self.parts.all().flat_map(|part| &part.layers)
    }

    pub fn entry(&self) -> Entry {
        let ids = |part: &Layered<StoredLayer>| Layered {
            size_bytes: part.size_bytes,
            layers: part.layers.iter().map(|layer| layer.id).collect(),
        };
        let Parts {
            disk,
            memory,
            vm_state,
        } = &self.parts;
        let mut record = Record {
            id: self.id,
            kind: Kind::Snapshot,
            size_bytes: disk.size_bytes,
            created: self.created.clone(),
            parent: self.parent,
            layers: ids(disk).layers,
            vm: None,
            details: self.details.clone(),
        };
        if let (Some(platform), Some(memory), Some(vm_state)) = (self.vm.clone(), memory, vm_state)
        {
            let disk_fingerprint = record.disk_fingerprint();
            record.vm = Some(Vm {
                memory: ids(memory),
                vm_state: ids(vm_state),
                platform,
                disk_fingerprint,
            });
        }
        Entry {
            name: self.name.clone(),
            generation: Some(self.generation),
            record,
        }
    }

    /// Reads a manifest, trusting none of it.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let damaged = |why: &dyn std::fmt::Display| {
            Code::Corrupt.error(format!("the manifest is damaged: {why}"))
        };
        let manifest: Self = format::MANIFEST.parse_json(bytes, "the manifest")?;
        manifest.details.check().map_err(|error| damaged(&error))?;
        check_disk_size(manifest.parts.disk.size_bytes).map_err(|error| damaged(&error))?;
        for time in manifest.details.expires.iter().chain([&manifest.created]) {
            humantime::parse_rfc3339(time).map_err(|error| damaged(&error))?;
        }
        match (
            &manifest.vm,
            &manifest.parts.memory,
            &manifest.parts.vm_state,
        ) {
            (None, None, None) => {}
            (Some(_), Some(memory), Some(state))
                if (1..=MAX_VM_STATE_BYTES).contains(&state.size_bytes) =>
            {
                check_disk_size(memory.size_bytes).map_err(|error| damaged(&error))?;
            }
            _ => {
                return Err(damaged(
                    &"its VM lacks a part, or has a state of an impossible length",
                ));
            }
        }
        let mut seen = HashSet::new();
        // A disk on top of it needs one place for its overlay.
        if manifest
            .parts
            .all()
            .any(|part| part.layers.len() >= MAX_LAYERS)
            || !manifest.layers().all(|layer| seen.insert(layer.id))
        {
            return Err(damaged(&"it has too many layers, or one twice"));
        }
        let is_sound = |layer: &&StoredLayer| {
            keys::is_layer(layer.id, &layer.key)
                && (1..=MAX_INDEX_BYTES as u64).contains(&layer.index_bytes)
                && layer.stored_bytes() <= 2 * MAX_DISK_BYTES
                && layer.data_bytes <= MAX_DISK_BYTES
        };
        if let Some(layer) = manifest.layers().find(|layer| !is_sound(layer)) {
            return Err(damaged(&format!(
                "layer {} has an impossible key or index",
                layer.id
            )));
        }
        if manifest
            .layers()
            .map(|layer| layer.index_bytes)
            .sum::<u64>()
            > MAX_INDEXES_BYTES
        {
            return Err(damaged(&"its layers' indexes take more than 1 GiB"));
        }
        Ok(manifest)
    }
}
