//! A name's lease in a store: the setting that makes the name leased, and the chain of epochs.
//!
//! [`snapblk_cache::model::lease`] says when an epoch may be written. Whoever writes one deletes those below it. The
//! highest is never deleted, so a host that has fallen behind may find its number free, but then sees a higher one.

use serde::{Deserialize, Serialize};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::lease::{Holder, Length, Sighting};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};

use super::listing;
use crate::store::{Store, keys};

const MAX_OBJECT_BYTES: u64 = 16 << 10;
/// How often the highest epoch may be replaced between our list and our read, before we give up.
const MAX_LOOKS: usize = 5;

/// It lies where the first release looks for the newest manifest. So that release refuses the name, and says why.
#[derive(Serialize, Deserialize)]
struct SettingJson {
    #[serde(flatten)]
    format: JsonHeader,
    lease_ms: Length,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct EpochJson {
    #[serde(flatten)]
    format: JsonHeader,
    holder: Option<Holder>,
}

/// The length of a name's lease, if the name is leased.
pub fn setting(store: &dyn Store, name: &Name) -> Result<Option<Length>> {
    let key = keys::lease_setting(name);
    let doing = || format!("cannot read {}", store.url_of(&key));
    let Some(bytes) = store.get(&key, MAX_OBJECT_BYTES).context(doing)? else {
        return Ok(None);
    };
    let json: SettingJson = format::LEASE
        .parse_json(&bytes, "the lease's setting")
        .context(doing)?;
    Ok(Some(json.lease_ms))
}

/// Makes a name leased, or changes the length of its later leases.
pub fn set_length(store: &dyn Store, name: &Name, length: Length) -> Result<()> {
    let mut json = SettingJson {
        format: format::LEASE.json_header(),
        lease_ms: length,
    };
    json.format.require(format::LEASES);
    let key = keys::lease_setting(name);
    store
        .put(&key, &format::to_json(&json))
        .context(|| format!("cannot write {}", store.url_of(&key)))
}

/// The highest epoch and its holder. The result has no beat.
pub fn look(store: &dyn Store, name: &Name) -> Result<Sighting> {
    for _ in 0..MAX_LOOKS {
        let Some(&epoch) = epochs(store, name)?.last() else {
            return Ok(Sighting::default());
        };
        if let Some(json) = read(store, name, epoch)? {
            return Ok(Sighting {
                epoch,
                holder: json.holder,
                beat: None,
            });
        }
    }
    Err(Code::Busy.error("its lease keeps changing hands; try again"))
}

/// Writes the epoch that follows `epoch`. Returns false if another host has come first. Without a holder, this
/// releases the lease.
pub fn follow(store: &dyn Store, name: &Name, epoch: u64, holder: Option<&Holder>) -> Result<bool> {
    let ours = EpochJson {
        format: format::LEASE.json_header(),
        holder: holder.cloned(),
    };
    let next = epoch + 1;
    let key = keys::lease(name, next);
    let doing = || format!("cannot write {}", store.url_of(&key));
    let created = store.create(&key, &format::to_json(&ours)).context(doing)?;
    // After a lost reply, our own write looks like someone else's. Reading it back tells them apart.
    if !created.allowed().context(doing)? && read(store, name, next)? != Some(ours) {
        return Ok(false);
    }

    let mut epochs = epochs(store, name)?;
    if epochs.pop() != Some(next) {
        return Ok(false);
    }
    for older in epochs {
        // One that stays only makes the list longer, until the next holder deletes it.
        let _ = store.delete(&keys::lease(name, older));
    }
    Ok(true)
}

/// The epochs that the store has, lowest first.
fn epochs(store: &dyn Store, name: &Name) -> Result<Vec<u64>> {
    listing::numbers(store, &keys::leases(name))
}

fn read(store: &dyn Store, name: &Name, epoch: u64) -> Result<Option<EpochJson>> {
    let key = keys::lease(name, epoch);
    let doing = || format!("cannot read {}", store.url_of(&key));
    let Some(bytes) = store.get(&key, MAX_OBJECT_BYTES).context(doing)? else {
        return Ok(None);
    };
    let json = format::LEASE.parse_json(&bytes, "the lease");
    json.context(doing).map(Some)
}
