//! A simulated worker: the real disk, with each thing that its threads do as a step of its own.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use snapblk_cache::model::id::LayerId;

use super::promises::{Promises, Stamp, offset_of, stamped};
use super::storage::{self, Crash, Process};
use super::{Step, tolerate};
use crate::disk::{Blueprint, Disk, Flush, Flushed, Op, Outcome, Scope, Ticket, Wakeup};
use crate::io::{Buffer, Waker};
use crate::owner::layers::Layers;
use crate::vhost::worker::blueprint::Loader;
use crate::vhost::worker::protocol::Files;
use crate::{Options, Way};

#[derive(Clone, Debug)]
pub enum Request {
    Read(Range<usize>),
    Write(Range<usize>, Stamp),
    WriteZeroes(Range<usize>),
    Discard(Range<usize>),
    Flush,
    /// The keeper's flush, which confirms the load with this number.
    Confirm(u64),
}

/// A stack on its way from the keeper.
pub struct Load {
    pub number: u64,
    size_bytes: u64,
    layers: Vec<(LayerId, Files)>,
    files: Vec<File>,
}

impl Load {
    pub fn new(number: u64, stack: &Layers) -> Self {
        let (layers, descriptors) = stack.describe();
        let files = descriptors
            .iter()
            .map(|open| open.try_clone_to_owned().unwrap().into())
            .collect();
        Self {
            number,
            size_bytes: stack.size_bytes(),
            layers,
            files,
        }
    }

    pub fn top(&self) -> LayerId {
        self.layers[self.layers.len() - 1].0
    }
}

/// A disk that reads nothing in the background, so that a seed replays.
pub fn disk_of(blueprint: Blueprint) -> Disk {
    let options = Options {
        without: vec![Way::Ring, Way::Readahead],
        ..Options::default()
    };
    Disk::new(blueprint, &options, &Arc::new(Waker::new().unwrap()))
}

enum Syncing {
    Captured(Flush),
    Ended(Flushed),
}

pub struct Worker {
    disk: Disk,
    loader: Loader,
    /// The disk hands out one at a time. Were it to hand out more, they would overtake each other.
    syncing: Vec<Syncing>,
    parked: Vec<(u32, Request)>,
    /// The last load that was answered, and whether it worked.
    pub loaded: Option<(u64, bool)>,
}

impl Worker {
    /// Returns `None` if the stack cannot be loaded.
    pub fn start(load: Load) -> Result<Option<Self>, Crash> {
        let mut loader = Loader::default();
        let prepared = storage::run(Process::Worker, || {
            loader.prepare(load.size_bytes, &load.layers, load.files)
        })?;
        Ok(tolerate(prepared).map(|blueprint| Self {
            disk: disk_of(blueprint),
            loader,
            syncing: Vec::new(),
            parked: Vec::new(),
            loaded: None,
        }))
    }

    /// Says whether the new stack is in use.
    pub fn swap(&mut self, load: Load) -> Result<bool, Crash> {
        let Load {
            number,
            size_bytes,
            layers,
            files,
        } = load;
        let prepared = storage::run(Process::Worker, || {
            self.loader.prepare(size_bytes, &layers, files)
        })?;
        let swapped = tolerate(prepared)
            .map(|blueprint| self.disk.swap(blueprint))
            .is_some();
        if !swapped {
            self.loaded = Some((number, false));
        }
        Ok(swapped)
    }

    /// The thread that takes loads waits for the flush of each.
    pub fn can_swap(&self) -> bool {
        !self
            .parked
            .iter()
            .any(|parked| matches!(parked.1, Request::Confirm(_)))
    }

    pub fn is_idle(&self) -> bool {
        self.parked.is_empty()
    }

    pub fn is_stalled(&self) -> bool {
        self.disk.stall().is_some()
    }

