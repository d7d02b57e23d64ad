//! The names in a store: finding their generations, and removing them.
//!
//! A removed generation leaves a tombstone in its manifest's place. Its number is then never free again, so a
//! host that has fallen behind cannot take it without noticing.

use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::limits::MAX_GENERATION;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result};

use crate::jobs::{Inventory, StoredGeneration};
use crate::parallel::{self, REQUEST_THREADS};
use crate::repository::manifest::{MAX_MANIFEST_BYTES, Manifest};
use crate::store::{Listed, Store, keys};

/// Shorter than any manifest, so a list tells the two apart.
const TOMBSTONE: &[u8] = b"{\"version\":1,\"requires\":[],\"removed\":true}\n";
/// How many of a name's keys to list first.
const FIRST_LOOK: usize = 4;

/// Where a name stands.
#[derive(Clone, Debug, Default)]
pub struct Newest {
    /// Its newest generation that was not removed.
    pub manifest: Option<Manifest>,
    /// The last number that it has used, or 0.
    pub last_generation: u64,
}

/// What lies under one number of a name.
#[derive(Clone, Debug)]
pub enum Slot {
    Live(Box<Manifest>),
    /// A tombstone, which shows that someone has removed the generation.
    Removed,
    /// Nothing: the number was never used, or the store has lost it.
    Empty,
}

pub fn slot(store: &dyn Store, name: &Name, generation: u64) -> Result<Slot> {
    let key = keys::manifest(name, generation);
    let get = || {
        let Some(bytes) = store.get(&key, MAX_MANIFEST_BYTES)? else {
            return Ok(Slot::Empty);
        };
        if bytes == TOMBSTONE {
            return Ok(Slot::Removed);
        }
        let manifest = Manifest::parse(&bytes)?;
        if (&manifest.name, manifest.generation) != (name, generation) {
            return Err(Code::Corrupt.error(format!("it is the manifest of {}", manifest.entry())));
        }
        Ok(Slot::Live(manifest.into()))
    };
    get().context(|| format!("cannot read {}", store.url_of(&key)))
}

/// One generation, if the store has it.
pub fn get(store: &dyn Store, name: &Name, generation: u64) -> Result<Option<Manifest>> {
    Ok(match slot(store, name, generation)? {
        Slot::Live(manifest) => Some(*manifest),
        Slot::Removed | Slot::Empty => None,
    })
}

/// Writes a manifest unless its generation is taken, and says whether the generation is now its own.
///
/// After a lost reply, our own write looks like someone else's. Reading it back tells them apart.
pub fn publish(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    let key = keys::manifest(&manifest.name, manifest.generation);
    let bytes = serde_json::to_vec_pretty(manifest).map_err(std::io::Error::from)?;
    Manifest::parse(&bytes)
        .context(|| "no host could read it back; \"snapblk flatten\" it first")?;
    let created = store
        .create(&key, &bytes)
        .and_then(|created| created.allowed());
    Ok(
        created.context(|| format!("cannot write {}", store.url_of(&key)))?
            || get(store, &manifest.name, manifest.generation)?.as_ref() == Some(manifest),
    )
}

/// Puts a tombstone in a generation's place. Its layers stay until `gc`.
pub fn remove(store: &dyn Store, name: &Name, generation: u64) -> Result<()> {
    let key = keys::manifest(name, generation);
    store
        .put(&key, TOMBSTONE)
        .context(|| format!("cannot remove {}", store.url_of(&key)))
}

pub fn newest(store: &dyn Store, name: &Name) -> Result<Newest> {
    // Most names have one generation, and asking for that meanwhile saves a round trip.
    let (listed, first) =
        parallel::join(|| numbers(store, name, FIRST_LOOK), || get(store, name, 1));
    let (mut listed, mut first) = (listed?, first.ok().flatten());
    let mut is_all = listed.len() != FIRST_LOOK;
    loop {
        let last_generation = listed.first().map_or(0, |first| first.0);
        let live = listed.iter().find(|listed| listed.1).map(|listed| listed.0);
        let read_live = || match live {
            None => Ok(None),
            Some(1) if first.is_some() => Ok(first.take()),
            Some(generation) => get(store, name, generation),
        };
        // Where lists are not sorted, the first few keys need not be the newest.
        let is_last = || Ok(is_all || is_unused(store, name, last_generation + 1)?);
        let (is_last, manifest): (Result<bool>, _) = parallel::join(is_last, read_live);
        let (is_last, manifest) = (is_last?, manifest?);
        if is_last && manifest.is_some() || is_all && live.is_none() {
            return Ok(Newest {
                manifest,
                last_generation,
            });
        }
        // The first few are tombstones or not the newest, or the newest has just been replaced and removed.
        let before = std::mem::replace(&mut listed, numbers(store, name, usize::MAX)?);
        if let Some(generation) = live.filter(|_| is_all && listed == before) {
            return Err(Code::Unavailable
                .error(format!("{name}@{generation} is listed, but cannot be read")));
        }
        is_all = true;
    }
}

fn is_unused(store: &dyn Store, name: &Name, generation: u64) -> Result<bool> {
    if generation > MAX_GENERATION {
        return Ok(true);
    }
    let key = keys::manifest(name, generation);
    Ok(store
        .length(&key)
        .context(|| format!("cannot check {}", store.url_of(&key)))?
        .is_none())
}

