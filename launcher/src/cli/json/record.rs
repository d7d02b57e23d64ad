//! A disk or a snapshot, as every result shows it.

use std::collections::BTreeMap;

use serde::Serialize;
use snapblk_cache::catalog::{self, Entry, Kind};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::name::Name;

/// The result of `revert` and `resume`, and a part of most others.
#[derive(Serialize)]
pub struct Record {
    name: Name,
    generation: Option<u64>,
    id: RecordId,
    kind: &'static str,
    size_bytes: u64,
    created: String,
    parent: Option<RecordId>,
    layers: Vec<LayerId>,
    vm: Option<Vm>,
    labels: BTreeMap<String, String>,
    expires: Option<String>,
    image: Option<Image>,
}

impl From<&Entry> for Record {
    fn from(entry: &Entry) -> Self {
        Self {
            name: entry.name.clone(),
            generation: entry.generation,
            id: entry.record.id,
            kind: kind_name(entry.record.kind),
            size_bytes: entry.record.size_bytes,
            created: entry.record.created.clone(),
            parent: entry.record.parent,
            layers: entry.record.layers.clone(),
            vm: entry.record.vm.as_ref().map(Vm::from),
            labels: entry.record.details.labels.clone(),
            expires: entry.record.details.expires.clone(),
            image: entry.record.details.image.as_ref().map(Image::from),
        }
    }
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Disk => "disk",
        Kind::Snapshot => "snapshot",
    }
}

/// The VM that was suspended on a disk.
#[derive(Serialize)]
struct Vm {
    memory: VmPart,
    vm_state: VmPart,
    vmm: Option<String>,
    cpu: String,
    cpu_stepping: Option<String>,
    cpu_features: Option<String>,
    host_kernel: Option<String>,
    guest_protocol: Option<u32>,
    disk_size_bytes: u64,
    disk_fingerprint: String,
    volumes: Vec<Volume>,
}

impl From<&catalog::Vm> for Vm {
    fn from(vm: &catalog::Vm) -> Self {
        Self {
            memory: VmPart::from(&vm.memory),
            vm_state: VmPart::from(&vm.vm_state),
            vmm: vm.platform.vmm.clone(),
            cpu: vm.platform.cpu.clone(),
            cpu_stepping: vm.platform.cpu_stepping.clone(),
            cpu_features: vm.platform.cpu_features.clone(),
            host_kernel: vm.platform.host_kernel.clone(),
            guest_protocol: vm.platform.guest_protocol,
            disk_size_bytes: vm.platform.disk_size_bytes,
            disk_fingerprint: vm.disk_fingerprint.clone(),
            volumes: vm.volumes.iter().map(Volume::from).collect(),
        }
    }
}

/// A volume of a suspended VM.
#[derive(Serialize)]
struct Volume {
    #[serde(flatten)]
    attachment: Attachment,
    #[serde(flatten)]
    contents: VmPart,
}

impl From<&catalog::Volume> for Volume {
    fn from(volume: &catalog::Volume) -> Self {
        Self {
            attachment: Attachment::from(&volume.attachment),
            contents: VmPart::from(&volume.contents),
        }
    }
}

/// Which disk a VM has as a volume, and how.
#[derive(Serialize)]
pub struct Attachment {
    disk: Name,
    path: Option<String>,
    read_only: bool,
}

impl From<&catalog::Attachment> for Attachment {
    fn from(attachment: &catalog::Attachment) -> Self {
        Self {
            disk: attachment.disk.clone(),
            path: attachment.path.clone(),
            read_only: attachment.read_only,
        }
    }
}

/// A suspended VM's memory, its state, or the contents of one of its volumes.
#[derive(Serialize)]
struct VmPart {
    size_bytes: u64,
    layers: Vec<LayerId>,
}

impl From<&catalog::PartContents> for VmPart {
    fn from(part: &catalog::PartContents) -> Self {
        Self {
            size_bytes: part.size_bytes,
            layers: part.layers.clone(),
        }
    }
}

/// The container image that a record descends from.
#[derive(Serialize)]
struct Image {
    source: String,
    digest: String,
    env: Vec<String>,
    workdir: Option<String>,
    entrypoint: Vec<String>,
    cmd: Vec<String>,
    user: Option<String>,
    stop_signal: Option<String>,
}

impl From<&catalog::Image> for Image {
    fn from(image: &catalog::Image) -> Self {
        Self {
            source: image.source.clone(),
            digest: image.digest.clone(),
            env: image.env.clone(),
            workdir: image.workdir.clone(),
            entrypoint: image.entrypoint.clone(),
            cmd: image.cmd.clone(),
            user: image.user.clone().filter(|user| !user.is_empty()),
            stop_signal: image.stop_signal.clone(),
        }
    }
}
