//! Reads what every host and the store hold, block by block, without fetching or repairing anything.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Catalog, Entry, Record, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::block::{BLOCK_BYTES, index};
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::persistence::Standing;
use snapblk_snapshotter::simulation;

use super::process;

/// The blocks of a disk that are not zero. Each write fills whole blocks with one byte, its tag.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Contents(Vec<(u64, u8)>);

impl Contents {
    pub fn of_image(image: &[u8]) -> Self {
        let mut contents = Self::default();
        contents.overwrite(0, image);
        contents
    }

    /// A write goes to block 0, where only the right order of layers gives the latest, and to a block of its own.
    pub fn blocks_of_write(tag: u8) -> [u32; 2] {
        [0, tag.into()]
    }

    pub fn with_write(&self, tag: u8) -> Self {
        self.under(&Self(
            Self::blocks_of_write(tag)
                .map(|block| (block.into(), tag))
                .into(),
        ))
    }

    /// Whether it has every write that went into `earlier`.
    pub fn continues(&self, earlier: &Self) -> bool {
        earlier
            .0
            .iter()
            .all(|written| written.0 == 0 || self.0.contains(written))
    }

    pub fn is_blank(&self) -> bool {
        self.0.is_empty()
    }

    fn under(&self, top: &Self) -> Self {
        Self(
            BTreeMap::from_iter(self.0.iter().chain(&top.0).copied())
                .into_iter()
                .collect(),
        )
    }

    fn overwrite(&mut self, offset: u64, bytes: &[u8]) {
        for (number, block) in (offset / BLOCK_BYTES as u64..).zip(bytes.chunks(BLOCK_BYTES)) {
            assert!(block == [block[0]; BLOCK_BYTES], "block {number} is torn");
            if block[0] != 0 {
                *self = self.under(&Self(vec![(number, block[0])]));
            }
        }
    }
}

/// A disk or a snapshot under one name, on a host or in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub name: String,
    pub generation: Option<u64>,
    pub id: RecordId,
    /// None if it cannot be read.
    pub contents: Option<Contents>,
    /// Whether it can be read without the store.
    pub is_all_here: bool,
    /// For a clean persistent disk, the snapshot of which it is a copy.
    pub copy_of: Option<RecordId>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Observation {
    pub hosts: Vec<Vec<Seen>>,
    pub store: Vec<Seen>,
}

/// Reads the store where it really is, which need not be where the hosts look for it.
pub struct Observer {
    store: String,
    /// A root that has nothing but the counters of these reads.
    scratch: Root,
    objects: HashMap<String, Option<Contents>>,
}

impl Observer {
    pub fn new(store: &Path, scratch: &Path) -> Self {
        let store = store.to_str().unwrap().into();
        Self {
            store,
            scratch: Root::open(scratch).unwrap(),
            objects: HashMap::new(),
        }
    }

    pub fn host(&mut self, root: &Path) -> Vec<Seen> {
        let catalog = Catalog::open(&Root::open(root).unwrap()).unwrap();
        let mut layers = HashMap::new();
        let mut all = Vec::new();
        for Entry {
            name,
            generation,
            record,
        } in catalog.list("").unwrap()
        {
            let (contents, is_all_here) = self.read_with(&catalog, &record, &mut layers);
            let clean = catalog
                .persistence(record.id)
                .unwrap()
                .filter(|known| known.state == Standing::Clean);
            let copy_of = clean.and_then(|known| known.snapshot);
            all.push(Seen {
                name: name.to_string(),
                generation,
                id: record.id,
                contents,
                is_all_here,
                copy_of,
            });
        }
        all
    }

    pub fn store(&mut self) -> Vec<Seen> {
        let mut all = Vec::new();
        for (entry, objects) in simulation::generations(&self.scratch, &self.store).unwrap() {
            let layers: Option<Vec<Contents>> =
                objects.iter().map(|object| self.object(object)).collect();
            all.push(Seen {
                name: entry.name.to_string(),
                generation: entry.generation,
                id: entry.record.id,
                contents: layers.map(|layers| stacked(&layers)),
                is_all_here: false,
                copy_of: None,
            });
        }
        all
    }

    /// What a record holds, from this host's layers and from the objects that its catalog knows.
    pub fn read(&mut self, catalog: &Catalog, record: &Record) -> Option<Contents> {
        self.read_with(catalog, record, &mut HashMap::new()).0
    }

    /// Also says whether that took no object. `here` has the layers that were read before.
    fn read_with(
        &mut self,
        catalog: &Catalog,
        record: &Record,
        here: &mut HashMap<LayerId, Option<Contents>>,
    ) -> (Option<Contents>, bool) {
        let mut is_all_here = true;
        let mut layers = Vec::new();
        for &id in &record.layers {
            let local = here
                .entry(id)
                .or_insert_with(|| read_layer(catalog.root(), id))
                .clone();
            is_all_here &= local.is_some();
            let origins = || catalog.origins(id, "").unwrap();
            layers.push(local.or_else(|| {
                origins()
                    .iter()
                    .find_map(|origin| self.object(&origin.object))
            }));
        }
        let layers: Option<Vec<Contents>> = layers.into_iter().collect();
        (layers.map(|layers| stacked(&layers)), is_all_here)
    }

    fn object(&mut self, object: &StoredLayer) -> Option<Contents> {
        let read = || {
            let mut contents = Contents::default();
            let visit = |offset, bytes: &[u8]| contents.overwrite(offset, bytes);
            simulation::read_object(&self.scratch, &self.store, object, visit).ok()?;
            Some(contents)
                .filter(|_| !process::is_archived(&Path::new(&self.store).join(&object.key)))
        };
        self.objects
            .entry(object.key.clone())
            .or_insert_with(read)
            .clone()
    }
}

fn stacked(layers: &[Contents]) -> Contents {
    layers
        .iter()
        .fold(Contents::default(), |below, layer| below.under(layer))
}

fn read_layer(root: &Root, id: LayerId) -> Option<Contents> {
    let layer = Layer::open(root, root.layer(id).exists().then_some(id)?).unwrap();
    let extents = match layer.state() {
        State::Open => layer.extents().ok()?,
        State::Sealed | State::Incomplete => layer.complete().ok()??.extents,
    };
    let data = fs::read(layer.data_path()).unwrap();
    let mut contents = Contents::default();
    for extent in extents.of(Content::Data) {
        contents.overwrite(
            extent.start.offset(),
            &data[index(extent.start.offset())..][..extent.bytes()],
        );
    }
    Some(contents)
}
