//! The beats by which one process renews all the leases of a root.
//!
//! Each beat has a key of its own, so a write that arrives late cannot hide a newer one. Beside the beats, a host that
//! takes a lease without waiting leaves a *notice* for its member.

use serde::{Deserialize, Serialize};
use snapblk_cache::model::format::{self, JsonHeader};
use snapblk_cache::model::id::{HeartbeatId, StoreId};
use snapblk_cache::model::lease::{Member, SeenBeat};
use snapblk_cache::{Code, Context, Error, Result};

use super::{listing, store_id};
use crate::parallel;
use crate::store::{Store, keys};

/// This is room for over 50,000 members.
const MAX_BEAT_BYTES: u64 = 1 << 20;
/// How many beats stay. A list that runs beside a beat then still shows one.
const KEPT_BEATS: u64 = 2;

#[derive(Serialize, Deserialize)]
struct BeatJson {
    #[serde(flatten)]
    format: JsonHeader,
    members: Vec<u64>,
}

/// One beat, which is yet to be written.
#[derive(Clone, Debug)]
pub struct Beat {
    /// Its heartbeat.
    pub heartbeat: HeartbeatId,
    /// Greater than that of any earlier beat, written or not.
    pub number: u64,
    /// The members that it renews.
    pub members: Vec<u64>,
    /// The ID that the store must have.
    pub store_id: Option<StoreId>,
}

/// What the writer of a beat has found.
#[derive(Debug)]
pub struct Findings {
    /// The members that have a notice.
    pub contested: Vec<u64>,
    /// Why an old beat has stayed.
    pub delete_error: Option<Error>,
}

impl Beat {
    /// Writes the beat, reads the notices, and deletes what is of no more use.
    pub fn write(&self, store: &dyn Store) -> Result<Findings> {
        // A beat in an empty mount point would renew nothing, so the ID is checked on both sides of it.
        self.confirm_store(store)?;
        let json = BeatJson {
            format: format::HEARTBEAT.json_header(),
            members: self.members.clone(),
        };
        let key = keys::beat(self.heartbeat, self.number);
        store
            .put(&key, &format::to_json(&json))
            .context(|| format!("cannot write {}", store.url_of(&key)))?;
        let prefix = keys::heartbeat(self.heartbeat);
        let (confirmed, listed) = parallel::join(
            || self.confirm_store(store),
            || listing::all(store, &prefix),
        );
        confirmed?;

        let mut findings = Findings {
            contested: Vec::new(),
            delete_error: None,
        };
        for object in listed? {
            let notice = keys::parse_notice(self.heartbeat, &object.key);
            if let Some(member) = notice.filter(|member| self.members.contains(member)) {
                findings.contested.push(member);
                continue;
            }
            let beat = keys::parse_number(&prefix, &object.key);
            let is_old = beat.is_some_and(|number| number + KEPT_BEATS <= self.number);
            if (is_old || notice.is_some()) && findings.delete_error.is_none() {
                let doing = || format!("cannot delete {}", store.url_of(&object.key));
                findings.delete_error = store.delete(&object.key).context(doing).err();
            }
        }
        Ok(findings)
    }

    fn confirm_store(&self, store: &dyn Store) -> Result<()> {
        store.check_exists()?;
        if store_id::read(store)? != self.store_id {
            let url = &store.address().url;
            let message =
                format!("{url} is not the store that has the lease; check that it is mounted");
            return Err(Code::Unavailable.error(message));
        }
        Ok(())
    }
}

/// The newest beat of a member's heartbeat, if the store has any.
pub fn newest(store: &dyn Store, member: Member) -> Result<Option<SeenBeat>> {
    let mut missing = None;
    loop {
        let Some(number) = listing::numbers(store, &keys::heartbeat(member.heartbeat))?.pop()
        else {
            return Ok(None);
        };
        let key = keys::beat(member.heartbeat, number);
        let doing = || format!("cannot read {}", store.url_of(&key));
        if missing == Some(number) {
            return Err(Code::Unavailable.error("the store lists it, but does not give it"))
                .context(doing);
        }

        let Some(bytes) = store.get(&key, MAX_BEAT_BYTES).context(doing)? else {
            missing = Some(number);
            continue;
        };
        let json: BeatJson = format::HEARTBEAT
            .parse_json(&bytes, "the beat")
            .context(doing)?;
        return Ok(Some(SeenBeat {
            number,
            lists_holder: json.members.contains(&member.number),
        }));
    }
}

/// Tells a member, if it still lives, that its lease has been taken.
pub fn leave_notice(store: &dyn Store, member: Member) -> Result<()> {
    let key = keys::notice(member.heartbeat, member.number);
    store
        .put(&key, &[])
        .context(|| format!("cannot write {}", store.url_of(&key)))
}

/// Deletes the beats and the notices of a heartbeat that will never beat again.
pub fn delete(store: &dyn Store, heartbeat: HeartbeatId) -> Result<()> {
    let prefix = keys::heartbeat(heartbeat);
    for object in listing::all(store, &prefix)? {
        let is_beat = keys::parse_number(&prefix, &object.key).is_some();
        if is_beat || keys::parse_notice(heartbeat, &object.key).is_some() {
            store.delete(&object.key)?;
        }
    }
    Ok(())
}
