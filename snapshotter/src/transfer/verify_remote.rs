//! `verify --remote`: reads all of a generation from its store, and checks it against its hashes.

use snapblk_cache::catalog::{Origin, StoreAddress};
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Error, Result};

use super::damage::{self, KnownTo};
use super::verify::{Verdict, Verified, VerifiedLayer};
use super::work::Work;
use super::{identity, origins};
use crate::repository::names;
use crate::store::Store;

/// Checks a generation in the store itself, and not in a mirror.
///
/// Each damaged object is recorded, so that the next push repairs it.
pub fn verify_remote(work: &Work<'_>, reference: &Reference) -> Result<Verified> {
    let address = StoreAddress {
        url: work.store_url.clone(),
        ..StoreAddress::default()
    };
    let store = &*work.stores.without_mirror(&address)?;
    let found = identity::confirm_during(&work.catalog, store, || names::find(store, reference))?;

    let mut stack = Vec::new();
    let mut errors = Vec::new();
    for object in found.manifest.layers() {
        let origin = origins::in_store(store, object);
        if let Some(damage) = damage::find_in_any_frame(store, object, work.progress)? {
            errors.push(record_damage(work, store, &origin, &damage)?);
            continue;
        }

        let was_thought_damaged = !work.catalog.damaged_origins(object.id)?.is_empty();
        if was_thought_damaged {
            work.catalog.edit(|edit| edit.note_sound(&origin))?;
        }
        stack.push(VerifiedLayer {
            id: object.id,
            verdict: Verdict::Matches,
        });
    }

    if let Some(first) = errors.first() {
        let messages: Vec<&str> = errors.iter().map(|error| error.message.as_str()).collect();
        return Err(first.code.error(messages.join("; ")));
    }
    Ok(Verified {
        entry: found.manifest.entry(),
        stack,
    })
}

/// Records the damage, and returns it with its remedy.
///
/// Credentials that cannot write are enough to verify, but then no other host hears of the damage.
fn record_damage(
    work: &Work<'_>,
    store: &dyn Store,
    origin: &Origin,
    error: &Error,
) -> Result<Error> {
    let remedy = match damage::record(&work.catalog, store, origin)? {
        KnownTo::AllHosts => "a push from any host that has the layer repairs it".into(),
        KnownTo::ThisHostOnly(failure) => format!(
            "it could not be marked as damaged ({failure}), so only a push from this host repairs it, and only if \
             this host has the layer; otherwise run this again on one that does"
        ),
    };
    Ok(error.code.error(format!("{error}; {remedy}")))
}
