//! A VM's memory as one plain file, which a VMM maps with no process of ours behind it.
//!
//! Memory in several layers gets a copy for that: one more layer, whose ID follows from the top one's. No record names
//! it, so `gc` and eviction take it whenever no VM runs on it.

use std::fs::File;
use std::path::PathBuf;

use crate::catalog::{Catalog, Layered};
use crate::host::config::Config;
use crate::host::lock::Lock;
use crate::host::root::Root;
use crate::layer::stack::Stack;
use crate::layer::{self, Layer, State, merge};
use crate::model::id::LayerId;
use crate::space::evict::{self, Evidence};
use crate::space::sweep;
use crate::{Code, Result};

/// The file, if this host has it, and the lock that keeps it.
pub fn open(catalog: &Catalog, memory: &Layered) -> Result<Option<(File, Layer)>> {
    let root = catalog.root();
    let id = match memory.layers[..] {
        // It has a hole for each page of zeroes, so it is the very file.
        [only] => only,
        // A layer of memory only ever lies on the same contents, so the top one names them all. The next suspend
        // builds on them and not on the copy, so where any was evicted, a mount must fetch it.
        [.., top] if can_copy(root, memory) && !is_taken(catalog, top)? => top.memory_image_id(),
        _ => return Ok(None),
    };
    let Some(layer) = Layer::open_sealed(root, id)? else {
        return Ok(None);
    };
    layer.touch();
    match layer.as_image(memory.size_bytes) {
        Err(error) if error.code == Code::Corrupt && memory.layers.len() > 1 => {
            layer.discard().map(|()| None)
        }
        image => Ok(Some((image?, layer))),
    }
}

/// Drops each copy that a layer may have gone into. The VMs that run on one keep it.
pub fn forget(catalog: &Catalog, layer: LayerId) -> Result<()> {
    for top in catalog.memory_from(layer)? {
        let _not_copying = Lock::wait(&lock_path(catalog.root(), top))?;
        if !is_taken(catalog, top)? {
            Layer::open_sealed(catalog.root(), top.memory_image_id())?
                .iter()
                .try_for_each(Layer::discard)?;
        }
    }
    Ok(())
}

/// Whether a copy is needed, and this host has all that goes into it.
pub fn can_copy(root: &Root, memory: &Layered) -> bool {
    memory.layers.len() > 1 && memory.layers.iter().all(|&id| is_sealed(root, id))
}

/// Makes the copy, unless it exists, someone else is making it, or the cache has no room for it.
pub fn copy(catalog: &Catalog, memory: &Layered, evidence: Evidence<'_>) -> Result<()> {
    let (root, [_, .., top]) = (catalog.root(), &memory.layers[..]) else {
        return Ok(());
    };
    let Some(_copying) = Lock::try_take(&lock_path(root, *top))? else {
        return Ok(());
    };
    let copy = || {
        let (layers, target) = (
            Stack::open(root, &memory.layers)?,
            Layer::open(root, top.memory_image_id())?,
        );
        // This runs at idle priority, and must not keep `rm` from freeing them.
        layers.unlock()?;
        let (budget, bytes) = (Config::load(root)?.cache.max_bytes, layers.data_bytes());
        if target.state() != State::Sealed
            && !is_taken(catalog, *top)?
            && evict::make_room(catalog, budget, bytes, Evidence::DryRun)?
            && evict::make_room(catalog, budget, bytes, evidence)?
        {
            // VMs may have mapped the file that an earlier copy has left.
            target.mark_unrecorded()?;
            target.discard()?;
            merge::merge(&layers, &target, true, |_| Ok(()))?;
        }
        Ok(())
    };
    let copied = copy();
    if !is_sealed(root, top.memory_image_id()) || !catalog.is_referenced(*top)? {
        sweep::sweep(root, catalog, &[top.memory_image_id()])?;
    }
    copied
}

/// Whether a record's layer has the ID of the copy. A manifest can give its layers any IDs.
fn is_taken(catalog: &Catalog, top: LayerId) -> Result<bool> {
    catalog.is_referenced(top.memory_image_id())
}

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
            Layered {
                size_bytes: 4096,
                layers: layers.into(),
            },
            Layered {
                size_bytes: 1,
                layers: Vec::new(),
            },
        );
        let vm = Vm {
            memory: memory.clone(),
            vm_state,
            platform: Platform::default(),
            disk_fingerprint: String::new(),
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
            copy(&catalog, &memory, Evidence::Store(&mut |_| Ok(()))).unwrap();
            let _running = open(&catalog, &memory).unwrap().unwrap();
            forget(&catalog, layer).unwrap();
            assert!(open(&catalog, &memory).unwrap().is_none());
        }
        copy(&catalog, &memory, Evidence::Store(&mut |_| Ok(()))).unwrap();
        add(
            "other",
            Record::new(Kind::Snapshot, 512, None, vec![layers[1].memory_image_id()]),
        );
        assert!(open(&catalog, &memory).unwrap().is_none());
        Layer::open(root, layers[1].memory_image_id())
            .unwrap()
            .discard()
            .unwrap();
        copy(&catalog, &memory, Evidence::Store(&mut |_| Ok(()))).unwrap();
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
        let memory = Layered {
            size_bytes: Block(4).offset(),
            layers: layers.clone(),
        };
        let record = Record::new(Kind::Snapshot, memory.size_bytes, None, layers.clone());
        let entry = catalog.edit(|edit| edit.add(&name, &record)).unwrap();

        std::fs::write(root.config(), "[cache]\nmax_bytes = \"4K\"").unwrap();
        let idle = layer_of(root, &[(0, 1)]);
        copy(&catalog, &memory, Evidence::Store(&mut |_| Ok(()))).unwrap();
        assert!(open(&catalog, &memory).unwrap().is_none() && layer::all(root).unwrap().len() == 3);
        assert!(
            is_sealed(root, idle),
            "nothing is evicted for a copy that cannot fit"
        );

        std::fs::remove_file(root.config()).unwrap();
        copy(&catalog, &memory, Evidence::Store(&mut |_| Ok(()))).unwrap();
        sweep::sweep(root, &catalog, &layers).unwrap();
        let read = std::io::read_to_string(open(&catalog, &memory).unwrap().unwrap().0).unwrap();
        assert!(read.as_bytes() == [1, 0, 2, 0].map(|fill| [fill; BLOCK_BYTES]).concat());

        File::create(root.layer(layers[1].memory_image_id()).join("data")).unwrap();
        assert!(
            open(&catalog, &memory).unwrap().is_none(),
            "a damaged copy is passed over"
        );
        copy(&catalog, &memory, Evidence::Store(&mut |_| Ok(()))).unwrap();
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
