//! A VM's memory as one plain file, which a VMM can map with no process of ours behind it.
//!
//! Memory in one layer already is such a file. Memory in several layers is copied into one more
//! layer, whose ID follows from the top layer's. No record has that copy, so `gc` and eviction may
//! delete it whenever no VM runs on it.

use std::fs::File;
use std::path::PathBuf;

use crate::catalog::{Catalog, PartContents};
use crate::host::config::Config;
use crate::host::lock::Lock;
use crate::host::root::Root;
use crate::layer::stack::Stack;
use crate::layer::{self, Layer, State, merge};
use crate::model::id::LayerId;
use crate::space::evict::{self, Evidence};
use crate::space::sweep;
use crate::{Code, Result};

/// Opens the file, if this host has it. The layer that is returned with it keeps it from being
/// deleted.
pub fn open(catalog: &Catalog, memory: &PartContents) -> Result<Option<(File, Layer)>> {
    let Some(id) = image_layer(catalog, memory)? else {
        return Ok(None);
    };
    let Some(layer) = Layer::open_sealed(catalog.root(), id)? else {
        return Ok(None);
    };
    layer.touch();

    let is_copy = memory.layers.len() > 1;
    match layer.open_image(memory.size_bytes) {
        Ok(file) => Ok(Some((file, layer))),
        // A damaged copy can be made again.
        Err(error) if error.code == Code::Corrupt && is_copy => {
            layer.discard()?;
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// The layer whose data file may serve as the image, if it exists.
fn image_layer(catalog: &Catalog, memory: &PartContents) -> Result<Option<LayerId>> {
    let Some(&top) = memory.layers.last() else {
        return Ok(None);
    };
    if memory.layers.len() == 1 {
        // Its data file has a hole for each page of zeroes, and so reads exactly as the memory
        // does.
        return Ok(Some(top));
    }

    // The next suspend builds on the layers, not on the copy. So if any of them has been evicted,
    // the copy is not used, and a mount fetches that layer.
    if !can_copy(catalog.root(), memory) || is_id_taken(catalog, top)? {
        return Ok(None);
    }
    // A layer of memory always lies on the same contents, so the top layer identifies all of them.
    Ok(Some(top.memory_image_id()))
}

/// Discards each copy that `layer` may have gone into. A VM that runs on one keeps its open file.
pub fn forget(catalog: &Catalog, layer: LayerId) -> Result<()> {
    let root = catalog.root();
    for top in catalog.memory_layers_from(layer)? {
        // This waits for a copy that is being made.
        let _lock = Lock::wait(&lock_path(root, top))?;
        if is_id_taken(catalog, top)? {
            continue;
        }
        if let Some(copy) = Layer::open_sealed(root, top.memory_image_id())? {
            copy.discard()?;
        }
    }
    Ok(())
}

/// Whether the memory needs a copy, and this host has all the layers that go into it.
pub fn can_copy(root: &Root, memory: &PartContents) -> bool {
    memory.layers.len() > 1 && memory.layers.iter().all(|&id| is_sealed(root, id))
}

/// Makes the copy, unless it exists, another process is making it, or the cache has no room for it.
pub fn copy(catalog: &Catalog, memory: &PartContents, evidence: Evidence<'_>) -> Result<()> {
    let root = catalog.root();
    let [_, .., top] = memory.layers[..] else {
        // Memory in one layer needs no copy.
        return Ok(());
    };
    let Some(_lock) = Lock::try_take(&lock_path(root, top))? else {
        return Ok(());
    };

    let copied = write_copy(catalog, memory, top, evidence);

    // The image is garbage if it is unfinished, or if the memory's record was removed meanwhile.
    let id = top.memory_image_id();
    if !is_sealed(root, id) || !catalog.is_referenced(top)? {
        sweep::sweep(root, catalog, &[id])?;
    }
    copied
}

/// The caller holds the lock at [`lock_path`].
fn write_copy(
    catalog: &Catalog,
    memory: &PartContents,
    top: LayerId,
    evidence: Evidence<'_>,
) -> Result<()> {
    let root = catalog.root();
    let layers = Stack::open(root, &memory.layers)?;
    let target = Layer::open(root, top.memory_image_id())?;
    // The copy runs at idle priority, and must not keep `rm` from freeing the layers.
    layers.unlock()?;

    let budget = Config::load(root)?.cache.max_bytes;
    let bytes = layers.data_bytes();
    if target.state() == State::Sealed || is_id_taken(catalog, top)? {
        return Ok(());
    }

    // The dry run comes first, so that nothing is evicted for a copy that cannot fit.
    let could_fit = evict::make_room(catalog, budget, bytes, Evidence::DryRun)?;
    if !could_fit {
        return Ok(());
    }
    let fits = evict::make_room(catalog, budget, bytes, evidence)?;
    if !fits {
        return Ok(());
    }

    target.mark_unrecorded()?;
    // VMs may have mapped the file that an earlier copy left, so that file must not be overwritten.
    target.discard()?;
    let is_whole_stack = true;
    merge::merge(&layers, &target, is_whole_stack, |_| Ok(()))?;
    Ok(())
}

/// Whether a record has a layer with the ID that the copy would get. A manifest can give its layers
/// any IDs.
fn is_id_taken(catalog: &Catalog, top: LayerId) -> Result<bool> {
    catalog.is_referenced(top.memory_image_id())
}

/// The lock that is held while a copy is made or discarded.
fn lock_path(root: &Root, top: LayerId) -> PathBuf {
    root.run().join(format!("memory-copy-{top}"))
}

fn is_sealed(root: &Root, id: LayerId) -> bool {
    layer::state(root, id) == State::Sealed
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::catalog::{Kind, Platform, Record, Vm};
    use crate::model::block::{BLOCK_BYTES, Block, Extent};
    use crate::model::extents::{Content, Extents};

    /// These tests have room enough, and evict nothing.
    struct NoStore;

    impl evict::StoreCheck for NoStore {
        fn confirm_layer(&mut self, id: LayerId) -> Result<()> {
            panic!("{id} was about to be evicted");
        }

        fn confirm_frames(&mut self, frames: &evict::FramesToEvict<'_>) -> Result<()> {
            self.confirm_layer(frames.id)
        }
    }

    /// A sealed layer with these blocks, each filled with a byte.
    fn layer_of(root: &Root, blocks: &[(u32, u8)]) -> LayerId {
        let (layer, mut extents) = (Layer::create(root).unwrap(), Extents::default());
        let data = layer.create_data(Block(3)).unwrap();
        for &(block, fill) in blocks {
            data.write_all_at(&[fill; BLOCK_BYTES], Block(block).offset())
                .unwrap();
            extents.push(
                Extent::new(Block(block), 1),
                if fill == 0 {
                    Content::Zero
                } else {
                    Content::Data
                },
            );
        }
        layer
            .seal_new(&data, &extents)
            .map(|()| layer.id())
            .unwrap()
    }

    #[test]
    fn a_copy_is_forgotten_with_any_of_its_layers_and_never_overwrites_a_records() {
        let folder = tempfile::tempdir().unwrap();
        let root = &Root::open(folder.path()).unwrap();
        let (catalog, layers) = (
            Catalog::open(root).unwrap(),
            [1, 2].map(|fill| layer_of(root, &[(0, fill)])),
        );
        let (memory, vm_state) = (
            PartContents::new(4096, layers.into()),
            PartContents::new(1, Vec::new()),
        );
        let vm = Vm {
            memory: memory.clone(),
            vm_state,
            platform: Platform::default(),
            disk_fingerprint: String::new(),
            volumes: Vec::new(),
        };
        let add = |name: &str, record| {
            catalog
                .edit(|edit| edit.add(&name.parse()?, &record))
                .unwrap()
        };
        add(
            "vm",
            Record {
                vm: Some(vm),
                ..Record::new(Kind::Snapshot, 512, None, Vec::new())
            },
        );
        for layer in layers {
            copy(&catalog, &memory, Evidence::Store(&mut NoStore)).unwrap();
            let _running = open(&catalog, &memory).unwrap().unwrap();
            forget(&catalog, layer).unwrap();
            assert!(open(&catalog, &memory).unwrap().is_none());
        }
        copy(&catalog, &memory, Evidence::Store(&mut NoStore)).unwrap();
        add(
            "other",
            Record::new(Kind::Snapshot, 512, None, vec![layers[1].memory_image_id()]),
        );
        assert!(open(&catalog, &memory).unwrap().is_none());
        Layer::open(root, layers[1].memory_image_id())
            .unwrap()
            .discard()
            .unwrap();
        copy(&catalog, &memory, Evidence::Store(&mut NoStore)).unwrap();
        assert!(!is_sealed(root, layers[1].memory_image_id()));
    }

    #[test]
    fn a_copy_reads_as_its_layers_and_goes_with_the_top_one() {
        let folder = tempfile::tempdir().unwrap();
        let root = &Root::open(folder.path()).unwrap();
        let (catalog, name) = (Catalog::open(root).unwrap(), "template".parse().unwrap());
        let layers = vec![
            layer_of(root, &[(0, 1), (1, 1), (2, 1)]),
            layer_of(root, &[(1, 0), (2, 2)]),
        ];
        let memory = PartContents::new(Block(4).offset(), layers.clone());
        let record = Record::new(Kind::Snapshot, memory.size_bytes, None, layers.clone());
        let entry = catalog.edit(|edit| edit.add(&name, &record)).unwrap();

        std::fs::write(root.config(), "[cache]\nmax_bytes = \"4K\"").unwrap();
        let idle = layer_of(root, &[(0, 1)]);
        copy(&catalog, &memory, Evidence::Store(&mut NoStore)).unwrap();
        assert!(open(&catalog, &memory).unwrap().is_none() && layer::all(root).unwrap().len() == 3);
        assert!(
            is_sealed(root, idle),
            "nothing is evicted for a copy that cannot fit"
        );

        std::fs::remove_file(root.config()).unwrap();
        copy(&catalog, &memory, Evidence::Store(&mut NoStore)).unwrap();
        sweep::sweep(root, &catalog, &layers).unwrap();
        let read = std::io::read_to_string(open(&catalog, &memory).unwrap().unwrap().0).unwrap();
        assert!(read.as_bytes() == [1, 0, 2, 0].map(|fill| [fill; BLOCK_BYTES]).concat());

        File::create(root.layer(layers[1].memory_image_id()).join("data")).unwrap();
        assert!(
            open(&catalog, &memory).unwrap().is_none(),
            "a damaged copy is passed over"
        );
        copy(&catalog, &memory, Evidence::Store(&mut NoStore)).unwrap();
        assert!(open(&catalog, &memory).unwrap().is_some());
        Layer::open(root, layers[0]).unwrap().discard().unwrap();
        assert!(
            open(&catalog, &memory).unwrap().is_none(),
            "so is one whose layers are not all here"
        );

        catalog
            .edit(|edit| edit.remove(&entry.reference(), ""))
            .unwrap();
        assert_eq!(sweep::sweep(root, &catalog, &layers).unwrap().layers, 3);
    }
}
