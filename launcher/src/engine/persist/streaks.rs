//! Runs a server's continuous pushes in one snapshotter, each as a follow-up of the last where it can.

use std::cell::RefCell;
use std::fs::File;
use std::time::{Duration, Instant};

use snapblk_cache::Result;
use snapblk_snapshotter::jobs::{BackgroundJob, FollowUp, Push, Pushed, StartStreak, Streak};

use crate::engine::background;
use crate::engine::host::{Host, HostConfig};
use crate::engine::snapshotter::Resident;

/// After this long a push checks every object again, in a process that has read the credentials again.
const MAX_STREAK_TIME: Duration = Duration::from_secs(15 * 60);
/// Other pushes evict after each one, but that looks at the whole cache.
const EVICTION_PERIOD: Duration = Duration::from_secs(30);
const LOOK_PERIOD: Duration = Duration::from_secs(60);

pub struct Streaks {
    state: RefCell<State>,
}

struct State {
    host_config: HostConfig,
    resident: Resident,
    running: Option<Running>,
    next_eviction: Instant,
    /// Until then, the store's last answer about a disk without changes stands.
    next_look: Instant,
}

struct Running {
    streak: Streak,
    hold: Hold,
    end: Instant,
}

/// A streak's hold, which is released when this is dropped.
struct Hold {
    host_config: HostConfig,
    lock: Vec<File>,
}

impl Streaks {
    pub fn new(host_config: HostConfig) -> Self {
        let state = State {
            host_config,
            resident: Resident::default(),
            running: None,
            next_eviction: Instant::now() + EVICTION_PERIOD,
            next_look: Instant::now(),
        };
        Self {
            state: RefCell::new(state),
        }
    }

    /// Lets go of the hold and the process. The next push starts anew.
    pub fn end(&self) {
        let state = &mut *self.state.borrow_mut();
        state.running = None;
        state.resident = Resident::default();
    }

    /// Call this at each tick, since an idle disk must not keep its hold for ever.
    pub(super) fn end_if_old(&self) {
        let end = self
            .state
            .borrow()
            .running
            .as_ref()
            .map(|running| running.end);
        if end.is_some_and(|end| Instant::now() >= end) {
            self.end();
        }
    }

    /// Notes that the store has said that the disk need not be pushed.
    pub(super) fn note_look(&self) {
        self.state.borrow_mut().next_look = Instant::now() + LOOK_PERIOD;
    }

    pub(super) fn has_just_looked(&self) -> bool {
        Instant::now() < self.state.borrow().next_look
    }

    pub(super) fn push(&self, host: &Host, push: Push) -> Result<Pushed> {
        let state = &mut *self.state.borrow_mut();
        let pushed = match state.follow_up(host, &push)? {
            Some(pushed) => pushed,
            None => state.start(host, push)?,
        };
        state.evict_if_due(host);
        Ok(pushed)
    }
}

impl State {
    /// Unless this gives a result, the streak has ended.
    fn follow_up(&mut self, host: &Host, push: &Push) -> Result<Option<Pushed>> {
        let Some(Running { streak, hold, end }) = self.running.take() else {
            return Ok(None);
        };
        let push = push.clone();
        let (Some((pushed, streak)), _) = self.resident.run(host, FollowUp { push, streak })?
        else {
            return Ok(None);
        };
        self.running = Some(Running { streak, hold, end });
        Ok(Some(pushed))
    }

    fn start(&mut self, host: &Host, push: Push) -> Result<Pushed> {
        let ((pushed, streak), lock) = self.resident.run(host, StartStreak(push))?;
        self.running = streak.map(|streak| Running {
            streak,
            hold: Hold {
                host_config: self.host_config.clone(),
                lock,
            },
            end: Instant::now() + MAX_STREAK_TIME,
        });
        Ok(pushed)
    }

    fn evict_if_due(&mut self, host: &Host) {
        if Instant::now() >= self.next_eviction {
            background::add(host, BackgroundJob::MakeRoom);
            self.next_eviction = Instant::now() + EVICTION_PERIOD;
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.lock.clear();
        // A hold that stays is released by a later command.
        if let Ok(host) = self.host_config.open() {
            background::release_holds(&host);
        }
    }
}
