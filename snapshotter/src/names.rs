//! The names in a store: finding their generations, and removing them.
//!
//! A removed generation leaves a tombstone in its manifest's place. Its number is then never free again, so a
//! host that has fallen behind cannot take it without noticing.

use snapblk_cache::id::RecordId;
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result};

use crate::job::{Inventory, Stored};
use crate::manifest::{MAX_MANIFEST_BYTES, Manifest};
use crate::parallel::{self, REQUEST_THREADS};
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

/// One generation, if the store has it.
pub fn get(store: &dyn Store, name: &Name, generation: u64) -> Result<Option<Manifest>> {
    let key = keys::manifest(name, generation);
    let get = || {
        let bytes = store.get(&key, MAX_MANIFEST_BYTES)?.filter(|bytes| bytes != TOMBSTONE);
        match bytes.map(|bytes| Manifest::parse(&bytes)).transpose()? {
            Some(manifest) if (&manifest.name, manifest.generation) != (name, generation) => {
                Err(Code::Corrupt.error(format!("it is the manifest of {}", manifest.entry())))
            }
            manifest => Ok(manifest),
        }
    };
    get().context(|| format!("cannot read {}", store.url_of(&key)))
}

/// Writes a manifest unless its generation is taken, and says whether the generation is now its own.
///
/// After a lost reply, our own write looks like someone else's. Reading it back tells them apart.
pub fn publish(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    let key = keys::manifest(&manifest.name, manifest.generation);
    let bytes = serde_json::to_vec_pretty(manifest).map_err(std::io::Error::from)?;
    Manifest::parse(&bytes).context(|| "no host could read it back; \"snapblk flatten\" it first")?;
    let created = store.create(&key, &bytes).and_then(|created| created.allowed());
    Ok(created.context(|| format!("cannot write {}", store.url_of(&key)))?
        || get(store, &manifest.name, manifest.generation)?.as_ref() == Some(manifest))
}

/// Puts a tombstone in a generation's place. Its layers stay until `gc`.
pub fn remove(store: &dyn Store, name: &Name, generation: u64) -> Result<()> {
    let key = keys::manifest(name, generation);
    store.put(&key, TOMBSTONE).context(|| format!("cannot remove {}", store.url_of(&key)))
}

pub fn newest(store: &dyn Store, name: &Name) -> Result<Newest> {
    // Most names have one generation, and asking for that meanwhile saves a round trip.
    let (listed, first) = parallel::join(|| numbers(store, name, FIRST_LOOK), || get(store, name, 1));
    let (mut listed, mut first) = (listed?, first.ok().flatten());
    loop {
        let last_generation = listed.first().map_or(0, |first| first.0);
        let manifest = match listed.iter().find(|listed| listed.1) {
            None if listed.len() != FIRST_LOOK => return Ok(Newest { manifest: None, last_generation }),
            None => None,
            Some((1, _)) if first.is_some() => first.take(),
            Some(&(generation, _)) => get(store, name, generation)?,
        };
        if manifest.is_some() {
            return Ok(Newest { manifest, last_generation });
        }
        // The first few are tombstones, or the newest has just been replaced and removed.
        let before = std::mem::replace(&mut listed, numbers(store, name, usize::MAX)?);
        if listed == before {
            return match listed.iter().find(|listed| listed.1) {
                None => Ok(Newest { manifest: None, last_generation }),
                Some((generation, _)) => {
                    Err(Code::Unavailable.error(format!("{name}@{generation} is listed, but cannot be read")))
                }
            };
        }
    }
}

/// The first `limit` numbers of a name, newest first, each with whether it is a generation and no tombstone.
pub fn numbers(store: &dyn Store, name: &Name, limit: usize) -> Result<Vec<(u64, bool)>> {
    let listed = list(store, &keys::generations(name), limit)?;
    listed.iter().map(|listed| parse(store, listed).map(|(_, number, is_live)| (number, is_live))).collect()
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
    store.check_exists()?;
    Ok((found.ok_or_else(|| not_found(store, reference))?, last_generation))
}

pub fn not_found(store: &dyn Store, reference: &Reference) -> snapblk_cache::Error {
    let url = &store.address().url;
    Code::NotFound
        .error(format!("no snapshot \"{reference}\" in {url}; \"snapblk ls --remote\" shows what is there"))
}

/// Every generation that is this snapshot.
pub fn of_id(store: &dyn Store, id: RecordId) -> Result<Vec<Manifest>> {
    let pointers = list(store, &keys::pointers(id), usize::MAX)?;
    let places: Vec<_> = pointers.iter().filter_map(|pointer| keys::parse_pointer(&pointer.key)).collect();
    Ok(get_all(store, &places)?.into_iter().filter(|manifest| manifest.id == id).collect())
}

/// Every generation of the names that start with `prefix`, in order. A key that is no manifest's is an error.
pub fn generations(store: &dyn Store, prefix: &str) -> Result<Vec<(Name, u64)>> {
    store.check_exists()?;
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
    let manifests =
        parallel::map(REQUEST_THREADS, places, |(): &mut (), (name, number)| get(store, name, *number))?;
    Ok(manifests.into_iter().flatten().collect())
}

/// What the names that start with `prefix` are. In a mixed fleet, a later release's manifest must not hide the rest.
pub fn describe(store: &dyn Store, prefix: &str) -> Result<Inventory> {
    let places = generations(store, prefix)?;
    let read = |(): &mut (), (name, number): &(Name, u64)| match get(store, name, *number) {
        Err(error) if error.code == Code::Unsupported => Ok(Err(format!("{name}@{number}"))),
        manifest => Ok(Ok(manifest?.map(|manifest| Stored {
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
    let mut listed = store.list(prefix, limit).context(|| format!("cannot list {}", store.url_of(prefix)))?;
    listed.retain(|listed| !listed.key.ends_with('/'));
    Ok(listed)
}

fn parse(store: &dyn Store, Listed { key, bytes, .. }: &Listed) -> Result<(Name, u64, bool)> {
    let foreign = || Code::Corrupt.error(format!("{} is no manifest; remove it", store.url_of(key)));
    let (name, generation) = keys::parse_manifest(key).ok_or_else(foreign)?;
    Ok((name, generation, *bytes != TOMBSTONE.len() as u64))
}
