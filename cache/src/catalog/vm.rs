//! A suspended VM: the memory, the device state and the volumes that a record can have beside its disk.

use serde::{Deserialize, Serialize};

use crate::model::id::LayerId;
use crate::model::name::Name;
use crate::model::shared_layers::SharedLayers;

/// The contents of one part of a record: a stack of layers, and a length.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartContents<L = LayerId> {
    /// Its length as a file.
    pub size_bytes: u64,
    /// Its layers, bottom first.
    pub layers: Vec<L>,
    /// Which of those it has in common with other stacks.
    #[serde(default, skip_serializing_if = "SharedLayers::is_default")]
    pub shared_layers: SharedLayers,
}

impl PartContents {
    /// A stack that has no references, and shares only its bottom layer.
    pub fn new(size_bytes: u64, layers: Vec<LayerId>) -> Self {
        Self {
            size_bytes,
            layers,
            shared_layers: SharedLayers::default(),
        }
    }

    /// Its layers, without those that are only donors.
    pub fn visible_layers(&self) -> &[LayerId] {
        let donors = self.shared_layers.donors.unwrap_or(0);
        self.layers.get(donors..).unwrap_or_default()
    }
}

/// A VM as it was when it was paused.
///
/// A disk has one too, if it was made from a snapshot with a VM, or was suspended itself. The VM's
/// memory caches the disk, so it must never be resumed on blocks that have changed since.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vm {
    /// Its memory.
    pub memory: PartContents,
    /// The state of its CPUs and devices, in one layer.
    pub vm_state: PartContents,
    /// What it ran on.
    #[serde(flatten)]
    pub platform: Platform,
    /// The [`super::Record::disk_fingerprint`] of the disk when the VM was paused.
    pub disk_fingerprint: String,
    /// Its other disks, in the order in which it had them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Volume>,
}

/// Another disk of a VM, as it was when the VM was paused.
///
/// The VM's record has these layers itself. So whatever becomes of that disk or of its snapshots, the
/// VM can be given the blocks that its memory has cached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume<L = LayerId> {
    /// How the VM had it.
    #[serde(flatten)]
    pub attachment: Attachment,
    /// What it held.
    #[serde(flatten)]
    pub contents: PartContents<L>,
}

/// Which disk a VM has as a volume, and how.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// The volume's disk.
    pub disk: Name,
    /// The VM's own disk. A VM that is resumed on a disk of any other name is a fork.
    pub attached_to: Name,
    /// Where the guest has mounted it, if the guest's init is ours.
    pub path: Option<String>,
    /// Whether the VM is kept from writing to it.
    pub read_only: bool,
    /// Its drive's ID, if `suspend` has found it in the user's own Firecracker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drive_id: Option<String>,
}

/// What a VM ran on, and so expects to find again.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub struct Platform {
    /// The VMM and its version, if snapblk ran the VM.
    pub vmm: Option<String>,
    /// The host's kind of CPU.
    pub cpu: String,
    /// The stepping of the CPU that it was booted on.
    pub cpu_stepping: Option<String>,
    /// The features of that CPU which a guest comes to rely on, with spaces between them.
    pub cpu_features: Option<String>,
    /// The release of the host's kernel at the suspend.
    pub host_kernel: Option<String>,
    /// The version of the protocol that the guest's init speaks, if that init is ours.
    pub guest_protocol: Option<u32>,
    /// The size that the guest believes its disk has.
    pub disk_size_bytes: u64,
}

/// The first release drops the fields that it does not know whenever it pushes or pulls a VM. A
/// record without them is still the same record, so they are not compared.
impl PartialEq for Platform {
    fn eq(&self, other: &Self) -> bool {
        let Self {
            vmm,
            cpu,
            guest_protocol,
            disk_size_bytes,
            cpu_stepping: _,
            cpu_features: _,
            host_kernel: _,
        } = self;
        *vmm == other.vmm
            && *cpu == other.cpu
            && *guest_protocol == other.guest_protocol
            && *disk_size_bytes == other.disk_size_bytes
    }
}
