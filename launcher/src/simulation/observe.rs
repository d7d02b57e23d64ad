//! Reads every block that the hosts and the store hold, without fetching or repairing anything.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Catalog, Record, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::block;
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::persistence::PushState;
use snapblk_snapshotter::simulation;

use super::contents::Contents;
use super::faults;
use super::layer_view::{LayerView, stack_up};
use super::paths::Paths;

/// A disk or a snapshot under one name, on a host or in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub name: String,
    pub generation: Option<u64>,
    pub id: RecordId,
    /// There are none if it cannot be read.
    pub contents: Option<Contents>,
    /// Whether it can be read without the store.
    pub is_all_here: bool,
    /// For a clean persistent disk, the snapshot of which it is a copy.
    pub copy_of: Option<RecordId>,
}

impl Seen {
    pub fn is_readable(&self) -> bool {
        self.contents.is_some()
    }

    /// For a generation, its `NAME@N`.
    pub fn reference(&self) -> String {
        format!("{}@{}", self.name, self.generation.unwrap())
    }
}

/// Everything that the hosts and the store held at one time.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Observation {
    pub hosts: Vec<Vec<Seen>>,
    pub store: Vec<Seen>,
}

impl Observation {
    pub fn everywhere(&self) -> impl Iterator<Item = &Seen> {
        self.store.iter().chain(self.hosts.iter().flatten())
    }

    /// What one host has, and what it can get from the store.
    pub fn within_reach_of(&self, host: usize) -> impl Iterator<Item = &Seen> {
        self.store.iter().chain(&self.hosts[host])
    }

    pub fn generations_of(&self, name: &str) -> Vec<&Seen> {
        self.store.iter().filter(|seen| seen.name == name).collect()
    }

    pub fn find_id(&self, host: usize, id: RecordId) -> Option<&Seen> {
        self.hosts[host].iter().find(|seen| seen.id == id)
    }

    /// Finds one of a host's own names, as opposed to a generation that it has from the store.
    pub fn find_local(&self, host: usize, name: &str) -> Option<&Seen> {
        let of_host = self.hosts.get(host)?;
        of_host
            .iter()
            .find(|seen| seen.name == name && seen.generation.is_none())
    }
}

/// What has been read from one host's layers. A layer has no view if the host lacks even its extents.
type LocalLayers = HashMap<LayerId, Option<Rc<LayerView>>>;

/// The result of reading a record on a host.
struct Reading {
    contents: Option<Contents>,
    is_all_here: bool,
}

/// Reads the store where it really is, which need not be where the hosts look for it.
pub struct Observer {
    store: String,
    root: Root,
    /// What has been read from the store's objects, by key.
    objects: HashMap<String, Option<Rc<LayerView>>>,
}

impl Observer {
    pub fn new(paths: &Paths) -> Self {
        Self::of_store(&paths.observer_root, &paths.store)
    }

    pub fn of_store(own_root: &Path, store: &Path) -> Self {
        Self {
            store: store.to_str().unwrap().into(),
            root: Root::open(own_root).unwrap(),
            objects: HashMap::new(),
        }
    }

    pub fn observe_host(&mut self, root: &Path) -> Vec<Seen> {
        let root = Root::open(root).unwrap();
        let catalog = Catalog::open(&root).unwrap();

        let mut local_layers = LocalLayers::new();
        let mut all = Vec::new();
        for entry in catalog.list("").unwrap() {
            let reading = self.read_stack(&catalog, &entry.record, &mut local_layers);
            let copy_of = match catalog.persistence(entry.record.id).unwrap() {
                Some(persistence) if persistence.state == PushState::Clean => persistence.snapshot,
                _ => None,
            };
            all.push(Seen {
                name: entry.name.to_string(),
                generation: entry.generation,
                id: entry.record.id,
                contents: reading.contents,
                is_all_here: reading.is_all_here,
                copy_of,
            });
        }
        all
    }

