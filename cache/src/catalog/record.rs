//! The things that the catalog keeps.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::image::Image;
use super::vm::Vm;
use crate::model::block::Block;
use crate::model::id::{LayerId, RecordId};
use crate::model::limits::MAX_DETAILS_BYTES;
use crate::model::units::MAX_DURATION;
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
        f.write_str(if *self == Self::Disk {
            "disk"
        } else {
            "snapshot"
        })
    }
}

/// A disk or a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Its ID. A snapshot has the same one on every host.
    pub id: RecordId,
    /// Which of the two it is.
    pub kind: Kind,
    /// The size that a guest sees.
    pub size_bytes: u64,
    /// When it was made, in RFC 3339 and UTC.
    pub created: String,
    /// The snapshot that it continues, which may be gone.
    pub parent: Option<RecordId>,
    /// Its layers, bottom first. A disk's last one is its overlay.
    pub layers: Vec<LayerId>,
    /// The VM that was suspended on it.
    pub vm: Option<Vm>,
    /// What it was told when it was made.
    #[serde(flatten)]
    pub details: Details,
}

/// What a record is told when it is made.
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
    /// Fails if a manifest would have no room for them.
    pub fn check(&self) -> Result<()> {
        match super::json::to_json(self)?.len() {
            ..=MAX_DETAILS_BYTES => Ok(()),
            _ => Err(Code::Usage
                .error("its labels and its image's settings take more than 256 KiB; use fewer")),
        }
    }
}

/// A time as records hold it.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

impl Record {
    /// A record that is made now.
    pub fn new(
        kind: Kind,
        size_bytes: u64,
        parent: Option<RecordId>,
        layers: Vec<LayerId>,
    ) -> Self {
        let (id, created) = (RecordId::random(), timestamp(SystemTime::now()));
        Self {
            id,
            kind,
            size_bytes,
            created,
            parent,
            layers,
            vm: None,
            details: Details::default(),
        }
    }

    /// How long it was given to live.
    pub fn ttl(&self) -> Option<Duration> {
        self.expiry()?
            .duration_since(humantime::parse_rfc3339(&self.created).ok()?)
            .ok()
    }

    /// Gives it this long to live, counted from its creation.
    pub fn set_ttl(&mut self, ttl: Option<Duration>) {
        let created = humantime::parse_rfc3339(&self.created).ok();
        self.details.expires = created
            .zip(ttl)
            .map(|(created, ttl)| timestamp(created + ttl.min(MAX_DURATION)));
    }

    /// Whether its time is up.
    pub fn has_expired(&self) -> bool {
        self.expiry()
            .is_some_and(|expiry| expiry <= SystemTime::now())
    }

    fn expiry(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(self.details.expires.as_ref()?).ok()
    }

    /// The layer that a disk writes.
    pub fn overlay(&self) -> LayerId {
        self.layers[self.layers.len() - 1]
    }

    /// The layers of its disk that never change: all but any overlay.
    pub fn fixed_layers(&self) -> &[LayerId] {
        &self.layers[..self.layers.len() - usize::from(self.kind == Kind::Disk)]
    }

    /// The block after its last.
    pub fn end(&self) -> Block {
        Block::at_or_after(self.size_bytes)
    }
}
