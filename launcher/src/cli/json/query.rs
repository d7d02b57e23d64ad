//! The results of the commands that describe disks and snapshots.

use serde::Serialize;
use snapblk_cache::catalog::{self};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::Name;
use snapblk_cache::model::persistence::{self, PushState};
use snapblk_cache::space::safety::Stored;
use snapblk_snapshotter::jobs::Unreadable;

use super::cache::layer_state_name;
use super::record::Record;
use super::server::Server;
use crate::engine::commands::{diff, inspect, list};
use crate::engine::location;

/// The result of `ls`.
#[derive(Serialize)]
pub struct Listing {
    entries: Vec<Listed>,
    exclusive_bytes: u64,
    unsupported: Vec<String>,
    damaged: Vec<String>,
}

impl From<&list::Listing> for Listing {
    fn from(listing: &list::Listing) -> Self {
        Self {
            entries: listing.entries.iter().map(Listed::from).collect(),
            exclusive_bytes: listing.exclusive_bytes,
            unsupported: Vec::new(),
            damaged: Vec::new(),
        }
    }
}

/// What follows `entries` in the result of `ls --remote`.
#[derive(Serialize)]
pub struct ListingRemote {
    exclusive_bytes: Option<u64>,
    unsupported: Vec<String>,
    damaged: Vec<String>,
}

impl ListingRemote {
    pub fn new(unreadable: &Unreadable) -> Self {
        Self {
            exclusive_bytes: None,
            unsupported: unreadable.unsupported.clone(),
            damaged: unreadable.damaged.clone(),
        }
    }
}

#[derive(Serialize)]
pub struct Listed {
    #[serde(flatten)]
    record: Record,
    exclusive_bytes: Option<u64>,
    #[serde(flatten)]
    location: Location,
}

impl From<&list::Listed> for Listed {
    fn from(listed: &list::Listed) -> Self {
        Self {
            record: Record::from(&listed.entry),
            exclusive_bytes: listed.exclusive_bytes,
            location: Location::from(&listed.location),
        }
    }
}

/// The result of `inspect`.
#[derive(Serialize)]
pub struct Inspection {
    #[serde(flatten)]
    record: Record,
    exclusive_bytes: u64,
    #[serde(flatten)]
    location: Location,
    generations: Vec<Generation>,
    server: Option<Server>,
    stack: Vec<Layer>,
}

impl From<&inspect::Inspection> for Inspection {
    fn from(inspection: &inspect::Inspection) -> Self {
        Self {
            record: Record::from(&inspection.entry),
            exclusive_bytes: inspection.exclusive_bytes,
            location: Location::from(&inspection.location),
            generations: inspection
                .generations
                .iter()
                .map(Generation::from)
                .collect(),
            server: inspection.server.as_ref().map(Server::from),
            stack: inspection.stack.iter().map(Layer::from).collect(),
        }
    }
}

#[derive(Serialize)]
struct Generation {
    store: String,
    name: String,
    generation: u64,
}

impl From<&catalog::Generation> for Generation {
    fn from(generation: &catalog::Generation) -> Self {
        Self {
            store: generation.store.clone(),
            name: generation.name.clone(),
            generation: generation.generation,
        }
    }
}

#[derive(Serialize)]
struct Layer {
    id: LayerId,
    part: String,
    state: &'static str,
    allocated_bytes: u64,
    stored_bytes: Option<u64>,
    shared: bool,
}

impl From<&inspect::LayerReport> for Layer {
    fn from(layer: &inspect::LayerReport) -> Self {
        Self {
            id: layer.id,
            part: layer.part.to_string(),
            state: layer_state_name(layer.state),
            allocated_bytes: layer.allocated_bytes,
            stored_bytes: layer.stored_bytes,
            shared: layer.shared,
        }
    }
}

/// Where a record's data is.
#[derive(Serialize)]
struct Location {
    pushed: bool,
    stored: &'static str,
    resident_bytes: u64,
    missing_bytes: u64,
    resident_share: f64,
    pinned: bool,
    persistence: Option<Persistence>,
}

impl From<&location::Location> for Location {
    fn from(location: &location::Location) -> Self {
        Self {
            pushed: location.is_pushed(),
            stored: stored_name(location.stored),
            resident_bytes: location.residency.resident_bytes,
            missing_bytes: location.residency.missing_bytes,
            resident_share: location.residency.share(),
            pinned: location.pinned,
            persistence: location.persistence.as_ref().map(Persistence::from),
        }
    }
}

fn stored_name(stored: Stored) -> &'static str {
    match stored {
        Stored::Nowhere => "nowhere",
        Stored::InRoot => "in_root",
        Stored::Outside => "outside",
    }
}

#[derive(Serialize)]
struct Persistence {
    store: String,
    generation: u64,
    snapshot: Option<RecordId>,
    fingerprint: Option<String>,
    state: &'static str,
    saved_as: Option<Name>,
    keep: Option<u64>,
    every_ms: Option<u64>,
    ttl_ms: Option<u64>,
    trim: bool,
    lease_ms: Option<u64>,
}

impl From<&persistence::Persistence> for Persistence {
    fn from(persistence: &persistence::Persistence) -> Self {
        Self {
            store: persistence.store.clone(),
            generation: persistence.generation,
            snapshot: persistence.snapshot,
            fingerprint: persistence.fingerprint.clone(),
            state: state_name(persistence.shown_state()),
            saved_as: persistence.saved_as.clone(),
            keep: persistence.policy.keep,
            every_ms: persistence.policy.every_ms,
            ttl_ms: persistence.policy.ttl_ms,
            trim: persistence.policy.trim,
            lease_ms: persistence.lease.map(Length::milliseconds),
        }
    }
}

fn state_name(state: PushState) -> &'static str {
    match state {
        PushState::Clean => "clean",
        PushState::Owed => "owed",
        PushState::Diverged => "diverged",
    }
}

/// The result of `diff`.
#[derive(Serialize)]
pub struct Difference {
    from: Record,
    to: Record,
    changed_bytes: u64,
    extents: Vec<ChangedExtent>,
}

impl From<&diff::Difference> for Difference {
    fn from(difference: &diff::Difference) -> Self {
        Self {
            from: Record::from(&difference.from),
            to: Record::from(&difference.to),
            changed_bytes: difference.changed_bytes,
            extents: difference.extents.iter().map(ChangedExtent::from).collect(),
        }
    }
}

#[derive(Serialize)]
struct ChangedExtent {
    offset_bytes: u64,
    length_bytes: u64,
    zero: bool,
}

impl From<&diff::Changed> for ChangedExtent {
    fn from(extent: &diff::Changed) -> Self {
        Self {
            offset_bytes: extent.offset_bytes,
            length_bytes: extent.length_bytes,
            zero: extent.zero,
        }
    }
}
