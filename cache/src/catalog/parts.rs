//! A record's parts, and the fingerprints that tie its VM to its disk.

use super::record::Record;
use super::vm::{Layered, Vm};
use crate::model::id::LayerId;
use crate::model::part::Part;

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
    use crate::catalog::{Kind, Platform};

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
