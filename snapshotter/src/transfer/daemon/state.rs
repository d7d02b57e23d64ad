//! What the daemon's threads share.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Origin};
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::fill_protocol::{self, FrameReply};
use snapblk_cache::layer::Fill;
use snapblk_cache::model::id::LayerId;

use super::schedule::{Lane, Schedule};
use crate::store::Stores;
use crate::vhs::Index;

const NO_POISON: &str = "a panic ends the process";

pub struct Daemon {
    pub root: Root,
    pub stores: Stores,
    /// For short reads only. The upkeep has a connection of its own.
    catalog: Mutex<Catalog>,
    state: Mutex<State>,
    /// For each lane, signalled when it may have a task.
    has_work: [Condvar; 2],
}

pub struct State {
    /// The layers that are being filled.
    pub layers: BTreeMap<LayerId, LayerState>,
    pub schedule: Schedule,
    /// How many connected keepers use each layer. A layer that none uses is absent.
    pub users: HashMap<LayerId, usize>,
    /// How many VMs are being resumed from each layer. A layer with none is absent.
    pub resumes: HashMap<LayerId, usize>,
    /// How many keepers are connected.
    pub clients: usize,
}

pub struct LayerState {
    pub target: Arc<Target>,
    pub loaded_at: Instant,
    /// The workers that wait for each frame.
    pub waiters: HashMap<usize, Vec<Arc<UnixDatagram>>>,
    /// Whether some disk has asked for all the frames that it needs.
    pub wants_bulk_fetch: bool,
    /// Whether the frames of the last bulk fetch have been made durable.
    pub is_synced: bool,
    /// Whether the cache has room for those frames.
    pub has_room: bool,
}

/// A layer that is being filled: where it comes from, and where it goes. Threads use it without the state's lock.
pub struct Target {
    pub origin: Origin,
    pub index: Index,
    pub fill: Fill,
}

impl Target {
    pub fn id(&self) -> LayerId {
        self.origin.object.id
    }

    pub fn missing_bytes(&self) -> Result<u64> {
        Ok(self.fill.arrivals().missing_bytes()?)
    }
}

impl Daemon {
    /// `bulk_streams` is how many requests at a time may fetch frames that nobody has asked for.
    pub fn new(root: Root, bulk_streams: usize) -> Result<Self> {
        let state = State {
            layers: BTreeMap::new(),
            schedule: Schedule::new(bulk_streams),
            users: HashMap::new(),
            resumes: HashMap::new(),
            clients: 0,
        };
        Ok(Self {
            stores: Stores::new(root.clone(), None),
            catalog: Mutex::new(Catalog::open(&root)?),
            state: Mutex::new(state),
            has_work: Default::default(),
            root,
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(NO_POISON)
    }

    pub fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.catalog.lock().expect(NO_POISON)
    }

    /// Wakes one of a lane's threads. Each thread that finds a task wakes the next.
    pub fn wake(&self, lane: Lane) {
        self.has_work[lane as usize].notify_one();
    }

    /// Releases the state until the lane is woken, or the timeout has passed.
    pub fn wait<'a>(
        &self,
        lane: Lane,
        state: MutexGuard<'a, State>,
        timeout: Duration,
    ) -> MutexGuard<'a, State> {
        let woken = self.has_work[lane as usize].wait_timeout(state, timeout);
        let (state, _timed_out) = woken.expect(NO_POISON);
        state
    }
}

/// Sends a reply to a worker. It does not matter if that fails, since a worker asks again for as long as it waits.
pub fn notify(worker: &UnixDatagram, reply: &FrameReply) {
    fill_protocol::send(worker, reply);
}
