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
use crate::io::Waker;
use crate::owner::OutgoingLoad;
use crate::{Optimization, Options};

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

/// A disk that reads nothing in the background, so that a seed replays.
pub fn disk_of(stack: Blueprint) -> Disk {
    let options = Options {
        without: vec![Optimization::Ring, Optimization::Readahead],
        ..Options::default()
    };
    Disk::new(stack, &options, &Arc::new(Waker::new().unwrap()))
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
        self.driver.borrow_mut().swap(stack, limits);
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

        let mut driver = Driver::new(disk_of(stack), load.limits);
        let confirmation = Confirmation::start(load.number, &Target::new(&mut driver));
        Ok(Some(Self {
            driver,
            loader,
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
        self.driver.poll(Instant::now() + elapsed);
        self.advance(promises)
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
