//! Goes through the generations of many names, in bounded memory.

use std::time::SystemTime;

use snapblk_cache::Result;
use snapblk_cache::model::name::Name;

use super::listing;
use super::manifest::Manifest;
use super::names::{self, GenerationRef, ListedSlot};
use super::table::{Key, Table, Value};
use crate::parallel::{self, REQUEST_THREADS};
use crate::progress::Progress;
use crate::store::{Store, keys};

/// Generations, each with the time at which its manifest was written.
pub type Generations = Table<GenerationRef, SystemTime>;

impl Key for GenerationRef {
    fn to_text(&self) -> String {
        format!("{}{:010}", key_prefix(&self.name), self.number)
    }

    fn from_text(text: String) -> Self {
        let (name, number) = text.split_once(' ').expect("it is our own text");
        Self {
            name: name.parse().expect("it was a name"),
            number: number.parse().expect("it was a number"),
        }
    }
}

impl<V: Value> Table<GenerationRef, V> {
    /// The highest number that the table has of a name.
    pub fn highest_number(&self, name: &Name) -> Result<Option<u64>> {
        let last = self.last_with_prefix(&key_prefix(name))?;
        Ok(last.map(|generation| generation.number))
    }
}

/// A space sorts before all that a name may contain, so the texts sort as the generations do.
fn key_prefix(name: &Name) -> String {
    format!("{name} ")
}

/// Visits each slot of the names that start with `prefix`, in any order. Any other key among them is an error.
pub fn slots(
    store: &dyn Store,
    prefix: &str,
    progress: &Progress,
    mut visit: impl FnMut(ListedSlot) -> Result<()>,
) -> Result<()> {
    if !can_start_a_name(prefix) {
        return Ok(());
    }
    listing::for_each(store, &keys::names(prefix), progress, |object| {
        if keys::is_lease_setting(&object.key) {
            return Ok(());
        }
        visit(names::parse_slot(store, &object)?)
    })
}

/// Whether `prefix` is a name, or one more letter would make it one. This keeps prefixes such as "../" from the store.
fn can_start_a_name(prefix: &str) -> bool {
    format!("{prefix}x").parse::<Name>().is_ok() || prefix.parse::<Name>().is_ok()
}

/// Every live generation of the names that start with `prefix`.
pub fn live_generations(
    store: &dyn Store,
    prefix: &str,
    progress: &Progress,
) -> Result<Generations> {
    let mut live = Generations::new()?;
    slots(store, prefix, progress, |slot| {
        if slot.is_live {
            live.insert(&slot.generation, &slot.written)?;
        }
        Ok(())
    })?;
    Ok(live)
}

/// Reads the generations' manifests, and visits the outcomes in order. One that has been removed meanwhile is `None`.
pub fn read_manifests<V: Value>(
    store: &dyn Store,
    generations: &Table<GenerationRef, V>,
    progress: &Progress,
    mut visit: impl FnMut(&GenerationRef, Result<Option<Manifest>>) -> Result<()>,
) -> Result<()> {
    progress.count("reading manifests", generations.count()?);
    for batch in generations.batches() {
        let batch: Vec<GenerationRef> = batch?.into_iter().map(|(key, _)| key).collect();
        let read = |(): &mut (), position: usize| {
            let generation = &batch[position];
            let manifest = names::get(store, &generation.name, generation.number);
            Ok((generation, manifest))
        };
        parallel::stream(
            REQUEST_THREADS,
            batch.len(),
            read,
            |(generation, manifest)| {
                visit(generation, manifest)?;
                progress.advance(1)
            },
        )?;
    }
    Ok(())
}
