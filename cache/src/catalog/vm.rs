//! A suspended VM: the memory and the device state that a record can have beside its disk.

use serde::{Deserialize, Serialize};

use super::Record;
use crate::model::id::LayerId;
use crate::model::part::Part;

/// The contents of a part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layered<L = LayerId> {
    /// Its length as a file.
    pub size_bytes: u64,
    /// Bottom first.
    pub layers: Vec<L>,
}

/// A VM as it was when it was paused.
///
/// A disk has one too, from when it was made of such a snapshot or was suspended itself. Its memory caches the
/// disk, so it must never be resumed on blocks that have changed since.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vm {
    /// Its memory.
    pub memory: Layered,
    /// Its state, in one layer.
    pub vm_state: Layered,
    /// What it ran on.
    #[serde(flatten)]
    pub platform: Platform,
    /// The [`Record::disk_fingerprint`] of the disk at that instant.
    pub disk_fingerprint: String,
}

/// What a VM ran on, and so expects to find again.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub struct Platform {
    /// The VMM and its version, where we have run it.
    pub vmm: Option<String>,
    /// The host's kind of CPU.
    pub cpu: String,
    /// The stepping of the CPU that it was booted on.
    pub cpu_stepping: Option<String>,
    /// The features of that CPU which a guest comes to rely on, with spaces between them.
    pub cpu_features: Option<String>,
    /// The release of the host's kernel at the suspend.
    pub host_kernel: Option<String>,
    /// The version of the protocol that the guest's init speaks, where that is ours.
    pub guest_protocol: Option<u32>,
    /// The size that the guest takes its disk to have.
    pub disk_size_bytes: u64,
}

/// The first release drops the fields that it does not know whenever it pushes or pulls a VM. A record without
/// them is still the same record, so they are not compared.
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

impl Record {
    /// One of its parts, if it has that.
    pub fn part(&self, part: Part) -> Option<Layered> {
        match part {
            Part::Disk => Some(Layered {
                size_bytes: self.size_bytes,
                layers: self.layers.clone(),
            }),
            Part::Memory => self.vm.as_ref().map(|vm| vm.memory.clone()),
            Part::VmState => self.vm.as_ref().map(|vm| vm.vm_state.clone()),
        }
    }

    /// The parts that it has.
    pub fn parts(&self) -> impl Iterator<Item = (Part, Layered)> {
        Part::ALL
            .into_iter()
            .filter_map(|part| Some((part, self.part(part)?)))
    }

    /// The layers of all its parts, in the order of [`Part`].
    pub fn all_layers(&self) -> Vec<LayerId> {
        self.parts().flat_map(|(_, part)| part.layers).collect()
    }

    /// The length of the part that has this layer.
    pub fn size_with(&self, layer: LayerId) -> u64 {
        self.parts()
            .find(|(_, part)| part.layers.contains(&layer))
            .map_or(0, |(_, part)| part.size_bytes)
    }

    /// The same for disks and snapshots with the same layers, leaving out a disk's overlay.
    pub fn disk_fingerprint(&self) -> String {
        fingerprint(0, self.fixed_layers())
    }

    /// The same for records of one size with the same disk layers and the same VM to resume.
    pub fn fingerprint(&self) -> String {
        let of_vm = self
            .current_vm()
            .into_iter()
            .flat_map(|vm| vm.memory.layers.iter().chain(&vm.vm_state.layers));
        fingerprint(self.size_bytes, self.fixed_layers().iter().chain(of_vm))
    }

    /// Its VM, unless the disk has gained a layer since. Of a disk, the overlay must be empty too.
    pub fn current_vm(&self) -> Option<&Vm> {
        self.vm
            .as_ref()
            .filter(|vm| vm.disk_fingerprint == self.disk_fingerprint())
    }

    /// Lets `merge` change the disk's layers for others with the same contents, so that its VM stays current.
    pub fn regroup(&mut self, merge: impl FnOnce(&mut Vec<LayerId>)) {
        let current = self.current_vm().cloned();
        merge(&mut self.layers);
        let disk_fingerprint = self.disk_fingerprint();
        self.vm = current
            .map(|vm| Vm {
                disk_fingerprint,
                ..vm
            })
            .or(self.vm.take());
    }
}

fn fingerprint<'a>(size_bytes: u64, layers: impl IntoIterator<Item = &'a LayerId>) -> String {
    let text = layers
        .into_iter()
        .fold(size_bytes.to_string(), |text, layer| {
            format!("{text} {layer}")
        });
    blake3::hash(text.as_bytes()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Kind;

    #[test]
    fn a_vm_stays_current_through_a_merge_and_no_merge_makes_a_stale_one_so() {
        let [a, b, merged, overlay, later] = [(); 5].map(|()| LayerId::random());
        let mut disk = Record::new(Kind::Disk, 512, None, vec![a, b, overlay]);
        let (without, part) = (
            disk.fingerprint(),
            Layered {
                size_bytes: 1,
                layers: vec![LayerId::random()],
            },
        );
        let (platform, disk_fingerprint) = (Platform::default(), disk.disk_fingerprint());
        disk.vm = Some(Vm {
            memory: part.clone(),
            vm_state: part,
            platform,
            disk_fingerprint,
        });
        assert_ne!(disk.fingerprint(), without);

        let mut written = Record {
            layers: vec![a, b, overlay, later],
            ..disk.clone()
        };
        for record in [&mut disk, &mut written] {
            record.regroup(|layers| drop(layers.splice(..2, [merged])));
        }
        assert!(
            disk.current_vm().is_some() && written.current_vm().is_none() && written.vm.is_some()
        );
    }
}
