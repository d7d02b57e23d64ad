//! What a served disk and the root's fill daemon say to each other.
//!
//! A keeper connects to the daemon and sends [`Attach`], with one end of a datagram socket. Its workers have
//! the other end, on which they send [`Want`] and hear [`News`]. The socket outlives both the workers and the
//! daemon. Any datagram may be lost, since a worker asks again for as long as it waits.

use std::ops::Range;
use std::os::unix::net::UnixDatagram;

use rustix::net::{RecvFlags, SendFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::host::config::Prefetch;
use crate::model::id::{LayerId, RecordId};
use crate::model::part::Subject;

/// The most frames in one [`Want`].
pub const MAX_WANTED_FRAMES: usize = 64;
const MAX_DATAGRAM_BYTES: usize = 8192;

/// From a keeper: fill this disk's layers. When the stack changes, it connects again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attach {
    /// What to fill.
    pub filling: Filling,
    /// What to fetch before it is asked for.
    pub prefetch: Prefetch,
    /// The store to prefer, where several have a layer and none holds it for us.
    pub store: String,
    /// The mirror to use, in place of any that the layers came through.
    pub mirror: Option<String>,
}

/// The stack that a server reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Filling {
    /// That of this disk's record.
    Disk(RecordId),
    /// These layers, which may outlast any record, and whose hints to follow.
    Frozen(Vec<LayerId>, Option<Subject>),
}

/// From the daemon to a keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Farewell {
    /// The layers are all sealed.
    Complete,
}

/// From a worker: a guest waits for these frames, or soon will.
#[derive(Debug, Serialize, Deserialize)]
pub struct Want {
    /// The layer.
    pub layer: LayerId,
    /// Its frames.
    pub frames: Range<usize>,
}

/// From the daemon to a worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    /// A frame that it wanted has arrived.
    Arrived,
    /// One cannot be fetched at the moment, for this reason.
    Stuck(String),
}

/// Sends a datagram without waiting, and says whether there was room for it.
pub fn send(socket: &UnixDatagram, message: &impl Serialize) -> bool {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    serde_json::to_vec(message).is_ok_and(|bytes| rustix::net::send(socket, &bytes, flags).is_ok())
}

/// Some of the datagrams that are waiting. One that this release does not understand is skipped.
pub fn receive<T: DeserializeOwned>(socket: &UnixDatagram) -> impl Iterator<Item = T> {
    let mut bytes = [0; MAX_DATAGRAM_BYTES];
    let next = move || {
        let (length, _) = rustix::net::recv(socket, &mut bytes, RecvFlags::DONTWAIT).ok()?;
        Some(serde_json::from_slice(&bytes[..length]).ok())
    };
    std::iter::from_fn(next).take(256).flatten()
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
        assert_released::<Want>(&[
            r#"{"layer":"0123456789abcdef0123456789abcdef","frames":{"start":1,"end":2}}"#,
        ]);
        assert_released::<News>(&[r#""Arrived""#, r#"{"Stuck":"why"}"#]);
        assert_released::<Farewell>(&[r#""Complete""#]);
    }
}
