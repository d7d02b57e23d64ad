//! A VM's memory as one plain file, which a VMM maps with no process of ours behind it.
//!
//! Memory in several layers gets a copy for that: one more layer, whose ID follows from the top one's. No record names
//! it, so `gc` and eviction take it whenever no VM runs on it.

use std::fs::File;

use crate::catalog::{Catalog, Layered};
use crate::config::Config;
use crate::id::LayerId;
use crate::layer::{self, Layer, State};
use crate::lock::Lock;
use crate::root::Root;
use crate::stack::Stack;
use crate::{Result, evict, merge, sweep};

/// The file, if this host has it, and the lock that keeps it.
pub fn open(root: &Root, memory: &Layered) -> Result<Option<(File, Layer)>> {
    let id = match memory.layers[..] {
        [] => return Ok(None),
        // It has a hole for each page of zeroes, so it is the very file.
        [only] => only,
        // A layer of memory only ever lies on the same contents, so the top one names them all.
        [.., top] => top.of_copy(),
    };
    // Asked first too, since opening a layer makes its folder.
    let layer = is_sealed(root, id).then(|| Layer::open(root, id)).transpose()?;
    let Some(layer) = layer.filter(|layer| layer.state() == State::Sealed) else { return Ok(None) };
    layer.touch();
    Ok(Some((layer.as_image(memory.size_bytes)?, layer)))
}

/// Whether a copy is needed, and this host has all that goes into it.
pub fn can_copy(root: &Root, memory: &Layered) -> bool {
    memory.layers.len() > 1 && memory.layers.iter().all(|&id| is_sealed(root, id))
}

/// Makes the copy, unless it exists, someone else is making it, or the cache has no room for it.
pub fn copy(catalog: &Catalog, memory: &Layered) -> Result<()> {
    let (root, [_, .., top]) = (catalog.root(), &memory.layers[..]) else { return Ok(()) };
    let Some(_copying) = Lock::try_take(&root.run().join(format!("memory-copy-{top}")))? else {
        return Ok(());
    };
    let copy = || {
        let (layers, target) = (Stack::open(root, &memory.layers)?, Layer::open(root, top.of_copy())?);
        // This runs at idle priority, and must not keep `rm` from freeing them.
        layers.unlock()?;
        if target.state() != State::Sealed
            && evict::make_room(catalog, Config::load(root)?.cache.max_bytes, layers.data_bytes())?
        {
            merge::merge(&layers, &target, true, |_| Ok(()))?;
        }
        Ok(())
    };
    let copied = copy();
    if !is_sealed(root, top.of_copy()) || !catalog.is_referenced(*top)? {
        sweep::sweep(root, catalog, &[top.of_copy()])?;
    }
    copied
}

fn is_sealed(root: &Root, id: LayerId) -> bool {
    layer::state(root, id) == State::Sealed
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::block::{BLOCK_BYTES, Block, Extent};
    use crate::catalog::{Kind, Record};
    use crate::extents::{Content, Extents};

    /// A sealed layer with these blocks, each filled with a byte.
    fn layer_of(root: &Root, blocks: &[(u32, u8)]) -> LayerId {
        let (layer, mut extents) = (Layer::create(root).unwrap(), Extents::default());
        let data = layer.create_data(Block(3)).unwrap();
        for &(block, fill) in blocks {
            data.write_all_at(&[fill; BLOCK_BYTES], Block(block).offset()).unwrap();
            extents.push(Extent::new(Block(block), 1), if fill == 0 { Content::Zero } else { Content::Data });
        }
        layer.seal_new(&data, &extents).map(|()| layer.id()).unwrap()
    }

    #[test]
    fn a_copy_reads_as_its_layers_and_goes_with_the_top_one() {
        let folder = tempfile::tempdir().unwrap();
        let root = &Root::open(folder.path()).unwrap();
        let layers = vec![layer_of(root, &[(0, 1), (1, 1), (2, 1)]), layer_of(root, &[(1, 0), (2, 2)])];
        let (catalog, name) = (Catalog::open(root).unwrap(), "template".parse().unwrap());
        let memory = Layered { size_bytes: Block(4).offset(), layers: layers.clone() };
        let record = Record::new(Kind::Snapshot, memory.size_bytes, None, layers.clone());
        let entry = catalog.edit(|edit| edit.add(&name, &record)).unwrap();

        std::fs::write(root.config(), "[cache]\nmax_bytes = \"4K\"").unwrap();
        copy(&catalog, &memory).unwrap();
        assert!(open(root, &memory).unwrap().is_none() && sweep::all_layers(root).unwrap().len() == 2);

        std::fs::remove_file(root.config()).unwrap();
        copy(&catalog, &memory).unwrap();
        sweep::sweep(root, &catalog, &layers).unwrap();
        let read = std::io::read_to_string(open(root, &memory).unwrap().unwrap().0).unwrap();
        assert!(read.as_bytes() == [1, 0, 2, 0].map(|fill| [fill; BLOCK_BYTES]).concat());

        catalog.edit(|edit| edit.remove(&entry.reference())).unwrap();
        assert_eq!(sweep::sweep(root, &catalog, &layers).unwrap().layers, 3);
    }
}
