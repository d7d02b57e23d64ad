//! A record: one disk or one snapshot.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::image::Image;
use super::json::to_json;
use super::vm::Vm;
use crate::model::block::Block;
use crate::model::id::{LayerId, RecordId};
use crate::model::limits::MAX_DETAILS_BYTES;
use crate::model::shared_layers::SharedLayers;
use crate::model::units::{MAX_DURATION, timestamp};
use crate::{Code, Result};

/// Whether a record can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A stack of layers under a writable overlay.
    Disk,
    /// An immutable stack of layers.
    Snapshot,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disk => "disk",
            Self::Snapshot => "snapshot",
        })
    }
}

/// A disk or a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Its ID. A snapshot has the same one on every host.
    pub id: RecordId,
    /// Whether it is a disk or a snapshot.
    pub kind: Kind,
    /// The size that a guest sees.
    pub size_bytes: u64,
    /// When it was made, in RFC 3339 and UTC.
    pub created: String,
    /// The snapshot that it descends from, which may have been removed.
    pub parent: Option<RecordId>,
    /// Its layers, bottom first. A disk's last one is its overlay.
    pub layers: Vec<LayerId>,
    /// Which of those it has in common with other records.
    #[serde(default, skip_serializing_if = "SharedLayers::is_default")]
    pub shared_layers: SharedLayers,
    /// The VM that was suspended on it.
    pub vm: Option<Vm>,
    /// Its labels, expiry and container image.
    #[serde(flatten)]
    pub details: Details,
}

/// The parts of a record that describe it, and have no effect on its blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// The user's own keys and values.
    pub labels: BTreeMap<String, String>,
    /// When `gc` may remove it, in RFC 3339 and UTC.
    pub expires: Option<String>,
    /// The container image that it descends from.
    pub image: Option<Image>,
}

impl Details {
    /// Fails if the details would not fit in a manifest.
    pub fn check(&self) -> Result<()> {
        if to_json(self)?.len() > MAX_DETAILS_BYTES {
            let message = "its labels and its image's settings take more than 256 KiB; use fewer";
            return Err(Code::Usage.error(message));
        }
        Ok(())
    }
}

impl Record {
    /// A new record, with a new ID and the current time.
    pub fn new(
        kind: Kind,
        size_bytes: u64,
        parent: Option<RecordId>,
        layers: Vec<LayerId>,
    ) -> Self {
        Self {
            id: RecordId::random(),
            kind,
            size_bytes,
            created: timestamp(SystemTime::now()),
            parent,
            layers,
            shared_layers: SharedLayers::default(),
            vm: None,
            details: Details::default(),
        }
    }

    /// A new snapshot of all that lies below a disk's overlay. It has neither a VM nor details yet.
    pub fn snapshot_of_fixed_layers(&self) -> Self {
        let layers = self.fixed_layers().to_vec();
        Self {
            shared_layers: self.shared_layers,
            ..Self::new(Kind::Snapshot, self.size_bytes, self.parent, layers)
        }
    }

    /// Its time to live, counted from its creation.
    pub fn ttl(&self) -> Option<Duration> {
        let expiry = self.expiry()?;
        let created = self.creation_time()?;
        expiry.duration_since(created).ok()
    }

    /// Sets its time to live, counted from its creation. With `None`, it never expires.
    pub fn set_ttl(&mut self, ttl: Option<Duration>) {
        self.details.expires = None;
        if let Some(ttl) = ttl
            && let Some(created) = self.creation_time()
        {
            let expiry = created + ttl.min(MAX_DURATION);
            self.details.expires = Some(timestamp(expiry));
        }
    }

    /// Whether its time to live has passed.
    pub fn has_expired(&self) -> bool {
        self.expiry()
            .is_some_and(|expiry| expiry <= SystemTime::now())
    }

    fn creation_time(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(&self.created).ok()
    }

    fn expiry(&self) -> Option<SystemTime> {
        let expires = self.details.expires.as_ref()?;
        humantime::parse_rfc3339(expires).ok()
    }

    /// The layer that a disk writes. The record must be a disk.
    pub fn overlay(&self) -> LayerId {
        self.layers[self.layers.len() - 1]
    }

    /// The layers of its disk that never change, which are all but the overlay.
    pub fn fixed_layers(&self) -> &[LayerId] {
        match self.kind {
            Kind::Disk => &self.layers[..self.layers.len() - 1],
            Kind::Snapshot => &self.layers,
        }
    }

    /// Those of [`Self::fixed_layers`] that it has not inherited.
    pub fn own_layers(&self) -> &[LayerId] {
        self.fixed_layers()
            .get(self.shared_layers.inherited..)
            .unwrap_or_default()
    }

    /// The block after its last.
    pub fn end(&self) -> Block {
        Block::at_or_after(self.size_bytes)
    }
}
