//! Decides which frames to fetch next: those that a guest waits for, then the hinted ones, then the rest.
//!
//! Each frame is fetched once, by one task. Background tasks are short, so a guest that wants a frame which one of
//! them has claimed waits little longer than for a request of its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use snapblk_cache::model::id::LayerId;

/// A task grows to this stored length, which takes a third of a round trip to arrive.
const TASK_BYTES: u64 = 1 << 20;
/// And to this many frames, which take a few milliseconds to decompress.
const TASK_FRAMES: usize = 12;
/// What the tasks of one lane may hold in buffers.
const LANE_BYTES: usize = 48 << 20;
/// For this long after a miss, the rest is fetched on a third of its streams. Beside hints, it has only one.
const RECENT: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Which threads run a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Miss,
    Background,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Missing,
    Hinted,
    Wanted,
    Claimed,
    Here,
}

/// Neighbouring frames, for one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    pub layer: LayerId,
    pub frames: Range<usize>,
    lane: Lane,
    /// What its frames were before it claimed them.
    cause: State,
    buffer_bytes: usize,
}

struct Layer {
    /// Each frame's state and stored length.
    frames: Vec<(State, u32)>,
    frame_bytes: usize,
    /// Where the search for the rest goes on, if the rest is to be fetched.
    cursor: Option<usize>,
    /// Failures since the last arrival, and when the background may try again.
    failures: u32,
    paused_until: Option<Instant>,
}

pub struct Schedule {
    layers: BTreeMap<LayerId, Layer>,
    wanted: VecDeque<(LayerId, usize)>,
    hinted: VecDeque<(LayerId, usize)>,
    /// The layers whose rest is to be fetched, by the stored bytes that they lacked. The least goes first, so a VM's
    /// memory and the latest changes arrive before a large base.
    rest: BTreeSet<(u64, LayerId)>,
    hinted_tasks: usize,
    /// How many tasks fetch the rest, and how many may.
    rest_tasks: usize,
    rest_streams: usize,
    buffer_bytes: [usize; 2],
    last_miss: Option<Instant>,
    /// The most stored bytes a second for the background, and when its next task may start.
    pub bandwidth: Option<u64>,
    paced_until: Option<Instant>,
}

