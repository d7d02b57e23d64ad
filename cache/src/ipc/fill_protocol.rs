//! The messages between a served disk and the root's fill daemon.
//!
//! A keeper connects to the daemon and sends [`Attach`], with one end of a datagram socket. The
//! keeper's workers have the other end, on which they send [`FrameRequest`] and receive
//! [`FrameReply`]. That socket outlives both the workers and the daemon. A lost datagram does no
//! harm, since a worker asks again for as long as it waits.

use std::ops::Range;
use std::os::unix::net::UnixDatagram;

use rustix::net::{RecvFlags, SendFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::host::config::Prefetch;
use crate::model::id::{LayerId, RecordId};
use crate::model::part::RecordPart;

/// The most frames in one [`FrameRequest`].
pub const MAX_WANTED_FRAMES: usize = 64;
const MAX_DATAGRAM_BYTES: usize = 8192;
/// The most datagrams that one [`receive`] reads, so that a busy sender cannot keep the reader
/// there.
const MAX_DATAGRAMS_AT_ONCE: usize = 256;

/// A keeper's request to fill a disk's layers. When the stack changes, the keeper connects again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attach {
    /// What to fill.
    pub filling: Filling,
    /// What to fetch before it is asked for.
    pub prefetch: Prefetch,
    /// The store to prefer, if several have a layer and we have a hold on it in none.
    pub store: String,
    /// The mirror to use, in place of any that the catalog has for the layers.
    pub mirror: Option<String>,
    /// Whether a VM is being resumed from these layers. While such a client is connected, the daemon
    /// does not start to fetch them whole. A daemon of the first release ignores this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_resuming: bool,
    /// Whether the frames that upper layers hide may stay in the store. A daemon of the first release
    /// fetches them all the same.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skips_hidden: bool,
}

/// The stack that a server reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Filling {
    /// The stack that this disk's record has.
    Disk(RecordId),
    /// A fixed list of layers, which may outlast any record, and the hints to follow for them.
    Frozen(Vec<LayerId>, Option<RecordPart>),
}

/// The daemon's last message to a keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum FillEnd {
    /// The layers are all sealed.
    Complete,
}

/// A worker's request for frames that a guest waits for, or soon will.
#[derive(Debug, Serialize, Deserialize)]
pub struct FrameRequest {
    /// The layer.
    pub layer: LayerId,
    /// Its frames.
    pub frames: Range<usize>,
}

/// The daemon's answer to a worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum FrameReply {
    /// A frame that the worker wanted has arrived.
    Arrived,
    /// A frame cannot be fetched at the moment, for this reason.
    Stuck(String),
}

/// Sends a datagram without waiting. Returns whether it was sent.
pub fn send(socket: &UnixDatagram, message: &impl Serialize) -> bool {
    let Ok(bytes) = serde_json::to_vec(message) else {
        return false;
    };
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::send(socket, &bytes, flags).is_ok()
}

/// Reads a batch of the datagrams that are waiting. One that this release does not understand is
/// skipped.
pub fn receive<T: DeserializeOwned>(socket: &UnixDatagram) -> impl Iterator<Item = T> {
    let mut buffer = [0; MAX_DATAGRAM_BYTES];
    let mut datagrams_left = MAX_DATAGRAMS_AT_ONCE;
    std::iter::from_fn(move || {
        while datagrams_left > 0 {
            datagrams_left -= 1;
            let (length, _) = rustix::net::recv(socket, &mut buffer, RecvFlags::DONTWAIT).ok()?;
            if let Ok(message) = serde_json::from_slice(&buffer[..length]) {
                return Some(message);
            }
        }
        None
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use snapblk_tests::messages::assert_released;

    #[test]
    fn a_server_of_the_first_release_can_still_use_this_daemon() {
        assert_released::<Attach>(&[
            r#"{"filling":{"Disk":"0123456789abcdef0123456789abcdef"},"prefetch":"all","store":"s3://b","mirror":null}"#,
            r#"{"filling":{"Frozen":[["0123456789abcdef0123456789abcdef"],["0123456789abcdef0123456789abcdef","memory"]]},
                "prefetch":"hints","store":"s3://b","mirror":""}"#,
        ]);
        assert_released::<FrameRequest>(&[
            r#"{"layer":"0123456789abcdef0123456789abcdef","frames":{"start":1,"end":2}}"#,
        ]);
        assert_released::<FrameReply>(&[r#""Arrived""#, r#"{"Stuck":"why"}"#]);
        assert_released::<FillEnd>(&[r#""Complete""#]);
    }
}
