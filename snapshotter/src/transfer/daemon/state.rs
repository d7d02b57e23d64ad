//! What the daemon's threads share.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Origin};
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::fill_protocol::{self, FrameReply};
use snapblk_cache::layer::{Fill, History};
use snapblk_cache::model::id::LayerId;

use super::gauge::Gauge;
use super::schedule::{Lane, Schedule};
use crate::store::Stores;
use crate::vhs::Index;

const NO_POISON: &str = "a panic ends the process";

pub struct Daemon {
    pub root: Root,
    pub stores: Stores,
    pub gauge: Gauge,
    /// For short reads only. The threads for upkeep and for room have connections of their own.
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
    /// Whether the cache has room for those frames.
    pub has_room: bool,
    /// Whether a reboot may lose frames that have arrived.
    pub has_unsynced_frames: bool,
}

/// A layer that is being filled: where it comes from, and where it goes. Threads use it without the state's lock.
pub struct Target {
    pub origin: Origin,
    pub index: Index,
    pub fill: Fill,
    pub history: History,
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
            gauge: Gauge::new(root.clone()),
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

    /// Those of the layers that are being filled which `is_selected` picks.
    pub fn targets(&self, is_selected: fn(&State, &LayerState) -> bool) -> Vec<Arc<Target>> {
        let state = self.state();
        let selected = state
            .layers
            .values()
            .filter(|layer| is_selected(&state, layer));
        selected.map(|layer| Arc::clone(&layer.target)).collect()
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

/// For a step that is tried again later.
pub fn log_failure<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::warn!("{error}")).ok()
}
