//! The names in a store: finding, publishing and removing their generations.
//!
//! A name has a slot for each generation number. A removed generation leaves a tombstone in its slot, in place of its
//! manifest. Its number is then never free again, so a host that has fallen behind cannot take it without noticing.
//!
//! `gc` may prune a tombstone that has a higher one above it. A push that chose its number long ago can then create a
//! manifest in that slot, and finds that out with [`may_be_reused`].

use std::cmp::Reverse;
use std::fmt;
use std::time::SystemTime;

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::limits::MAX_GENERATION;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Error, Result};

use super::listing::{self, NO_LIMIT};
use super::manifest::{MAX_MANIFEST_BYTES, Manifest};
use super::pruned;
use crate::parallel;
use crate::store::{Listed, Store, keys};

/// It is shorter than any manifest, so a list tells the two apart.
const TOMBSTONE: &[u8] = b"{\"version\":1,\"requires\":[],\"removed\":true}\n";
/// How many slots [`newest`] lists at first. It lists all of them only if these leave the answer open.
const FIRST_LIST_LIMIT: usize = 4;

/// One generation of a name: `NAME@N`. They sort by name, and then oldest first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GenerationRef {
    pub name: Name,
    pub number: u64,
}

impl GenerationRef {
    pub fn new(name: &Name, number: u64) -> Self {
        Self {
            name: name.clone(),
            number,
        }
    }

    /// The generation that an entry from a store is.
    pub fn of_entry(entry: &Entry) -> Self {
        Self::new(&entry.name, entry.generation.unwrap_or(0))
    }

    /// The generation that a pointer's key leads to, if it is a pointer's key.
    pub fn of_pointer(key: &str) -> Option<Self> {
        let (name, number) = keys::parse_pointer(key)?;
        Some(Self { name, number })
    }
}

impl fmt::Display for GenerationRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.number)
    }
}

/// What the store has under one number of a name.
#[derive(Clone, Debug)]
pub enum Slot {
    Live(Box<Manifest>),
    /// A tombstone, or the record of one, which shows that someone has removed the generation.
    Removed,
    /// Nothing: the number was never used, or the store has lost it.
    Empty,
}

/// A slot that is not empty, as a list shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedSlot {
    pub generation: GenerationRef,
    /// Whether it has a manifest, and not a tombstone.
    pub is_live: bool,
    pub written: SystemTime,
}

/// How far a name has come.
#[derive(Clone, Debug, Default)]
pub struct Newest {
    /// Its newest generation that was not removed.
    pub manifest: Option<Manifest>,
    /// The last number that it has used, or 0.
    pub last_generation: u64,
}

impl Newest {
    /// The number after the last.
    pub fn next_number(&self, name: &Name) -> Result<u64> {
        if self.last_generation >= MAX_GENERATION {
            let message = format!("\"{name}\" has used up its generations; choose another name");
            return Err(Code::Failed.error(message));
        }
        Ok(self.last_generation + 1)
    }
}

/// The generation that a reference means.
pub struct Found {
    pub manifest: Manifest,
    /// The last number that its name is known to have used.
    pub last_generation: u64,
}

/// Reads one slot.
pub fn slot(store: &dyn Store, name: &Name, number: u64) -> Result<Slot> {
    // An access policy may not cover the record. Without it, the generation counts as lost, and hosts keep their copies.
    let was_pruned = || pruned::read(store, name).is_ok_and(|numbers| numbers.contains(&number));
    match read_object(store, name, number)? {
        Slot::Empty if was_pruned() => Ok(Slot::Removed),
        slot => Ok(slot),
    }
}

fn read_object(store: &dyn Store, name: &Name, number: u64) -> Result<Slot> {
    let key = keys::manifest(name, number);
    let doing = || format!("cannot read {}", store.url_of(&key));

    let Some(bytes) = store.get(&key, MAX_MANIFEST_BYTES).context(doing)? else {
        return Ok(Slot::Empty);
    };
    if bytes == TOMBSTONE {
        return Ok(Slot::Removed);
    }

    let manifest = Manifest::parse(&bytes).context(doing)?;
    if manifest.name != *name || manifest.generation != number {
        let misplaced = Code::Corrupt.error(format!("it is the manifest of {}", manifest.entry()));
        return Err(misplaced).context(doing);
    }
    Ok(Slot::Live(Box::new(manifest)))
}

/// The manifest of one generation, if the store has it.
pub fn get(store: &dyn Store, name: &Name, number: u64) -> Result<Option<Manifest>> {
    match read_object(store, name, number)? {
        Slot::Live(manifest) => Ok(Some(*manifest)),
        Slot::Removed | Slot::Empty => Ok(None),
    }
}

/// The manifests of those generations that the store still has.
fn get_all(store: &dyn Store, generations: &[GenerationRef]) -> Result<Vec<Manifest>> {
    let manifests = parallel::map_requests(generations, |generation| {
        get(store, &generation.name, generation.number)
    })?;
    Ok(manifests.into_iter().flatten().collect())
}