/// Some neighbouring numbers of a name, newest first, each with whether it is a generation and no tombstone.
///
/// Either there are exactly `limit` of them, which in a store with sorted lists are the newest, or they are all.
pub fn numbers(store: &dyn Store, name: &Name, limit: usize) -> Result<Vec<(u64, bool)>> {
    let prefix = keys::generations(name);
    let listed = store
        .list(&prefix, limit)
        .context(|| format!("cannot list {}", store.url_of(&prefix)))?;
    let mut found = Vec::new();
    for listed in listed.iter().filter(|listed| !is_folder(listed)) {
        let (_, number, is_live) = parse(store, listed)?;
        found.push((number, is_live));
    }
    found.sort_unstable_by(|a, b| b.cmp(a));
    let is_a_run =
        found.len() == listed.len() && found.windows(2).all(|pair| pair[0].0 == pair[1].0 + 1);
    if listed.len() == limit && !is_a_run {
        numbers(store, name, usize::MAX)
    } else {
        Ok(found)
    }
}

/// What a reference means in the store, and the last number that its name is known to have used.
pub fn find(store: &dyn Store, reference: &Reference) -> Result<(Manifest, u64)> {
    let (found, last_generation) = match reference {
        Reference::Name(name) | Reference::Latest(name) => {
            newest(store, name).map(|newest| (newest.manifest, newest.last_generation))?
        }
        Reference::Generation(name, generation) => (get(store, name, *generation)?, *generation),
        Reference::Id(id) => (of_id(store, *id)?.into_iter().next(), 0),
    };
    Ok((
        found.ok_or_else(|| not_found(store, reference))?,
        last_generation,
    ))
}

pub fn not_found(store: &dyn Store, reference: &Reference) -> snapblk_cache::Error {
    let url = &store.address().url;
    Code::NotFound.error(format!(
        "no snapshot \"{reference}\" in {url}; \"snapblk ls --remote\" shows what is there"
    ))
}

/// Every generation that is this snapshot.
pub fn of_id(store: &dyn Store, id: RecordId) -> Result<Vec<Manifest>> {
    let pointers = list(store, &keys::pointers(id), usize::MAX)?;
    let places: Vec<_> = pointers
        .iter()
        .filter_map(|pointer| keys::parse_pointer(&pointer.key))
        .collect();
    Ok(get_all(store, &places)?
        .into_iter()
        .filter(|manifest| manifest.id == id)
        .collect())
}

/// Every generation of the names that start with `prefix`, in order. A key that is no manifest's is an error.
pub fn generations(store: &dyn Store, prefix: &str) -> Result<Vec<(Name, u64)>> {
    // No name starts with anything that could not itself be made into one, such as "../".
    if format!("{prefix}x").parse::<Name>().is_err() && prefix.parse::<Name>().is_err() {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    for listed in list(store, &keys::names(prefix), usize::MAX)? {
        let (name, generation, is_live) = parse(store, &listed)?;
        found.extend(is_live.then_some((name, generation)));
    }
    found.sort_unstable();
    Ok(found)
}

/// Those of the generations that the store still has.
pub fn get_all(store: &dyn Store, places: &[(Name, u64)]) -> Result<Vec<Manifest>> {
    let manifests = parallel::map(REQUEST_THREADS, places, |(): &mut (), (name, number)| {
        get(store, name, *number)
    })?;
    Ok(manifests.into_iter().flatten().collect())
}

/// What the names that start with `prefix` are. In a mixed fleet, a later release's manifest must not hide the rest.
pub fn describe(store: &dyn Store, prefix: &str) -> Result<Inventory> {
    let places = generations(store, prefix)?;
    let read = |(): &mut (), (name, number): &(Name, u64)| match get(store, name, *number) {
        Err(error) if error.code == Code::Unsupported => Ok(Err(format!("{name}@{number}"))),
        manifest => Ok(Ok(manifest?.map(|manifest| StoredGeneration {
            entry: manifest.entry(),
            data_bytes: manifest.layers().map(|layer| layer.data_bytes).collect(),
        }))),
    };
    let mut inventory = Inventory::default();
    for found in parallel::map(REQUEST_THREADS, &places, read)? {
        match found {
            Ok(stored) => inventory.stored.extend(stored),
            Err(generation) => inventory.unsupported.push(generation),
        }
    }
    Ok(inventory)
}

/// The objects whose keys start with `prefix`, without the empty folders that consoles make.
pub fn list(store: &dyn Store, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
    let mut listed = store
        .list(prefix, limit)
        .context(|| format!("cannot list {}", store.url_of(prefix)))?;
    listed.retain(|listed| !is_folder(listed));
    Ok(listed)
}

fn is_folder(listed: &Listed) -> bool {
    listed.key.ends_with('/')
}

fn parse(store: &dyn Store, Listed { key, bytes, .. }: &Listed) -> Result<(Name, u64, bool)> {
    let foreign =
        || Code::Corrupt.error(format!("{} is no manifest; remove it", store.url_of(key)));
    let (name, generation) = keys::parse_manifest(key).ok_or_else(foreign)?;
    Ok((name, generation, *bytes != TOMBSTONE.len() as u64))
}
