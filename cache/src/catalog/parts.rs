//! A record's stacks, and the fingerprints that tie its VM to its disk.

use std::collections::HashSet;
use std::fmt;

use super::record::Record;
use super::vm::{PartContents, Vm, Volume};
use crate::model::format;
use crate::model::id::LayerId;
use crate::model::part::Part;

/// One of a record's stacks. As text, it is the `part` of its rows in the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackName {
    /// Its disk, or the memory or the state of its VM.
    Part(Part),
    /// The volume of its VM that has this index.
    Volume(usize),
}

impl fmt::Display for StackName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Part(part) => part.fmt(f),
            Self::Volume(index) => write!(f, "volume_{}", index + 1),
        }
    }
}

impl Record {
    /// One of its parts. A record without a VM has only a disk.
    pub fn part(&self, part: Part) -> Option<PartContents> {
        match part {
            Part::Disk => Some(PartContents {
                size_bytes: self.size_bytes,
                layers: self.layers.clone(),
                shared_layers: self.shared_layers,
            }),
            Part::Memory => Some(self.vm.as_ref()?.memory.clone()),
            Part::VmState => Some(self.vm.as_ref()?.vm_state.clone()),
        }
    }

    /// The volumes of its VM, if it has one.
    pub fn volumes(&self) -> &[Volume] {
        self.vm.as_ref().map_or(&[], |vm| &vm.volumes)
    }

    /// The parts that it has, in the order of [`Part`], and then its volumes.
    pub fn stacks(&self) -> Vec<(StackName, PartContents)> {
        let mut stacks = Vec::new();
        for part in Part::ALL {
            if let Some(contents) = self.part(part) {
                stacks.push((StackName::Part(part), contents));
            }
        }
        for (index, volume) in self.volumes().iter().enumerate() {
            stacks.push((StackName::Volume(index), volume.contents.clone()));
        }
        stacks
    }

    /// The layers of all its stacks, in order. One that its disk and its volumes share is listed once.
    pub fn all_layers(&self) -> Vec<LayerId> {
        let mut seen = HashSet::new();
        self.stacks()
            .into_iter()
            .flat_map(|(_, contents)| contents.layers)
            .filter(|&layer| seen.insert(layer))
            .collect()
    }

    /// The layers of its VM's memory, state and volumes.
    pub fn vm_layers(&self) -> Vec<LayerId> {
        let of_vm = self
            .stacks()
            .into_iter()
            .filter(|(name, _)| *name != StackName::Part(Part::Disk));
        of_vm.flat_map(|(_, contents)| contents.layers).collect()
    }

    /// The length of the shortest stack in which this layer shows. A layer that is only a donor has none,
    /// and may come from a disk of any size.
    pub fn size_of_part_with(&self, layer: LayerId) -> Option<u64> {
        self.stacks()
            .iter()
            .filter(|(_, contents)| contents.visible_layers().contains(&layer))
            .map(|(_, contents)| contents.size_bytes)
            .min()
    }

    /// Whether its disk or one of its volumes has a layer of references.
    pub fn has_references(&self) -> bool {
        let has_references = |volume: &Volume| volume.contents.shared_layers.has_references();
        self.shared_layers.has_references() || self.volumes().iter().any(has_references)
    }

    /// The feature that a release must know to read this record, if there is one.
    pub fn required_feature(&self) -> Option<&'static str> {
        if !self.volumes().is_empty() {
            Some(format::VOLUMES)
        } else if self.has_references() {
            Some(format::REFERENCES)
        } else {
            None
        }
    }

    /// A hash of the IDs of its disk's layers, without any overlay. A disk has the same one as the
    /// snapshot that it was made from.
    pub fn disk_fingerprint(&self) -> String {
        fingerprint(0, self.fixed_layers())
    }

    /// Like [`Self::disk_fingerprint`], but it also covers the size and the current VM.
    pub fn fingerprint(&self) -> String {
        let mut layers = self.fixed_layers().to_vec();
        if let Some(vm) = self.current_vm() {
            layers.extend(&vm.memory.layers);
            layers.extend(&vm.vm_state.layers);
        }
        fingerprint(self.size_bytes, &layers)
    }

    /// Its VM, unless the disk's layers have changed since the suspend. Before resuming the VM of a
    /// disk, the caller must also check that the overlay is empty.
    pub fn current_vm(&self) -> Option<&Vm> {
        let vm = self.vm.as_ref()?;
        if vm.disk_fingerprint != self.disk_fingerprint() {
            return None;
        }
        Some(vm)
    }

    /// Lets `replace` swap the disk's layers for others that its guest cannot tell from them. A VM that was current
    /// stays current.
    pub fn replace_layers(&mut self, replace: impl FnOnce(&mut Vec<LayerId>)) {
        let was_current = self.current_vm().is_some();
        replace(&mut self.layers);

        let disk_fingerprint = self.disk_fingerprint();
        if was_current && let Some(vm) = &mut self.vm {
            vm.disk_fingerprint = disk_fingerprint;
        }
    }
}

/// Fingerprints are stored, so the text that is hashed must never change.
fn fingerprint(size_bytes: u64, layers: &[LayerId]) -> String {
    let mut text = size_bytes.to_string();
    for layer in layers {
        text.push(' ');
        text.push_str(&layer.to_string());
    }
    blake3::hash(text.as_bytes()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{Kind, Platform};

    #[test]
    fn a_vm_stays_current_through_a_merge_and_no_merge_makes_a_stale_one_so() {
        let [a, b, merged, overlay, later] = [(); 5].map(|()| LayerId::random());
        let mut disk = Record::new(Kind::Disk, 512, None, vec![a, b, overlay]);
        let without = disk.fingerprint();
        let part = PartContents::new(1, vec![LayerId::random()]);
        let platform = Platform::default();
        let disk_fingerprint = disk.disk_fingerprint();
        disk.vm = Some(Vm {
            memory: part.clone(),
            vm_state: part,
            platform,
            disk_fingerprint,
            volumes: Vec::new(),
        });
        assert_ne!(disk.fingerprint(), without);

        let mut written = Record {
            layers: vec![a, b, overlay, later],
            ..disk.clone()
        };
        for record in [&mut disk, &mut written] {
            record.replace_layers(|layers| drop(layers.splice(..2, [merged])));
        }
        assert!(
            disk.current_vm().is_some() && written.current_vm().is_none() && written.vm.is_some()
        );
    }
}
