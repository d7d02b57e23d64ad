//! Decides which frames to fetch next: those that a guest waits for, then the hinted ones, and then the rest that is needed of each
//! layer, which is called the bulk fetch.
//!
//! Each frame is fetched once, by one task. Background tasks are short, so a guest that wants a frame which one of
//! them has claimed waits little longer than for a request of its own.

mod progress;
mod shares;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use snapblk_cache::model::id::LayerId;

use self::progress::{FrameState, LayerProgress};
pub use self::shares::MISS_THREADS;

/// What the tasks of one lane may hold in buffers.
const LANE_BYTES: usize = 48 << 20;
/// For this long after a miss, the bulk fetch uses only a third of its streams.
const YIELD_AFTER_MISS: Duration = Duration::from_millis(500);

/// Which threads run a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Frames that a guest waits for.
    Miss,
    /// Hinted frames, and the bulk fetch.
    Background,
}

/// Why frames are fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Miss,
    Hint,
    Bulk,
}

impl Cause {
    fn lane(self) -> Lane {
        match self {
            Self::Miss => Lane::Miss,
            Self::Hint | Self::Bulk => Lane::Background,
        }
    }
}

/// Neighbouring frames, for one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    pub layer: LayerId,
    pub frames: Range<usize>,
    pub cause: Cause,
    buffer_bytes: usize,
    /// The position of its layer's store among the schedule's.
    store: usize,
}

/// What a thread of a lane should do.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Run(Task),
    /// Ask again when something has changed, or at this time.
    WaitUntil(Instant),
    /// Ask again when something has changed.
    Wait,
}

#[derive(Clone, Copy)]
struct QueuedFrame {
    layer: LayerId,
    frame: usize,
}

/// A layer's place in the bulk fetch. The layer that lacked the least goes first, so a VM's memory and the latest changes
/// arrive before a large base.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct QueuedLayer {
    absent_bytes: u64,
    layer: LayerId,
}

/// The misses on one store.
struct StoreMisses {
    url: String,
    wanted: VecDeque<QueuedFrame>,
    running_tasks: usize,
}

pub struct Schedule {
    layers: BTreeMap<LayerId, LayerProgress>,
    stores: Vec<StoreMisses>,
    hinted: VecDeque<QueuedFrame>,
    bulk_layers: BTreeSet<QueuedLayer>,

    running_hint_tasks: usize,
    running_bulk_tasks: usize,
    /// How many tasks the bulk fetch may run at once.
    bulk_streams: usize,
    /// What each lane's running tasks hold in buffers.
    buffer_bytes: [usize; 2],
    last_miss: Option<Instant>,

    /// The most stored bytes a second for the background lane.
    pub bandwidth: Option<u64>,
    /// When that limit lets the next background task start.
    paced_until: Option<Instant>,
}

impl Schedule {
    pub fn new(bulk_streams: usize) -> Self {
        Self {
            layers: BTreeMap::new(),
            stores: Vec::new(),
            hinted: VecDeque::new(),
            bulk_layers: BTreeSet::new(),
            running_hint_tasks: 0,
            running_bulk_tasks: 0,
            bulk_streams,
            buffer_bytes: [0; 2],
            last_miss: None,
            bandwidth: None,
            paced_until: None,
        }
    }

    /// Adds a layer whose frames have these stored lengths, of which some are missing.
    pub fn add(
        &mut self,
        id: LayerId,
        store_url: &str,
        frame_bytes: usize,
        stored_bytes: impl Iterator<Item = u32>,
        missing: impl Iterator<Item = usize>,
    ) {
        let store = self.position_of_store(store_url);
        let layer = LayerProgress::new(store, frame_bytes, stored_bytes, missing);
        self.layers.insert(id, layer);
    }

    fn position_of_store(&mut self, url: &str) -> usize {
        if let Some(position) = self.stores.iter().position(|store| store.url == url) {
            return position;
        }
        self.stores.push(StoreMisses {
            url: url.into(),
            wanted: VecDeque::new(),
            running_tasks: 0,
        });
        self.stores.len() - 1
    }

