//! Asks the fill daemon for the frames that have not arrived, and hears what came of it.

use std::collections::HashSet;
use std::io;
use std::os::unix::net::UnixDatagram;

use snapblk_cache::ipc::fill_protocol::{self, MAX_WANTED_FRAMES, News, Want};
use snapblk_cache::layer::Arrivals;
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::id::LayerId;

/// Past this many, frames are asked for more than once, which only costs time.
const MAX_REMEMBERED: usize = 4096;

#[derive(Debug, Default)]
pub struct Misses {
    daemon: Option<UnixDatagram>,
    asked: HashSet<(LayerId, usize)>,
    trouble: Option<String>,
}

impl Misses {
    pub fn to(daemon: UnixDatagram) -> Self {
        Self {
            daemon: Some(daemon),
            ..Self::default()
        }
    }

    /// Whether the frames of `run` have all arrived. If not, asks for the first few of the others.
    pub fn has_or_ask(
        &mut self,
        layer: LayerId,
        arrivals: &Arrivals,
        run: Extent,
    ) -> io::Result<bool> {
        let mut missing = arrivals
            .missing(arrivals.frames.holding(run))?
            .take(MAX_WANTED_FRAMES)
            .peekable();
        let has_all = missing.peek().is_none();
        if self.asked.len() >= MAX_REMEMBERED {
            self.forget();
        }
        let new: Vec<usize> = missing
            .filter(|&frame| self.asked.insert((layer, frame)))
            .collect();
        for neighbours in new.chunk_by(|earlier, later| earlier + 1 == *later) {
            let want = Want {
                layer,
                frames: neighbours[0]..neighbours[0] + neighbours.len(),
            };
            self.daemon
                .iter()
                .for_each(|daemon| _ = fill_protocol::send(daemon, &want));
        }
        Ok(has_all)
    }

    /// Lets each frame be asked for again, since a daemon may have died with the request.
    pub fn forget(&mut self) {
        self.asked.clear();
    }

    /// Takes the daemon's news, and says whether there was any.
    pub fn hear(&mut self) -> bool {
        let Some(last) = self.daemon.iter().flat_map(fill_protocol::receive).last() else {
            return false;
        };
        self.trouble = match last {
            News::Arrived => None,
            News::Stuck(reason) => Some(reason),
        };
        true
    }

    /// Why frames are not arriving, if the daemon has said.
    pub fn trouble(&self) -> Option<&str> {
        self.trouble.as_deref()
    }
}
