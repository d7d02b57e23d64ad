//! Finds out for `doctor` whether a store answers each kind of request as snapblk needs it to.
//!
//! It writes holds that name no layer, since those are the only objects that every host may delete.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::config::Config;
use snapblk_cache::model::id::{HoldId, LayerId};
use snapblk_cache::{Code, Context, Result};

use super::hold::{self, PendingHold};
use super::identity;
use super::work::Work;
use crate::repository::{holds, listing};
use crate::store::{Listed, Peeked, Store, keys};

/// How many holds are written. A store that does not sort lists this many random keys in order once in 720 times.
const PROBE_HOLDS: usize = 6;

/// What a store that can be read does with writes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Probed {
    /// It accepts them.
    Writable {
        /// Whether it refuses to create an object that exists.
        honours_conditions: bool,
        /// Whether the settings let us push to it even if it does not.
        may_overwrite: bool,
        /// Whether it lists keys in order.
        sorts_lists: bool,
        /// What has gone wrong with the other kinds of request.
        faults: Vec<String>,
        /// Why it refuses a large layer, if it does. A host that only restores needs none.
        upload_fault: Option<String>,
    },
    /// It refuses them all, with this message.
    ReadOnly(String),
}

/// Tests the command's store. Fails if it cannot even be listed.
pub fn probe(work: &Work<'_>) -> Result<Probed> {
    let store = &*work.store()?;
    let catalog = &work.catalog;
    identity::confirm_during(catalog, store, || {
        listing::first(store, keys::HOLDS, 1)?;
        try_missing_key(store)
    })?;

    let mut written = Vec::new();
    let probed = probe_writes(catalog, store, &mut written);
    for hold in written {
        hold.release(catalog, store);
    }
    probed
}

/// Adds each hold to `written`, so that the caller can release them even after a failure.
fn probe_writes(
    catalog: &Catalog,
    store: &dyn Store,
    written: &mut Vec<PendingHold>,
) -> Result<Probed> {
    for _ in 0..PROBE_HOLDS {
        match hold::write(catalog, store, Vec::new())? {
            Ok(hold) => written.push(hold),
            Err(denied) if denied.reason.code == Code::Unavailable => {
                return Ok(Probed::ReadOnly(denied.reason.message));
            }
            // It is full, or lacks a feature.
            Err(denied) => return Err(denied.reason),
        }
    }

    let honours_conditions = written[0].store_honours_conditions(store)?;
    let settings = Config::load(catalog.root())?.settings_of(&store.address().url);
    let listed = listing::all(store, keys::HOLDS)?;
    let id = written[0].id();
    let trials = [
        try_list(&listed, written),
        try_reads(store, &keys::hold(id)),
        try_delete(store, id),
    ];
    let faults = trials.into_iter().filter_map(Result::err);
    Ok(Probed::Writable {
        faults: faults.map(|fault| fault.message).collect(),
        upload_fault: try_large_upload(store).err().map(|fault| fault.message),
        honours_conditions,
        may_overwrite: settings.allow_overwrites,
        sorts_lists: listed.is_sorted_by_key(|object| &object.key),
    })
}

/// A store that denies access to a key which it lacks cannot tell us that a name or a mark is absent.
fn try_missing_key(store: &dyn Store) -> Result<()> {
    let key = keys::hold(HoldId::random());
    let doing = || "the store must answer 404 for a key that it lacks, which takes s3:ListBucket";
    store.get(&key, 0).context(doing)?;
    store.length(&key).context(doing)?;
    Ok(())
}

fn try_list(listed: &[Listed], written: &[PendingHold]) -> Result<()> {
    for hold in written {
        let key = keys::hold(hold.id());
        if listed.iter().all(|object| object.key != key) {
            return Err(Code::Unsupported.error("a list lacks an object that was just written"));
        }
    }
    Ok(())
}

/// Reads an object whole and in part, and writes it again.
fn try_reads(store: &dyn Store, key: &str) -> Result<()> {
    let wrong = |what| Code::Unsupported.error(what);
    let whole = store.get(key, holds::MAX_HOLD_BYTES);
    let Some(whole) = whole.context(|| "cannot read an object")? else {
        return Err(wrong("an object that was just written is missing"));
    };
    let range = store.peek(key, 1..3);
    match range.context(|| "cannot read a range of an object")? {
        Peeked::Bytes(bytes) if whole.get(1..3) == Some(&bytes) => {}
        _ => return Err(wrong("a range of an object has the wrong bytes")),
    }
    store
        .put(key, &whole)
        .context(|| "cannot overwrite an object")
}

fn try_delete(store: &dyn Store, id: HoldId) -> Result<()> {
    holds::delete(store, id)?;
    if holds::exists(store, id)? {
        return Err(Code::Unsupported.error("an object that was just deleted is still there"));
    }
    Ok(())
}

fn try_large_upload(store: &dyn Store) -> Result<()> {
    store
        .try_upload(&keys::new_layer(LayerId::random()))
        .context(|| "cannot upload a large layer")
}