    pub fn observe_store(&mut self) -> Vec<Seen> {
        let mut all = Vec::new();
        for (entry, objects) in simulation::generations(&self.root, &self.store).unwrap() {
            let views = |object: &StoredLayer| (object.id, Vec::from_iter(self.object(object)));
            all.push(Seen {
                name: entry.name.to_string(),
                generation: entry.generation,
                id: entry.record.id,
                contents: stack_up(&Vec::from_iter(objects.iter().map(views))),
                is_all_here: false,
                copy_of: None,
            });
        }
        all
    }

    /// What a record holds, from its host's layers and from the objects that its catalog knows.
    pub fn read(&mut self, catalog: &Catalog, record: &Record) -> Option<Contents> {
        let reading = self.read_stack(catalog, record, &mut LocalLayers::new());
        reading.contents
    }

    fn read_stack(
        &mut self,
        catalog: &Catalog,
        record: &Record,
        local_layers: &mut LocalLayers,
    ) -> Reading {
        let mut layers = Vec::new();
        for &id in &record.layers {
            let local = local_layers
                .entry(id)
                .or_insert_with(|| read_local_layer(catalog.root(), id).map(Rc::new));
            layers.push((id, Vec::from_iter(local.clone())));
        }
        if let Some(contents) = stack_up(&layers) {
            return Reading {
                contents: Some(contents),
                is_all_here: true,
            };
        }

        for (id, views) in &mut layers {
            views.extend(self.read_stored_layer(catalog, *id));
        }
        Reading {
            contents: stack_up(&layers),
            is_all_here: false,
        }
    }

    /// Reads the first sound object that the catalog knows for a layer.
    fn read_stored_layer(&mut self, catalog: &Catalog, id: LayerId) -> Option<Rc<LayerView>> {
        let origins = catalog.origins(id, "").unwrap();
        origins
            .iter()
            .find_map(|origin| self.object(&origin.object))
    }

    /// Like [`Self::read_object`], but reads each object only once.
    fn object(&mut self, object: &StoredLayer) -> Option<Rc<LayerView>> {
        if let Some(view) = self.objects.get(&object.key) {
            return view.clone();
        }
        let view = self.read_object(object).map(Rc::new);
        self.objects.insert(object.key.clone(), view.clone());
        view
    }

    /// Returns `None` if the object is missing, damaged or archived.
    fn read_object(&self, object: &StoredLayer) -> Option<LayerView> {
        let mut view = LayerView::default();
        let visit = |extent, bytes: &[u8]| view.add(extent, bytes);
        view.extents = simulation::read_object(&self.root, &self.store, object, visit).ok()?;

        let path = Path::new(&self.store).join(&object.key);
        if faults::is_archived(&path) {
            return None;
        }
        Some(view)
    }
}

/// Returns `None` unless the host has at least the layer's extents.
fn read_local_layer(root: &Root, id: LayerId) -> Option<LayerView> {
    // Opening a layer would make its folder.
    if !root.layer(id).exists() {
        return None;
    }
    let layer = Layer::open(root, id).unwrap();
    let (extents, arrivals) = match layer.state() {
        State::Open => (layer.extents().ok()?, None),
        State::Sealed | State::Incomplete => {
            let contents = layer.contents_if_begun().ok()??;
            (contents.extents, contents.arrivals)
        }
    };
    let mut here: Vec<Extent> = extents.of(Content::Data).collect();
    if let Some(arrivals) = arrivals {
        let missing = arrivals.missing(0..arrivals.frames.count()).unwrap();
        let missing: Vec<Extent> = missing
            .flat_map(|frame| arrivals.frames.blocks_of(frame))
            .collect();
        here = block::subtract(here, &missing);
    }

    let data = fs::File::open(layer.data_path()).unwrap();
    let mut view = LayerView::default();
    for extent in here {
        let mut bytes = vec![0; extent.bytes()];
        data.read_exact_at(&mut bytes, extent.start.offset())
            .unwrap();
        view.add(extent, &bytes);
    }
    view.extents = extents;
    Some(view)
}
