//! A simulated worker: the real driver and loader, with each thing that a worker's threads do as a step
//! of its own.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use fastrand::Rng;
use snapblk_cache::catalog::Limits;
use snapblk_cache::model::id::LayerId;

use super::promises::Promises;
use super::requests::{Request, Requests};
use super::storage::{self, Crash, Process, Step, tolerate};
use crate::disk::driver::{Confirmation, Driver, Load, LoadTarget, Loaded, Loader};
use crate::disk::{Blueprint, Disk, Flush, Flushed, Outcome, Scope, Ticket};
use crate::io::{JobRunner, Waker, WriteThread};
use crate::owner::OutgoingLoad;
use crate::{Optimization, Options};

/// The longest requests take two turns.
const TURN_BLOCKS: u32 = 2;

/// A load on its way from the keeper.
pub struct SentLoad {
    load: Load,
    files: Vec<File>,
}

impl SentLoad {
    pub fn new(outgoing: OutgoingLoad<'_>) -> Self {
        Self {
            files: Vec::from_iter(
                outgoing
                    .descriptors
                    .iter()
                    .map(|descriptor| descriptor.try_clone_to_owned().unwrap().into()),
            ),
            load: outgoing.load,
        }
    }

    /// The overlay that takes the writes.
    pub fn top(&self) -> LayerId {
        let (id, _) = self.load.layers.last().unwrap();
        *id
    }
}

/// A disk that starts no thread and reads no clock, so that a seed replays. Its write thread's jobs go to the runner.
pub fn disk_of(stack: Blueprint) -> (Disk, JobRunner) {
    let options = Options {
        without: vec![
            Optimization::Ring,
            Optimization::Readahead,
            Optimization::WriteThread,
        ],
        ..Options::default()
    };
    let (write_thread, runner) = WriteThread::with_runner();
    let waker = Arc::new(Waker::new().unwrap());
    (Disk::new(stack, &options, &waker, write_thread), runner)
}

/// The driver, as the loader sees it.
struct Target<'a> {
    driver: RefCell<&'a mut Driver>,
    has_swapped: Cell<bool>,
}

impl<'a> Target<'a> {
    fn new(driver: &'a mut Driver) -> Self {
        Self {
            driver: RefCell::new(driver),
            has_swapped: Cell::new(false),
        }
    }
}

impl LoadTarget for Target<'_> {
    fn swap(&self, stack: Blueprint, limits: Limits) {
        self.driver.borrow_mut().swap(stack, limits).close();
        self.has_swapped.set(true);
    }

    fn set_writes_paused(&self, is_paused: bool) {
        self.driver.borrow_mut().set_writes_paused(is_paused);
    }

    fn request_flush(&self, scope: Scope, reply: Sender<Outcome>) {
        self.driver.borrow_mut().flush_for_owner(scope, reply);
    }
}

/// A flush that the syncing thread has.
enum Syncing {
    Captured(Flush),
    Ended(Flushed),
}

pub struct Worker {
    driver: Driver,
    loader: Loader,
    write_thread: JobRunner,
    /// A time at which no retry is due.
    started: Instant,
    /// The driver hands out one at a time. Were it to hand out more, they would overtake each other.
    syncing: Vec<Syncing>,
    /// By tag.
    parked: BTreeMap<u32, Request>,
    /// The answer to the last load, while it waits for its flush.
    confirmation: Option<Confirmation>,
    /// The answers that the keeper has yet to take, oldest first.
    answers: VecDeque<Loaded>,
}

impl Worker {
    /// Returns `None` if the stack cannot be loaded.
    pub fn start(SentLoad { load, files }: SentLoad) -> Result<Option<Self>, Crash> {
        let mut loader = Loader::default();
        let prepared = storage::run(Process::Worker, || loader.prepare(&load, files))?;
        let Some(stack) = tolerate(prepared) else {
            return Ok(None);
        };

        let (disk, write_thread) = disk_of(stack);
        let mut driver = Driver::new(disk.taking_turns(TURN_BLOCKS), load.limits);
        let confirmation = Confirmation::start(load.number, &Target::new(&mut driver));
        Ok(Some(Self {
            driver,
            loader,
            write_thread,
            started: Instant::now(),
            syncing: Vec::new(),
            parked: BTreeMap::new(),
            confirmation: Some(confirmation),
            answers: VecDeque::new(),
        }))
    }

