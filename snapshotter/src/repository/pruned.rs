//! The record of a name's pruned tombstones, which lists their numbers as ranges.
//!
//! An empty slot is no evidence of a removal, so `gc` writes this before it deletes a tombstone, and never deletes it.
//! Two collections at once may drop each other's numbers. A host then takes such a generation for lost, and keeps its copy.

use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};

use crate::store::{Store, keys};

/// Only a generation that is still live splits a range, so this is room for over 20,000 of those.
const MAX_RECORD_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct RecordJson {
    #[serde(flatten)]
    format: JsonHeader,
    generations: Vec<Range<u64>>,
}

/// Whether any tombstone of the name may have been pruned.
pub fn has_any(store: &dyn Store, name: &Name) -> Result<bool> {
    let key = keys::pruned(name);
    let length = store
        .length(&key)
        .context(|| format!("cannot check {}", store.url_of(&key)))?;
    Ok(length.is_some())
}

/// The numbers that are known to have had a tombstone. A record that is damaged has none.
pub fn read(store: &dyn Store, name: &Name) -> Result<RangeSet<u64>> {
    let key = keys::pruned(name);
    match read_ranges(store, &key) {
        Ok(ranges) => Ok(ranges
            .into_iter()
            .filter(|range| !range.is_empty())
            .collect()),
        Err(error) if error.code == Code::Corrupt => Ok(RangeSet::new()),
        Err(error) => Err(error.within(format!("cannot read {}", store.url_of(&key)))),
    }
}

fn read_ranges(store: &dyn Store, key: &str) -> Result<Vec<Range<u64>>> {
    let Some(bytes) = store.get(key, MAX_RECORD_BYTES)? else {
        return Ok(Vec::new());
    };
    let json: RecordJson = format::PRUNED.parse_json(&bytes, "the record")?;
    Ok(json.generations)
}

/// Adds numbers to the name's record.
pub fn add(store: &dyn Store, name: &Name, numbers: impl Iterator<Item = u64>) -> Result<()> {
    let mut ranges = read(store, name)?;
    ranges.extend(numbers.map(|number| number..number + 1));
    let json = RecordJson {
        format: format::PRUNED.json_header(),
        generations: ranges.into_iter().collect(),
    };
    let bytes = serde_json::to_vec(&json).map_err(std::io::Error::from)?;

    let key = keys::pruned(name);
    store
        .put(&key, &bytes)
        .context(|| format!("cannot write {}", store.url_of(&key)))
}