/// Whether this very manifest is in its slot.
pub fn is_published(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    let stored = get(store, &manifest.name, manifest.generation)?;
    Ok(stored.as_ref() == Some(manifest))
}

/// Writes a manifest unless its slot is taken, and returns whether the slot now has it.
pub fn publish(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    let bytes = serde_json::to_vec_pretty(manifest).map_err(std::io::Error::from)?;
    Manifest::parse(&bytes)
        .context(|| "no host could read the snapshot's manifest; \"snapblk flatten\" the snapshot, and push the result")?;

    let key = keys::manifest(&manifest.name, manifest.generation);
    let doing = || format!("cannot write {}", store.url_of(&key));
    let created = store.create(&key, &bytes).context(doing)?;
    if created.allowed().context(doing)? {
        return Ok(true);
    }

    // After a lost reply, our own write looks like someone else's. Reading it back tells them apart.
    is_published(store, manifest)
}

/// Whether a manifest that has been created may have taken the slot of a pruned tombstone.
///
/// From the pruning on, the name always has a higher tombstone. So the number is new if each later one is live. A gap
/// counts as a tombstone, since that may have been pruned in its turn while we listed.
///
/// The answer is also yes if the number was new, and a later one has been pushed and removed since.
pub fn may_be_reused(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    let mut slots = list_slots(store, &manifest.name, FIRST_LIST_LIMIT)?;
    let is_later = |slot: &ListedSlot| slot.generation.number > manifest.generation;
    if slots.len() == FIRST_LIST_LIMIT && slots.iter().all(is_later) {
        slots = list_slots(store, &manifest.name, NO_LIMIT)?;
    }
    slots.retain(is_later);

    let mut oldest_first = slots.iter().rev().zip(manifest.generation + 1..);
    if oldest_first.all(|(slot, expected)| slot.is_live && slot.generation.number == expected) {
        return Ok(false);
    }
    pruned::has_any(store, &manifest.name)
}

/// Whether a manifest that has been created has the name's last number, and the generation just before it is live.
pub fn is_newest_above_live(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    let slots = list_slots(store, &manifest.name, FIRST_LIST_LIMIT)?;
    let [newest, below, ..] = slots.as_slice() else {
        return Ok(false);
    };
    let numbers = [newest.generation.number, below.generation.number + 1];
    Ok(numbers == [manifest.generation; 2] && newest.is_live && below.is_live)
}

/// Writes the pointer by which [`of_snapshot`] finds a generation.
pub fn write_pointer(store: &dyn Store, manifest: &Manifest) -> Result<()> {
    let key = keys::pointer(manifest.id, &manifest.name, manifest.generation);
    store
        .put(&key, &[])
        .context(|| format!("cannot write {}", store.url_of(&key)))
}

/// Removes a generation. Its layers stay until `gc`.
pub fn write_tombstone(store: &dyn Store, generation: &GenerationRef) -> Result<()> {
    let key = keys::manifest(&generation.name, generation.number);
    store
        .put(&key, TOMBSTONE)
        .context(|| format!("cannot remove {}", store.url_of(&key)))
}

/// Puts a tombstone into an empty slot, so that no push can take that number. Returns false if the slot was not empty.
pub fn fence(store: &dyn Store, generation: &GenerationRef) -> Result<bool> {
    let key = keys::manifest(&generation.name, generation.number);
    let doing = || format!("cannot write {}", store.url_of(&key));
    let created = store.create(&key, TOMBSTONE).context(doing)?;
    created.allowed().context(doing)
}

/// Finds a name's newest generation, and the last number that it has used.
pub fn newest(store: &dyn Store, name: &Name) -> Result<Newest> {
    // Most names have one generation.
    newest_guessing(store, name, 1)
}

