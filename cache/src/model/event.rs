//! What can happen on a host that an orchestrator may want to act on.

use serde::{Deserialize, Serialize};

use crate::model::name::Name;

/// The kind of an event. The names are part of the command line's contract, and `docs/events.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the manual explains each")]
pub enum EventCode {
    Attached,
    Detached,
    Stalled,
    Recovered,
    RequestFailed,
    WorkerReplaced,
    SnapshotTaken,
    Pushed,
    PushFailed,
    PushOverdue,
    Diverged,
    LeaseExpired,
    LeaseRegained,
    LeaseLost,
    Evicted,
    /// Nobody records this. A reader gets it in place of the events that the history no longer has.
    Missed,
    /// A code of a later release.
    #[serde(other)]
    Unknown,
}

impl EventCode {
    /// An event of this kind, which is about one disk.
    pub fn about(self, disk: &Name, message: impl Into<String>) -> Event {
        Event {
            disk: Some(disk.clone()),
            ..self.of_host(message)
        }
    }

    /// An event of this kind, which is about no disk.
    pub fn of_host(self, message: impl Into<String>) -> Event {
        Event {
            code: self,
            disk: None,
            message: message.into(),
            snapshot: None,
            generation: None,
        }
    }
}

/// Something that has happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Its kind.
    pub code: EventCode,
    /// The disk that it is about.
    pub disk: Option<Name>,
    /// The same for people, with any cause.
    pub message: String,
    /// The name of the snapshot that was taken or pushed.
    pub snapshot: Option<Name>,
    /// The generation of that name.
    pub generation: Option<u64>,
}

impl Event {
    /// This event, with the snapshot that it has made.
    #[must_use]
    pub fn with_snapshot(self, name: &Name, generation: Option<u64>) -> Self {
        Self {
            snapshot: Some(name.clone()),
            generation,
            ..self
        }
    }
}