impl Schedule {
    pub fn new(rest_streams: usize) -> Self {
        Self {
            layers: BTreeMap::new(),
            wanted: VecDeque::new(),
            hinted: VecDeque::new(),
            rest: BTreeSet::new(),
            hinted_tasks: 0,
            rest_tasks: 0,
            rest_streams,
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
        frame_bytes: usize,
        stored: impl Iterator<Item = u32>,
        missing: impl Iterator<Item = usize>,
    ) {
        let mut frames: Vec<_> = stored.map(|bytes| (State::Here, bytes)).collect();
        missing.for_each(|frame| frames[frame].0 = State::Missing);
        self.layers.insert(
            id,
            Layer {
                frames,
                frame_bytes,
                cursor: None,
                failures: 0,
                paused_until: None,
            },
        );
    }

    pub fn remove(&mut self, id: LayerId) {
        self.layers.remove(&id);
        self.rest.retain(|&(_, other)| other != id);
    }

    /// A guest waits for a frame. Even one that we took to be here is looked at again.
    pub fn want(&mut self, id: LayerId, frame: usize, now: Instant) {
        self.last_miss = Some(now);
        if let Some((state @ (State::Missing | State::Hinted | State::Here), _)) =
            self.frame(id, frame)
        {
            *state = State::Wanted;
            self.wanted.push_back((id, frame));
        }
    }

    pub fn hint(&mut self, id: LayerId, frame: usize) {
        if let Some((state @ State::Missing, _)) = self.frame(id, frame) {
            *state = State::Hinted;
            self.hinted.push_back((id, frame));
        }
    }

    /// Has all of a layer fetched in the end.
    pub fn fetch_rest(&mut self, id: LayerId) {
        if let Some(layer) = self
            .layers
            .get_mut(&id)
            .filter(|layer| layer.cursor.is_none())
        {
            layer.cursor = Some(0);
            let missing = layer.frames.iter().filter(|frame| frame.0 != State::Here);
            self.rest
                .insert((missing.map(|frame| u64::from(frame.1)).sum(), id));
        }
    }

    /// How often a layer has failed since a frame of it last arrived.
    pub fn failures(&self, id: LayerId) -> u32 {
        self.layers.get(&id).map_or(0, |layer| layer.failures)
    }

    /// Whether a layer has frames that were asked for and have not arrived.
    pub fn is_busy_with(&self, id: LayerId) -> bool {
        let is_due = |frame: &(State, u32)| !matches!(frame.0, State::Missing | State::Here);
        self.layers
            .get(&id)
            .is_some_and(|layer| layer.cursor.is_some() || layer.frames.iter().any(is_due))
    }

    /// The next task of a lane. Without one, when to ask again even if nothing happens.
    pub fn take(&mut self, lane: Lane, now: Instant) -> Result<Task, Option<Instant>> {
        if self.buffer_bytes[lane as usize] >= LANE_BYTES {
            return Err(None);
        }
        if lane == Lane::Miss {
            let (id, frame) = pop(&mut self.wanted, &self.layers, State::Wanted).ok_or(None)?;
            return Ok(self.claim(id, frame, State::Wanted, now));
        }
        if let Some(until) = self.paced_until.filter(|&until| until > now) {
            return Err(Some(until));
        }
        match pop(&mut self.hinted, &self.layers, State::Hinted) {
            Some((id, frame)) => Ok(self.claim(id, frame, State::Hinted, now)),
            None => self.take_rest(now),
        }
    }

    fn take_rest(&mut self, now: Instant) -> Result<Task, Option<Instant>> {
        let calm_from = self
            .last_miss
            .map(|miss| miss + RECENT)
            .filter(|&calm| calm > now);
        let streams = match calm_from {
            _ if self.hinted_tasks > 0 => 1,
            Some(_) => self.rest_streams.div_ceil(3),
            None => self.rest_streams,
        };
        if self.rest_tasks >= streams {
            return Err(calm_from);
        }
        let mut next_look = None;
        for &(_, id) in &self.rest {
            let Some(layer) = self.layers.get_mut(&id) else {
                continue;
            };
            if let Some(until) = layer.paused_until.filter(|&until| until > now) {
                next_look = Some(next_look.map_or(until, |other: Instant| other.min(until)));
                continue;
            }
            // Frames that failed are left behind, for the next pass.
            let (cursor, count) = (layer.cursor.unwrap_or(0), layer.frames.len());
            let passed = if layer.paused_until.is_some() {
                0..cursor
            } else {
                0..0
            };
            match (cursor..count)
                .chain(passed)
                .find(|&frame| layer.frames[frame].0 == State::Missing)
            {
                Some(frame) => {
                    layer.cursor = Some(frame);
                    return Ok(self.claim(id, frame, State::Missing, now));
                }
                None => (layer.cursor, layer.paused_until) = (Some(count), None),
            }
        }
        Err(next_look)
    }

    /// Claims a frame, and its neighbours that are in the same state.
    fn claim(&mut self, id: LayerId, frame: usize, state: State, now: Instant) -> Task {
        let layer = self
            .layers
            .get_mut(&id)
            .expect("the frame was just found in it");
        let (mut frames, mut bytes) = (frame..frame + 1, u64::from(layer.frames[frame].1));
        let joins = |frame: usize| {
            layer
                .frames
                .get(frame)
                .filter(|frame| frame.0 == state)
                .map(|frame| u64::from(frame.1))
        };
        while frames.len() < TASK_FRAMES {
            match (
                joins(frames.end),
                frames.start.checked_sub(1).and_then(joins),
            ) {
                (Some(more), _) if bytes + more <= TASK_BYTES => {
                    (frames.end, bytes) = (frames.end + 1, bytes + more)
                }
                (_, Some(more)) if bytes + more <= TASK_BYTES => {
                    (frames.start, bytes) = (frames.start - 1, bytes + more)
                }
                _ => break,
            }
        }
        layer.frames[frames.clone()]
            .iter_mut()
            .for_each(|frame| frame.0 = State::Claimed);
        let lane = if state == State::Wanted {
            Lane::Miss
        } else {
            Lane::Background
        };
        if let (Lane::Background, Some(bandwidth @ 1..)) = (lane, self.bandwidth) {
            self.paced_until = Some(now + Duration::from_secs_f64(bytes as f64 / bandwidth as f64));
        }
        let task = Task {
            layer: id,
            frames,
            lane,
            cause: state,
            buffer_bytes: 2 * layer.frame_bytes,
        };
        self.rest_tasks += usize::from(state == State::Missing);
        self.hinted_tasks += usize::from(state == State::Hinted);
        self.buffer_bytes[lane as usize] += task.buffer_bytes;
        task
    }

    pub fn arrived(&mut self, id: LayerId, frame: usize) {
        if let Some(layer) = self.layers.get_mut(&id) {
            layer.failures = 0;
            layer
                .frames
                .get_mut(frame)
                .into_iter()
                .for_each(|frame| frame.0 = State::Here);
        }
    }

    /// Ends a task. Those of its frames that did not arrive can be asked for again.
    pub fn finish(&mut self, task: &Task, now: Instant) {
        self.rest_tasks -= usize::from(task.cause == State::Missing);
        self.hinted_tasks -= usize::from(task.cause == State::Hinted);
        self.buffer_bytes[task.lane as usize] -= task.buffer_bytes;
        let Some(layer) = self.layers.get_mut(&task.layer) else {
            return;
        };
        let frames = layer
            .frames
            .get_mut(task.frames.clone())
            .unwrap_or_default();
        let failed = frames
            .iter_mut()
            .filter(|frame| frame.0 == State::Claimed)
            .map(|frame| frame.0 = State::Missing);
        // Tasks that fail side by side count once.
        if failed.count() > 0 && layer.paused_until.is_none_or(|until| until <= now) {
            layer.paused_until =
                Some(now + (FIRST_PAUSE * (1 << layer.failures.min(8))).min(LONGEST_PAUSE));
            layer.failures += 1;
        }
        layer.cursor = layer.cursor.map(|cursor| {
            if task.frames.contains(&cursor) {
                task.frames.end
            } else {
                cursor
            }
        });
    }

    fn frame(&mut self, id: LayerId, frame: usize) -> Option<&mut (State, u32)> {
        self.layers.get_mut(&id)?.frames.get_mut(frame)
    }
}

/// The first frame in a queue that is still in the state that it was queued for.
fn pop(
    queue: &mut VecDeque<(LayerId, usize)>,
    layers: &BTreeMap<LayerId, Layer>,
    state: State,
) -> Option<(LayerId, usize)> {
    let is_due = |(id, frame): &(LayerId, usize)| {
        layers
            .get(id)
            .and_then(|layer| layer.frames.get(*frame))
            .is_some_and(|frame| frame.0 == state)
    };
    std::iter::from_fn(|| queue.pop_front()).find(is_due)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAMES: usize = 40;

    /// A layer of which two frames fill a task.
    fn schedule() -> (Schedule, LayerId, Instant) {
        let (mut schedule, id) = (Schedule::new(3), LayerId::random());
        schedule.add(id, 1 << 18, std::iter::repeat_n(1 << 19, FRAMES), 0..FRAMES);
        schedule.fetch_rest(id);
        (schedule, id, Instant::now())
    }

    #[test]
    fn a_miss_waits_for_no_cap_and_hints_go_before_the_rest() {
        let (mut schedule, id, now) = schedule();
        schedule.bandwidth = Some(1 << 20);
        [30, 9, 8]
            .into_iter()
            .for_each(|frame| schedule.hint(id, frame));
        schedule.want(id, 30, now);
        let later = |seconds| now + Duration::from_secs(seconds);
        assert_eq!(schedule.take(Lane::Background, now).unwrap().frames, 8..10);
        assert_eq!(schedule.take(Lane::Background, now), Err(Some(later(1))));
        assert_eq!(schedule.take(Lane::Miss, now).unwrap().frames, 30..31);
        schedule.want(id, 9, now);
        assert_eq!(
            schedule.take(Lane::Miss, now),
            Err(None),
            "it is on its way already"
        );
        assert_eq!(
            schedule.take(Lane::Background, later(1)).unwrap().frames,
            0..2
        );
    }

    #[test]
    fn the_rest_starts_with_the_smallest_layer_and_yields_to_hints_in_flight() {
        let ((mut schedule, large, now), small) = (schedule(), LayerId::random());
        schedule.add(small, 1 << 18, std::iter::repeat_n(1 << 19, 2), 0..2);
        schedule.fetch_rest(small);
        schedule.hint(large, 30);
        let hinted = schedule.take(Lane::Background, now).unwrap();
        assert_eq!(schedule.take(Lane::Background, now).unwrap().layer, small);
        assert_eq!(schedule.take(Lane::Background, now), Err(None));
        schedule.arrived(large, 30);
        schedule.finish(&hinted, now);
        assert_eq!(schedule.take(Lane::Background, now).unwrap().layer, large);
    }

    #[test]
    fn whatever_fails_every_frame_arrives_once_in_the_end() {
        for seed in 0..200 {
            let ((mut schedule, id, mut now), mut rng) =
                (schedule(), fastrand::Rng::with_seed(seed));
            let (mut running, mut arrivals) = (Vec::<Task>::new(), [0; FRAMES]);
            for step in 0..2000 {
                let frame = rng.usize(..FRAMES);
                match rng.u8(..5) {
                    0 if step < 50 && arrivals[frame] == 0 => schedule.want(id, frame, now),
                    1 if step < 50 => schedule.hint(id, frame),
                    2 | 3 => running
                        .extend(schedule.take([Lane::Miss, Lane::Background][frame % 2], now)),
                    4 if !running.is_empty() => {
                        let task = running.swap_remove(frame % running.len());
                        for frame in task.frames.clone().take_while(|_| step > 200 || rng.bool()) {
                            schedule.arrived(id, frame);
                            arrivals[frame] += 1;
                        }
                        schedule.finish(&task, now);
                    }
                    _ => now += Duration::from_secs(1),
                }
            }
            assert_eq!(arrivals, [1; FRAMES], "seed {seed}");
        }
    }
}
