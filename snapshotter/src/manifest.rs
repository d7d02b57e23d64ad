//! Manifests: the JSON object, written last and only once, that makes a generation exist.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Entry, Kind, Record, StoredLayer};
use snapblk_cache::id::RecordId;
use snapblk_cache::limits::{MAX_LAYERS, check_disk_size};
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result, format};

use crate::parallel::{self, REQUEST_THREADS};
use crate::store::{Store, keys};
use crate::vhs::MAX_INDEX_BYTES;

const MAX_MANIFEST_BYTES: u64 = 1 << 20;

/// The fields that every version has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Versioned {
    version: u32,
    requires: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    format: Versioned,
    pub name: Name,
    pub generation: u64,
    pub id: RecordId,
    created: String,
    parent: Option<RecordId>,
    parts: Parts,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Parts {
    disk: Part,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Part {
    size_bytes: u64,
    layers: Vec<StoredLayer>,
}

impl Manifest {
    pub fn new(name: Name, generation: u64, snapshot: &Record, layers: Vec<StoredLayer>) -> Self {
        Self {
            format: Versioned { version: format::VERSION, requires: Vec::new() },
            name,
            generation,
            id: snapshot.id,
            created: snapshot.created.clone(),
            parent: snapshot.parent,
            parts: Parts { disk: Part { size_bytes: snapshot.size_bytes, layers } },
        }
    }

    /// The disk's layers, bottom first.
    pub fn layers(&self) -> &[StoredLayer] {
        &self.parts.disk.layers
    }

    pub fn entry(&self) -> Entry {
        let record = Record {
            id: self.id,
            kind: Kind::Snapshot,
            size_bytes: self.parts.disk.size_bytes,
            created: self.created.clone(),
            parent: self.parent,
            layers: self.layers().iter().map(|layer| layer.id).collect(),
        };
        Entry { name: self.name.clone(), generation: Some(self.generation), record }
    }

    /// Writes it unless its generation is taken, and returns the manifest that has the generation.
    ///
    /// After a lost reply, our own write looks like someone else's. Reading it back tells them apart.
    pub fn publish(self, store: &dyn Store) -> Result<Self> {
        let key = keys::manifest(&self.name, self.generation);
        let bytes = serde_json::to_vec_pretty(&self).map_err(std::io::Error::from)?;
        let doing = || format!("cannot write {}", store.url_of(&key));
        if store.create(&key, &bytes).context(doing)? {
            return Ok(self);
        }
        get(store, &self.name, self.generation)?
            .ok_or_else(|| Code::Unavailable.error("it exists, but cannot be read"))
            .context(doing)
    }

    /// Reads a manifest, trusting none of it.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let damaged =
            |why: &dyn std::fmt::Display| Code::Corrupt.error(format!("the manifest is damaged: {why}"));
        let Versioned { version, requires } =
            serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        format::check(version, requires)?;
        let manifest: Self = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        check_disk_size(manifest.parts.disk.size_bytes).map_err(|error| damaged(&error))?;
        humantime::parse_rfc3339(&manifest.created).map_err(|error| damaged(&error))?;
        let (layers, mut seen) = (manifest.layers(), HashSet::new());
        // A disk on top of it needs one place for its overlay.
        if layers.len() >= MAX_LAYERS || !layers.iter().all(|layer| seen.insert(layer.id)) {
            return Err(damaged(&"it has too many layers, or one twice"));
        }
        let is_sound = |layer: &&StoredLayer| {
            keys::is_layer(layer.id, &layer.key)
                && (1..=MAX_INDEX_BYTES as u64).contains(&layer.index_bytes)
                && i64::try_from(layer.stored_bytes()).is_ok()
        };
        match layers.iter().find(|layer| !is_sound(layer)) {
            Some(layer) => Err(damaged(&format!("layer {} has an impossible key or index", layer.id))),
            None => Ok(manifest),
        }
    }
}

/// One generation, if the store has it.
pub fn get(store: &dyn Store, name: &Name, generation: u64) -> Result<Option<Manifest>> {
    let key = keys::manifest(name, generation);
    let get =
        || match store.get(&key, MAX_MANIFEST_BYTES)?.map(|bytes| Manifest::parse(&bytes)).transpose()? {
            Some(manifest) if (&manifest.name, manifest.generation) != (name, generation) => {
                Err(Code::Corrupt.error(format!("it is the manifest of {}", manifest.entry())))
            }
            manifest => Ok(manifest),
        };
    get().context(|| format!("cannot read {}", store.url_of(&key)))
}

/// The newest generation of a name, if the store has any.
pub fn newest(store: &dyn Store, name: &Name) -> Result<Option<Manifest>> {
    // Most names have one generation, and asking for that meanwhile saves a round trip.
    let (listed, first) = std::thread::scope(|scope| {
        let first = scope.spawn(|| get(store, name, 1));
        (
            list_keys(store, &keys::generations(name), 1),
            first.join().expect("reading a manifest does not panic"),
        )
    });
    let Some(key) = listed?.pop() else { return Ok(None) };
    match (keys::parse_manifest(&key), first) {
        (Some((_, 1)), Ok(Some(first))) => Ok(Some(first)),
        (Some((_, generation)), _) => get(store, name, generation),
        (None, _) => Err(Code::Corrupt.error(format!("{} is no manifest; remove it", store.url_of(&key)))),
    }
}

/// What a reference means in the store.
pub fn find(store: &dyn Store, reference: &Reference) -> Result<Manifest> {
    let found = match reference {
        Reference::Name(name) | Reference::Latest(name) => newest(store, name)?,
        Reference::Generation(name, generation) => get(store, name, *generation)?,
        Reference::Id(id) => by_id(store, *id)?,
    };
    store.check_exists()?;
    found.ok_or_else(|| {
        let url = &store.address().url;
        Code::NotFound.error(format!(
            "no snapshot \"{reference}\" in {url}; \"snapblk ls --remote\" shows what is there"
        ))
    })
}

fn by_id(store: &dyn Store, id: RecordId) -> Result<Option<Manifest>> {
    let prefix = keys::pointers(id);
    for key in list_keys(store, &prefix, usize::MAX)? {
        if let Some(Ok(Reference::Generation(name, generation))) = key.strip_prefix(&prefix).map(str::parse)
            && let Some(manifest) = get(store, &name, generation)?.filter(|manifest| manifest.id == id)
        {
            return Ok(Some(manifest));
        }
    }
    Ok(None)
}

/// Every generation of the names that start with `prefix`.
pub fn list(store: &dyn Store, prefix: &str) -> Result<Vec<Entry>> {
    store.check_exists()?;
    // No name starts with anything that could not itself be made into one, such as "../".
    if format!("{prefix}x").parse::<Name>().is_err() && prefix.parse::<Name>().is_err() {
        return Ok(Vec::new());
    }
    let mut found: Vec<_> = list_keys(store, &keys::names(prefix), usize::MAX)?
        .iter()
        .filter_map(|key| keys::parse_manifest(key))
        .collect();
    found.sort_unstable();
    let entry = |(): &mut (), (name, generation): &(Name, u64)| {
        Ok(get(store, name, *generation)?.map(|manifest| manifest.entry()))
    };
    Ok(parallel::map(REQUEST_THREADS, &found, entry)?.into_iter().flatten().collect())
}

fn list_keys(store: &dyn Store, prefix: &str, limit: usize) -> Result<Vec<String>> {
    store.list(prefix, limit).context(|| format!("cannot list {}", store.url_of(prefix)))
}
