//! The keys of a store's objects.

use snapblk_cache::catalog::Part;
use snapblk_cache::layer::hints::RecordPart;
use snapblk_cache::model::id::{
    HeartbeatId, HoldId, ImportKey, LayerId, RecordId, looks_like_id, random_bits,
};
use snapblk_cache::model::limits::MAX_GENERATION;
use snapblk_cache::model::name::{Name, Reference};

pub const IDENTITY: &str = "store.json";
pub const LAYERS: &str = "layers/";
pub const MARKS: &str = "marks/";
pub const HOLDS: &str = "holds/";
pub const HINTS: &str = "hints/";
pub const POINTERS: &str = "ids/";
pub const LISTINGS: &str = "imports/";

/// A manifest's key has this number, less its generation.
const NUMBER_BASE: u64 = MAX_GENERATION + 1;

/// A key for a new copy of a layer. Each upload has its own, so a key never stands for other bytes.
pub fn new_layer(id: LayerId) -> String {
    format!("{}{:032x}.vhs", copies(id), random_bits())
}

/// The common prefix of all the copies of a layer.
pub fn copies(id: LayerId) -> String {
    format!("{LAYERS}{id}/")
}

/// Whether `key` is one that [`new_layer`] could give. Any other might lead out of the store.
pub fn is_layer(id: LayerId, key: &str) -> bool {
    key.strip_prefix(&copies(id))
        .and_then(|rest| rest.strip_suffix(".vhs"))
        .is_some_and(looks_like_id)
}

/// The common prefix of the manifests of all names that start with `prefix`.
pub fn names(prefix: &str) -> String {
    format!("names/{prefix}")
}

/// The common prefix of one name's manifests. No name contains `@`, so it matches no other name.
pub fn generations(name: &Name) -> String {
    format!("names/{name}@/")
}

/// Generations are numbered downwards, so that the newest is the first in a list of any length.
pub fn manifest(name: &Name, generation: u64) -> String {
    format!("{}{:010}.json", generations(name), NUMBER_BASE - generation)
}

/// The inverse of [`manifest`].
pub fn parse_manifest(key: &str) -> Option<(Name, u64)> {
    let stem = key.strip_prefix("names/")?.strip_suffix(".json")?;
    let (name, number) = stem.split_once("@/")?;
    let name = name.parse().ok()?;
    let generation = NUMBER_BASE.checked_sub(number.parse().ok()?)?;

    // A number can be spelt in many ways, and only ours counts.
    if !(1..=MAX_GENERATION).contains(&generation) || manifest(&name, generation) != key {
        return None;
    }
    Some((name, generation))
}

/// The setting that makes a name leased. It is listed before any of the name's manifests.
pub fn lease_setting(name: &Name) -> String {
    manifest(name, NUMBER_BASE)
}

/// Whether `key` is one that [`lease_setting`] could give.
pub fn is_lease_setting(key: &str) -> bool {
    let name = key
        .strip_prefix("names/")
        .and_then(|rest| rest.split_once('@'));
    let name = name.and_then(|(name, _)| name.parse().ok());
    name.is_some_and(|name| lease_setting(&name) == key)
}

/// The common prefix of the epochs of a name's lease.
pub fn leases(name: &Name) -> String {
    format!("leases/names/{name}@/")
}

pub fn lease(name: &Name, epoch: u64) -> String {
    format!("{}{epoch}.json", leases(name))
}

/// The common prefix of a heartbeat's beats and notices.
pub fn heartbeat(id: HeartbeatId) -> String {
    format!("leases/hosts/{id}/")
}

pub fn beat(id: HeartbeatId, number: u64) -> String {
    format!("{}{number}.json", heartbeat(id))
}

/// The number of an epoch or a beat that has this prefix. There is always room for higher ones.
pub fn parse_number(prefix: &str, key: &str) -> Option<u64> {
    let digits = key.strip_prefix(prefix)?.strip_suffix(".json")?;
    let number: u64 = digits.parse().ok()?;
    (number.to_string() == digits && number < u64::MAX / 2).then_some(number)
}

/// An empty object, which tells a member of a heartbeat that its lease has been taken.
pub fn notice(id: HeartbeatId, member: u64) -> String {
    format!("{}taken-{member}.json", heartbeat(id))
}

/// The member that a notice is for.
pub fn parse_notice(id: HeartbeatId, key: &str) -> Option<u64> {
    parse_number(&format!("{}taken-", heartbeat(id)), key)
}

/// The marker of a name's last resume.
pub fn resume(name: &Name) -> String {
    format!("resumes/{name}@.json")
}

/// The record of those numbers of a name whose tombstones `gc` has deleted.
pub fn pruned(name: &Name) -> String {
    format!("pruned/{name}@.json")
}

/// The common prefix of the pointers from a snapshot's ID to its generations.
pub fn pointers(id: RecordId) -> String {
    format!("ids/{id}/")
}