    pub fn submit(&mut self, ticket: Ticket, request: Request, promises: &mut Promises) -> Step {
        let (sectors, stamp) = match &request {
            Request::Read(sectors) => (sectors.clone(), 0x7f),
            Request::Write(sectors, stamp) => (sectors.clone(), *stamp),
            Request::WriteZeroes(sectors) | Request::Discard(sectors) => (sectors.clone(), 0),
            Request::Flush | Request::Confirm(_) => (0..0, 0),
        };
        let (offset, mut data) = (offset_of(sectors.start), stamped(sectors.clone(), stamp));
        let (bytes, segments) = (data.len() as u64, [data.as_mut_slice().into()]);
        let (op, written) = match request {
            Request::Read(_) => (
                Op::Read {
                    offset,
                    into: Buffer::new(&segments),
                },
                0..0,
            ),
            Request::Write(..) => (
                Op::Write {
                    offset,
                    from: Buffer::new(&segments).into(),
                },
                sectors,
            ),
            Request::WriteZeroes(_) => (Op::WriteZeroes { offset, bytes }, sectors),
            Request::Discard(_) => {
                let start = sectors.start.next_multiple_of(8);
                (
                    Op::Discard { offset, bytes },
                    start..start.max(sectors.end / 8 * 8),
                )
            }
            Request::Flush => (Op::Flush(Scope::Everything), 0..0),
            Request::Confirm(_) => (Op::Flush(Scope::SwappedOut), 0..0),
        };
        promises.write_began(written.clone(), stamp);
        match (
            storage::run(Process::Worker, || self.disk.submit(ticket, op))?.map(tolerate),
            request,
        ) {
            (None, request) => self.parked.push((ticket.tag, request)),
            (Some(None), _) => {}
            (Some(Some(())), Request::Read(sectors)) => {
                promises.now.check(sectors.start, &data, "the disk")
            }
            (Some(Some(())), _) => promises.write_completed(written, stamp),
        }
        Ok(())
    }

    /// Takes a flush one stage further: its capture, its syncs, or its end.
    pub fn advance_flush(&mut self, random: &mut Rng, promises: &mut Promises) -> Step {
        if let Some(flush) = self.disk.start_flush() {
            self.syncing.push(Syncing::Captured(flush));
        } else if let Some(at) = random.choice(0..self.syncing.len()) {
            match self.syncing.remove(at) {
                Syncing::Captured(flush) => {
                    self.syncing
                        .push(Syncing::Ended(storage::run(Process::Worker, || {
                            flush.run()
                        })?));
                }
                Syncing::Ended(flushed) => {
                    let mut wakeups = Vec::new();
                    storage::run(Process::Worker, || {
                        self.disk.finish_flush(flushed, &mut wakeups)
                    })?;
                    return self.resume(wakeups, promises);
                }
            }
        }
        Ok(())
    }

    /// Lets so many seconds have passed since the start, so that held requests are tried again.
    pub fn wait(&mut self, seconds: u32, promises: &mut Promises) -> Step {
        let mut wakeups = Vec::new();
        self.disk.poll(
            Instant::now() + Duration::from_secs(seconds.into()),
            &mut wakeups,
        );
        self.resume(wakeups, promises)
    }

    fn resume(&mut self, wakeups: Vec<Wakeup>, promises: &mut Promises) -> Step {
        for wakeup in wakeups {
            let (Wakeup::Retry(Ticket { tag, .. }) | Wakeup::Done(tag, _)) = wakeup;
            let at = self
                .parked
                .iter()
                .position(|parked| parked.0 == tag)
                .expect("each request ends once");
            match (wakeup, self.parked.remove(at).1) {
                (Wakeup::Retry(ticket), request) => self.submit(ticket, request, promises)?,
                (Wakeup::Done(_, outcome), request) => {
                    self.flush_ended(tag, &request, outcome, promises)
                }
            }
        }
        Ok(())
    }

    fn flush_ended(
        &mut self,
        tag: u32,
        request: &Request,
        outcome: Outcome,
        promises: &mut Promises,
    ) {
        match (request, tolerate(outcome).is_some()) {
            (&Request::Confirm(number), worked) => self.loaded = Some((number, worked)),
            (_, true) => promises.flush_completed(tag),
            (_, false) => {}
        }
    }
}