    /// The thread that takes loads waits for the flush of each.
    pub fn can_take_load(&self) -> bool {
        self.confirmation.is_none()
    }

    /// Says whether the new stack is in use.
    pub fn take_load(&mut self, SentLoad { load, files }: SentLoad) -> Result<bool, Crash> {
        let target = Target::new(&mut self.driver);
        let confirmation =
            storage::run(Process::Worker, || self.loader.load(&target, &load, files))?;
        let has_swapped = target.has_swapped.get();

        self.confirmation = Some(confirmation);
        self.answer_if_ready();
        Ok(has_swapped)
    }

    pub fn owes_answer(&self) -> bool {
        self.confirmation.is_some() || !self.answers.is_empty()
    }

    pub fn take_answer(&mut self) -> Option<Loaded> {
        self.answers.pop_front()
    }

    pub fn is_idle(&self) -> bool {
        self.parked.is_empty() && self.confirmation.is_none()
    }

    pub fn is_stalled(&mut self) -> bool {
        self.driver.disk().stall().is_some()
    }

    pub fn submit(&mut self, tag: u32, request: Request, promises: &mut Promises) -> Step {
        let mut requests = Requests {
            parked: &mut self.parked,
            promises,
        };
        storage::run(Process::Worker, || {
            requests.attempt(self.driver.disk(), Ticket::new(tag), request);
        })
    }

    /// Takes a flush one stage further: its capture, its syncs, or its end.
    pub fn advance_flush(&mut self, random: &mut Rng, promises: &mut Promises) -> Step {
        let under_way = self.syncing.len();
        self.advance(promises)?;
        let has_captured = self.syncing.len() > under_way;
        if has_captured || self.syncing.is_empty() {
            return Ok(());
        }

        match self.syncing.remove(random.usize(..self.syncing.len())) {
            Syncing::Captured(flush) => {
                let flushed = storage::run(Process::Worker, || flush.run())?;
                self.syncing.push(Syncing::Ended(flushed));
                Ok(())
            }
            Syncing::Ended(flushed) => {
                storage::run(Process::Worker, || self.driver.finish_flush(flushed))?;
                self.advance(promises)
            }
        }
    }

    /// Moves the disk's clock on, so that held requests are tried again.
    pub fn wait(&mut self, seconds_since_start: u32, promises: &mut Promises) -> Step {
        let elapsed = Duration::from_secs(seconds_since_start.into());
        self.poll(Instant::now() + elapsed, promises)
    }

    /// Runs the write thread's job if it has one. Otherwise it notes the end of the last, starts the next, and gives
    /// a long write its turn.
    pub fn advance_writes(&mut self, promises: &mut Promises) -> Step {
        if storage::run(Process::Worker, || self.write_thread.run_next())? {
            return Ok(());
        }
        self.poll(self.started, promises)
    }

    fn poll(&mut self, now: Instant, promises: &mut Promises) -> Step {
        storage::run(Process::Worker, || self.driver.poll(now))?;
        self.advance(promises)
    }

    pub fn set_congested(&mut self, is_congested: bool) {
        self.driver.disk().set_congested(is_congested);
    }

    fn advance(&mut self, promises: &mut Promises) -> Step {
        let mut requests = Requests {
            parked: &mut self.parked,
            promises,
        };
        let progress = storage::run(Process::Worker, || self.driver.advance(&mut requests))?;

        if let Some(flush) = progress.slow_flush {
            self.syncing.push(Syncing::Captured(flush));
        }
        self.answer_if_ready();
        Ok(())
    }

    fn answer_if_ready(&mut self) {
        let Some(loaded) = self.confirmation.as_ref().and_then(Confirmation::poll) else {
            return;
        };
        tolerate(loaded.result.as_ref());
        self.confirmation = None;
        self.answers.push_back(loaded);
    }
}