/// An empty object whose key leads from a snapshot's ID to one of its manifests.
pub fn pointer(id: RecordId, name: &Name, generation: u64) -> String {
    format!("{}{name}@{generation}", pointers(id))
}

/// The name and the generation that a pointer leads to.
pub fn parse_pointer(key: &str) -> Option<(Name, u64)> {
    let (id, place) = key.strip_prefix(POINTERS)?.split_once('/')?;
    let Ok(Reference::Generation(name, generation)) = place.parse() else {
        return None;
    };
    (pointer(id.parse().ok()?, &name, generation) == key).then_some((name, generation))
}

/// The layer of which `key` is a copy.
pub fn parse_layer(key: &str) -> Option<LayerId> {
    let (id, _copy) = key.strip_prefix(LAYERS)?.split_once('/')?;
    let id = id.parse().ok()?;
    is_layer(id, key).then_some(id)
}

/// The mark that `gc` puts on a layer's object before it may delete the object.
pub fn mark(object: &str) -> String {
    object.replacen(LAYERS, MARKS, 1)
}

/// The inverse of [`mark`].
pub fn parse_mark(key: &str) -> Option<String> {
    let object = format!("{LAYERS}{}", key.strip_prefix(MARKS)?);
    parse_layer(&object).is_some().then_some(object)
}

/// The list of layers that one host relies on, whose objects `gc` must keep.
pub fn hold(id: HoldId) -> String {
    format!("{HOLDS}{id}.json")
}

/// The inverse of [`hold`].
pub fn parse_hold(key: &str) -> Option<HoldId> {
    key.strip_prefix(HOLDS)?.strip_suffix(".json")?.parse().ok()
}

/// The order in which a snapshot's blocks were first read, which guides prefetching.
pub fn hints(record_part: RecordPart) -> String {
    format!("{HINTS}{record_part}")
}

/// The snapshot whose hints have this key.
pub fn parse_hints(key: &str) -> Option<RecordId> {
    let id = key.strip_prefix(HINTS)?.split('.').next()?.parse().ok()?;
    Part::ALL
        .into_iter()
        .any(|part| hints(RecordPart(id, part)) == key)
        .then_some(id)
}

/// The common prefix of the listings of one step of an import.
pub fn listings(step: ImportKey) -> String {
    format!("{LISTINGS}{step}/")
}

/// The listing with which a step of an import has made this layer.
pub fn listing(step: ImportKey, layer: LayerId) -> String {
    format!("{}{layer}", listings(step))
}

/// The layer that the listing with this key describes.
pub fn parse_listing(key: &str) -> Option<LayerId> {
    let (step, layer) = key.strip_prefix(LISTINGS)?.split_once('/')?;
    step.parse::<ImportKey>().ok()?;
    layer.parse().ok()
}

/// Whether snapblk writes objects into this folder, which is given without its last slash.
pub fn is_own_folder(folder: &str) -> bool {
    match folder.split_once('/') {
        None => ["", "holds", "hints", "pruned", "resumes"].contains(&folder),
        Some(("layers" | "marks" | "imports", id)) => looks_like_id(id),
        Some(("ids", rest)) => rest.split('/').next().is_some_and(looks_like_id),
        Some(("names", rest)) => is_folder_of_name(rest),
        Some(("leases", rest)) => match rest.split_once('/') {
            Some(("names", rest)) => is_folder_of_name(rest),
            Some(("hosts", id)) => looks_like_id(id),
            _ => false,
        },
        Some(("pruned" | "resumes", rest)) => format!("{rest}/x").parse::<Name>().is_ok(),
        Some(_) => false,
    }
}

fn is_folder_of_name(folder: &str) -> bool {
    folder
        .strip_suffix('@')
        .is_some_and(|name| name.parse::<Name>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_generation_sorts_first_and_keys_parse_back() {
        let name: Name = "team/web".parse().unwrap();
        assert_eq!(manifest(&name, 1), "names/team/web@/9999999998.json");
        assert!(manifest(&name, 10) < manifest(&name, 9));
        assert_eq!(parse_manifest(&manifest(&name, 10)), Some((name, 10)));
        let setting = lease_setting(&"team/web".parse().unwrap());
        assert_eq!(setting, "names/team/web@/0000000000.json");
        assert!(is_lease_setting(&setting) && parse_manifest(&setting).is_none());
        assert_eq!(parse_manifest("names/a@/+999999998.json"), None);
    }

    #[test]
    fn a_layer_key_cannot_lead_elsewhere() {
        let id = LayerId::random();
        assert!(is_layer(id, &new_layer(id)));
        assert!(!is_layer(id, &new_layer(LayerId::random())));
        assert!(!is_layer(
            id,
            &format!("layers/{id}/../../../etc/passwd.vhs")
        ));
    }
}