    pub fn remove(&mut self, id: LayerId) {
        self.layers.remove(&id);
        self.bulk_layers.retain(|queued| queued.layer != id);
    }

    /// Queues a frame that a guest waits for. Even a frame that we took to be here is looked at again.
    pub fn want(&mut self, id: LayerId, frame: usize, now: Instant) {
        use FrameState::{Here, Hinted, Missing};

        self.last_miss = Some(now);
        if let Some(layer) = self.layers.get_mut(&id)
            && matches!(layer.state(frame), Some(Missing | Hinted | Here))
        {
            layer.set_state(frame, FrameState::Wanted);
            let wanted = &mut self.stores[layer.store].wanted;
            wanted.push_back(QueuedFrame { layer: id, frame });
        }
    }

    /// Queues a frame that a guest will probably read soon.
    pub fn hint(&mut self, id: LayerId, frame: usize) {
        if let Some(layer) = self.layers.get_mut(&id)
            && layer.state(frame) == Some(FrameState::Missing)
        {
            layer.set_state(frame, FrameState::Hinted);
            self.hinted.push_back(QueuedFrame { layer: id, frame });
        }
    }

    /// Notes the frames that a bulk fetch of the layer is to bring. Returns whether it must then run again.
    pub fn need(&mut self, id: LayerId, frames: impl Iterator<Item = usize>) -> bool {
        self.layers
            .get_mut(&id)
            .is_some_and(|layer| layer.need(frames))
    }

    /// Learns which frames have been evicted, from those that are missing now. Returns whether any was needed.
    pub fn note_missing(&mut self, id: LayerId, frames: impl Iterator<Item = usize>) -> bool {
        self.layers
            .get_mut(&id)
            .is_some_and(|layer| layer.note_missing(frames))
    }

    /// The space that a layer's needed frames have still to take.
    pub fn incoming_bytes(&self, id: LayerId) -> u64 {
        self.layers
            .get(&id)
            .map_or(0, LayerProgress::incoming_bytes)
    }

    /// Adds a layer to the bulk fetch, or starts its bulk fetch again.
    pub fn fetch_needed(&mut self, id: LayerId) {
        if let Some(layer) = self.layers.get_mut(&id) {
            layer.start_bulk_fetch();
            self.bulk_layers.retain(|queued| queued.layer != id);
            self.bulk_layers.insert(QueuedLayer {
                absent_bytes: layer.absent_bytes(),
                layer: id,
            });
        }
    }

    /// How often a layer has failed since a frame of it last arrived.
    pub fn failures(&self, id: LayerId) -> u32 {
        self.layers.get(&id).map_or(0, |layer| layer.failures)
    }

    /// Whether the bulk fetch has more to bring of a layer, or the layer has frames that were asked for and have not arrived.
    pub fn is_busy_with(&self, id: LayerId) -> bool {
        let Some(layer) = self.layers.get(&id) else {
            return false;
        };
        (layer.is_in_bulk_fetch() && layer.absent_bytes() > 0) || layer.has_pending_frames()
    }

    /// Starts a lane's next task, if one may start now.
    pub fn take(&mut self, lane: Lane, now: Instant) -> Next {
        if self.buffer_bytes[lane as usize] >= LANE_BYTES {
            return Next::Wait;
        }
        match lane {
            Lane::Miss => self.take_miss(now),
            Lane::Background => self.take_background(now),
        }
    }

    fn take_miss(&mut self, now: Instant) -> Next {
        let all_running = self.stores.iter().map(|store| store.running_tasks).sum();
        for store in &mut self.stores {
            if shares::may_start(store.running_tasks, all_running)
                && let Some(wanted) = pop(&mut store.wanted, &self.layers, FrameState::Wanted)
            {
                return self.start_task(wanted, Cause::Miss, now);
            }
        }
        Next::Wait
    }

