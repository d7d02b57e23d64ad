//! The messages between a root's heartbeat and the servers whose leases it renews.
//!
//! ```text
//! server                heartbeat
//!    │──── Join ───────────▶│
//!    │◀─── Call ────────────│  before each beat
//!    │──── Present ────────▶│  or else it is hung up on
//!    │◀─── Beat ────────────│  once the store has answered
//! ```
//!
//! A server reads its own clock on both sides of the beat, so no message has a time in it. A heartbeat outlives the
//! server that has started it, so either side may be of a later release.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::model::lease::{Length, Member};

/// A server's first message.
#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    /// The length of its lease.
    pub length: Length,
}

/// A server's answer to [`FromHeartbeat::Call`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Present;

/// A message to a server.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromHeartbeat {
    /// Asks whether the server still runs.
    Call,
    /// What has become of the beat that lists it.
    Beat(Result<Written>),
}

/// A beat that the store has taken.
#[derive(Debug, Serialize, Deserialize)]
pub struct Written {
    /// How it lists the server.
    pub member: Member,
    /// Whether another host says that it has taken the server's lease.
    pub is_contested: bool,
    /// What has gone wrong beside the beat itself.
    pub warning: Option<String>,
}