/// Like [`newest`]. It asks for the generation `guess` while it lists, which saves a round trip if that is the newest.
pub fn newest_guessing(store: &dyn Store, name: &Name, guess: u64) -> Result<Newest> {
    let guess = guess.clamp(1, MAX_GENERATION);
    // If a request fails and its answer is needed, the loop makes it again and reports the error.
    let prefetch = || get(store, name, guess).unwrap_or(None);
    let is_guess_last = || {
        let may_fill_list = guess >= FIRST_LIST_LIMIT as u64;
        may_fill_list && is_slot_empty(store, name, guess + 1).unwrap_or(false)
    };
    let (slots, (mut guessed_manifest, is_guess_last)) = parallel::join(
        || list_slots(store, name, FIRST_LIST_LIMIT),
        || parallel::join(prefetch, is_guess_last),
    );
    let mut slots = slots?;
    let mut has_listed_all = slots.len() != FIRST_LIST_LIMIT;

    loop {
        let last_generation = slots.first().map_or(0, |slot| slot.generation.number);
        let newest_live = slots.iter().find(|slot| slot.is_live);
        let newest_live = newest_live.map(|slot| slot.generation.number);

        // Where lists are not sorted, the first few slots need not be the newest.
        let check_is_last = || -> Result<bool> {
            let is_known = has_listed_all || (is_guess_last && last_generation == guess);
            Ok(is_known || is_slot_empty(store, name, last_generation + 1)?)
        };
        let read_manifest = || match newest_live {
            None => Ok(None),
            Some(number) if number == guess && guessed_manifest.is_some() => {
                Ok(guessed_manifest.take())
            }
            Some(number) => get(store, name, number),
        };
        let (is_last, manifest) = parallel::join(check_is_last, read_manifest);
        let is_last = is_last?;
        let manifest = manifest?;

        let has_found_newest = is_last && manifest.is_some();
        let has_no_generation = has_listed_all && newest_live.is_none();
        if has_found_newest || has_no_generation {
            return Ok(Newest {
                manifest,
                last_generation,
            });
        }

        // The first few are tombstones or are not the newest, or the newest has just been replaced and removed.
        let all_slots = list_slots(store, name, NO_LIMIT)?;
        let has_learned_nothing = has_listed_all && all_slots == slots;
        if has_learned_nothing && let Some(number) = newest_live {
            let message = format!(
                "the store lists {name}@{number}, but does not give its manifest; try again"
            );
            return Err(Code::Unavailable.error(message));
        }
        slots = all_slots;
        has_listed_all = true;
    }
}

fn is_slot_empty(store: &dyn Store, name: &Name, number: u64) -> Result<bool> {
    if number > MAX_GENERATION {
        return Ok(true);
    }
    let key = keys::manifest(name, number);
    let length = store
        .length(&key)
        .context(|| format!("cannot check {}", store.url_of(&key)))?;
    Ok(length.is_none())
}

/// Lists a name's slots, newest first.
///
/// It returns either all of them, or exactly `limit` with consecutive numbers. In a store that sorts its lists, those
/// are the newest.
pub fn list_slots(store: &dyn Store, name: &Name, limit: usize) -> Result<Vec<ListedSlot>> {
    // One more may be the setting of the name's lease.
    let mut objects = listing::first(store, &keys::generations(name), limit.saturating_add(1))?;
    objects.retain(|object| !keys::is_lease_setting(&object.key));
    objects.truncate(limit);
    let mut slots = Vec::new();
    for object in &objects {
        if !listing::is_folder_placeholder(object) {
            slots.push(parse_slot(store, object)?);
        }
    }
    slots.sort_unstable_by_key(|slot| Reverse(slot.generation.number));

    let may_have_more = objects.len() == limit;
    let are_consecutive = slots
        .array_windows()
        .all(|[newer, older]| newer.generation.number == older.generation.number + 1);
    if may_have_more && (slots.len() < limit || !are_consecutive) {
        return list_slots(store, name, NO_LIMIT);
    }
    Ok(slots)
}

/// Finds the generation that a reference means, and fails if there is none.
pub fn find(store: &dyn Store, reference: &Reference) -> Result<Found> {
    let newest = match reference {
        Reference::Name(name) | Reference::Latest(name) => newest(store, name)?,
        Reference::Generation(name, number) => Newest {
            manifest: get(store, name, *number)?,
            last_generation: *number,
        },
        Reference::Id(id) => Newest {
            manifest: of_snapshot(store, *id)?.into_iter().next(),
            last_generation: 0,
        },
    };
    let Some(manifest) = newest.manifest else {
        return Err(not_found(store, reference));
    };
    Ok(Found {
        manifest,
        last_generation: newest.last_generation,
    })
}

/// The error for a reference that means nothing in the store.
pub fn not_found(store: &dyn Store, reference: &Reference) -> Error {
    let url = &store.address().url;
    Code::NotFound.error(format!(
        "no snapshot \"{reference}\" in {url}; \"snapblk ls --remote\" shows what is there"
    ))
}

/// The manifest of every generation that is this snapshot.
pub fn of_snapshot(store: &dyn Store, id: RecordId) -> Result<Vec<Manifest>> {
    let pointers = listing::all(store, &keys::pointers(id))?;
    let generations: Vec<_> = pointers
        .iter()
        .filter_map(|pointer| GenerationRef::of_pointer(&pointer.key))
        .collect();

    let mut manifests = get_all(store, &generations)?;
    manifests.retain(|manifest| manifest.id == id);
    Ok(manifests)
}

/// The slot that a listed object is. Any other key among the manifests is an error.
pub fn parse_slot(store: &dyn Store, object: &Listed) -> Result<ListedSlot> {
    let Some((name, number)) = keys::parse_manifest(&object.key) else {
        let url = store.url_of(&object.key);
        return Err(Code::Corrupt.error(format!(
            "snapblk did not write {url}, which lies among its manifests; delete it from the store"
        )));
    };
    Ok(ListedSlot {
        generation: GenerationRef { name, number },
        is_live: object.bytes != TOMBSTONE.len() as u64,
        written: object.modified,
    })
}