    fn take_background(&mut self, now: Instant) -> Next {
        if let Some(until) = self.paced_until
            && until > now
        {
            return Next::WaitUntil(until);
        }
        match pop(&mut self.hinted, &self.layers, FrameState::Hinted) {
            Some(hinted) => self.start_task(hinted, Cause::Hint, now),
            None => self.take_bulk(now),
        }
    }

    fn take_bulk(&mut self, now: Instant) -> Next {
        let yield_end = self.last_miss.map(|miss| miss + YIELD_AFTER_MISS);
        let yield_end = yield_end.filter(|&end| end > now);
        let streams = if self.running_hint_tasks > 0 {
            1
        } else if yield_end.is_some() {
            self.bulk_streams.div_ceil(3)
        } else {
            self.bulk_streams
        };
        if self.running_bulk_tasks >= streams {
            return yield_end.map_or(Next::Wait, Next::WaitUntil);
        }

        let mut first_pause_end: Option<Instant> = None;
        for queued in &self.bulk_layers {
            let Some(layer) = self.layers.get_mut(&queued.layer) else {
                continue;
            };
            if let Some(end) = layer.pause_end(now) {
                first_pause_end = Some(end.min(first_pause_end.unwrap_or(end)));
            } else if let Some(frame) = layer.advance_cursor() {
                let next = QueuedFrame {
                    layer: queued.layer,
                    frame,
                };
                return self.start_task(next, Cause::Bulk, now);
            }
        }
        first_pause_end.map_or(Next::Wait, Next::WaitUntil)
    }

    fn start_task(&mut self, around: QueuedFrame, cause: Cause, now: Instant) -> Next {
        let layer = self
            .layers
            .get_mut(&around.layer)
            .expect("the frame was just found in it");
        let claim = layer.claim_around(around.frame);
        // A thread holds one frame as it was stored, and one decompressed.
        let buffer_bytes = 2 * layer.frame_bytes;

        self.buffer_bytes[cause.lane() as usize] += buffer_bytes;
        match cause {
            Cause::Miss => self.stores[layer.store].running_tasks += 1,
            Cause::Hint => self.running_hint_tasks += 1,
            Cause::Bulk => self.running_bulk_tasks += 1,
        }
        if cause.lane() == Lane::Background
            && let Some(bandwidth @ 1..) = self.bandwidth
        {
            let seconds = claim.stored_bytes as f64 / bandwidth as f64;
            self.paced_until = Some(now + Duration::from_secs_f64(seconds));
        }

        Next::Run(Task {
            layer: around.layer,
            frames: claim.frames,
            cause,
            buffer_bytes,
            store: layer.store,
        })
    }

    pub fn arrived(&mut self, id: LayerId, frame: usize) {
        if let Some(layer) = self.layers.get_mut(&id) {
            layer.failures = 0;
            layer.set_state(frame, FrameState::Here);
        }
    }

    /// Ends a task. Those of its frames that did not arrive can be asked for again.
    pub fn finish(&mut self, task: &Task, now: Instant) {
        self.buffer_bytes[task.cause.lane() as usize] -= task.buffer_bytes;
        match task.cause {
            Cause::Miss => self.stores[task.store].running_tasks -= 1,
            Cause::Hint => self.running_hint_tasks -= 1,
            Cause::Bulk => self.running_bulk_tasks -= 1,
        }
        if let Some(layer) = self.layers.get_mut(&task.layer) {
            layer.release(&task.frames, now);
        }
    }
}

/// Takes the first frame from a queue that is still in the state that it was queued for.
fn pop(
    queue: &mut VecDeque<QueuedFrame>,
    layers: &BTreeMap<LayerId, LayerProgress>,
    state: FrameState,
) -> Option<QueuedFrame> {
    while let Some(queued) = queue.pop_front() {
        if let Some(layer) = layers.get(&queued.layer)
            && layer.state(queued.frame) == Some(state)
        {
            return Some(queued);
        }
    }
    None
}
