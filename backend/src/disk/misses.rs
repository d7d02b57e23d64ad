//! Asks the fill daemon for the frames that have not arrived, and receives its answers.

use std::collections::HashSet;
use std::io;
use std::os::unix::net::UnixDatagram;

use snapblk_cache::ipc::fill_protocol::{self, FrameReply, FrameRequest, MAX_WANTED_FRAMES};
use snapblk_cache::layer::Arrivals;
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::id::LayerId;

/// Past this many remembered requests, frames are asked for more than once, which only costs time.
const MAX_REMEMBERED: usize = 4096;

/// A disk's link to the fill daemon. The default has no daemon, and so only checks for frames.
#[derive(Debug, Default)]
pub struct Misses {
    daemon: Option<UnixDatagram>,
    /// The layer and the number of each frame that was asked for lately.
    requested: HashSet<(LayerId, usize)>,
    daemon_error: Option<String>,
}

impl Misses {
    pub fn new(daemon: UnixDatagram) -> Self {
        Self {
            daemon: Some(daemon),
            ..Self::default()
        }
    }

    /// Whether the frames of `run` have all arrived. If not, asks for the first few missing ones.
    pub fn check_or_request(
        &mut self,
        layer: LayerId,
        arrivals: &Arrivals,
        run: Extent,
    ) -> io::Result<bool> {
        let missing = arrivals.missing(arrivals.frames.holding(run))?;
        if self.requested.len() >= MAX_REMEMBERED {
            self.forget_requests();
        }

        let mut has_all = true;
        let mut to_request = Vec::new();
        for frame in missing.take(MAX_WANTED_FRAMES) {
            has_all = false;
            let is_new = self.requested.insert((layer, frame));
            if is_new {
                to_request.push(frame);
            }
        }
        self.request(layer, &to_request);
        Ok(has_all)
    }

    /// Sends one message for each range of consecutive frames.
    fn request(&self, layer: LayerId, frames: &[usize]) {
        let Some(daemon) = &self.daemon else {
            return;
        };
        for consecutive in frames.chunk_by(|earlier, later| earlier + 1 == *later) {
            let first = consecutive[0];
            let request = FrameRequest {
                layer,
                frames: first..first + consecutive.len(),
            };
            // If the message is lost, the held request asks again when it retries.
            let _ = fill_protocol::send(daemon, &request);
        }
    }

    /// Lets each frame be asked for again, since a daemon may have died with the request.
    pub fn forget_requests(&mut self) {
        self.requested.clear();
    }

    /// Takes the daemon's messages, and says whether there were any.
    pub fn receive_replies(&mut self) -> bool {
        let Some(daemon) = &self.daemon else {
            return false;
        };
        let Some(latest) = fill_protocol::receive(daemon).last() else {
            return false;
        };
        self.daemon_error = match latest {
            FrameReply::Arrived => None,
            FrameReply::Stuck(reason) => Some(reason),
        };
        true
    }

    /// Why frames are not arriving, if the daemon has said.
    pub fn daemon_error(&self) -> Option<&str> {
        self.daemon_error.as_deref()
    }
}
