//! The loop that polls the guest's queues, and decides when to sleep. One thread at a time runs it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use vhost_user_backend::VringMutex;

use super::commands::DeviceCommand;
use super::queues::Queues;
use super::timer::Timer;
use crate::disk::driver::{Driver, Poller};
use crate::disk::{Flush, Flushed};
use crate::io::Waker;
use crate::metrics::Tally;
use crate::worker::notices::Notices;

/// The longest that the loop runs before it lets the event loop see other queues' kicks.
const TIME_SLICE: Duration = Duration::from_millis(2);

/// Which thread runs the loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thread {
    /// The one that kicks wake. It never waits for the host's disk.
    Queue,
    /// The one that syncs, for a moment after a flush.
    Syncer,
}

/// Why the queue thread has woken.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// Another thread has sent a command, or a background read has ended.
    Waker,
    Timer,
    /// The fill daemon has sent a message.
    Daemon,
    /// The guest has kicked the queue with this index.
    Kick(u16),
}

/// How a run of the loop has ended.
struct Exit {
    /// Whether there is more to do at once, so that the queue thread must not sleep.
    has_more_work: bool,
    /// The flush that the syncer runs next, if the syncer ran the loop.
    next_flush: Option<Flush>,
}

impl Exit {
    const SLEEP: Self = Self {
        has_more_work: false,
        next_flush: None,
    };
    const YIELD: Self = Self {
        has_more_work: true,
        next_flush: None,
    };
}

pub struct Device {
    pub driver: Driver,
    pub queues: Queues,
    pub commands: Receiver<DeviceCommand>,
    pub syncer: Sender<Flush>,
    pub waker: Arc<Waker>,
    pub poller: Poller,
    pub timer: Timer,
    pub notices: Notices,
}

impl Device {
    /// Deals with an event of the queue thread's, and then serves.
    pub fn handle_event(&mut self, event: Event, vrings: &[VringMutex]) {
        self.queues.set_vrings(vrings);
        match event {
            Event::Waker => self.waker.acknowledge(),
            Event::Timer => self.timer.acknowledge(),
            Event::Daemon => self.driver.receive_frame_replies(),
            Event::Kick(index) => self.queues.kicked(index, &mut self.driver),
        }
        self.run(Thread::Queue);
    }

    pub fn finish_flush(&mut self, flushed: Flushed) {
        self.driver.finish_flush(flushed);
    }

    /// Serves until there is nothing to do, or the time slice is over. Only the syncer is ever
    /// returned a flush, which it must run.
    pub fn run(&mut self, thread: Thread) -> Option<Flush> {
        self.queues.begin_polling();

        let started = Instant::now();
        let mut now = started;
        let mut tally = Tally::default();
        let exit = loop {
            if let Some(exit) = self.turn(thread, &mut now, &mut tally) {
                break exit;
            }
            if now - started >= TIME_SLICE {
                break Exit::YIELD;
            }
        };

        if exit.has_more_work {
            self.waker.wake();
        }
        self.driver.report(|report| self.notices.report(report));
        self.set_timer(now);
        exit.next_flush
    }

    /// Goes once through everything that can have work. It reads the clock once, into `now`.
    #[inline]
    fn turn(&mut self, thread: Thread, now: &mut Instant, tally: &mut Tally) -> Option<Exit> {
        let began = *now;
        if self.waker.take() {
            self.run_commands();
        }
        let served = self.queues.serve(&mut self.driver, began, tally);

        // A read on the ring ends on the thread that started it, and the syncer may be in a sync by then.
        if thread == Thread::Syncer && self.driver.has_reads_to_start() {
            self.driver.meters().record(tally, began.elapsed());
            return Some(Exit::YIELD);
        }

        self.driver.poll(began);
        let progress = self.driver.advance(&mut self.queues);
        self.queues.finish_stops();

        *now = Instant::now();
        if served {
            self.driver.meters().record(tally, *now - began);
            self.poller.note_served(began, *now);
        } else if progress.resumed {
            self.poller.note_resumed(*now);
        }

        match progress.slow_flush {
            Some(flush) if thread == Thread::Syncer => Some(Exit {
                has_more_work: progress.resumed || self.queues.ask_for_kicks(),
                next_flush: Some(flush),
            }),
            Some(flush) => {
                self.syncer
                    .send(flush)
                    .expect("the syncer lives as long as the process");
                None
            }
            None if served || progress.resumed => None,
            None => self.try_to_sleep(*now),
        }
    }

    #[inline]
    fn try_to_sleep(&mut self, now: Instant) -> Option<Exit> {
        if !self.poller.should_sleep(now) {
            return None;
        }
        let request_slipped_in = self.queues.ask_for_kicks();
        if request_slipped_in {
            return None;
        }
        Some(Exit::SLEEP)
    }

    fn run_commands(&mut self) {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                DeviceCommand::Swap {
                    stack,
                    limits,
                    reply,
                } => {
                    let old_stack = self.driver.swap(*stack, limits);
                    // The thread that asked waits for as long as the process lives.
                    let _ = reply.send(old_stack);
                }
                DeviceCommand::SetWritesPaused { is_paused, reply } => {
                    self.driver.set_writes_paused(is_paused);
                    // The thread that asked waits for as long as the process lives.
                    let _ = reply.send(());
                }
                DeviceCommand::Flush { scope, reply } => self.driver.flush_for_owner(scope, reply),
                DeviceCommand::StopQueue { index, reply } => {
                    self.queues.begin_stop(index, reply, &mut self.driver);
                }
                DeviceCommand::SetGuestCanFlush(can_flush) => {
                    self.driver.disk().set_guest_can_flush(can_flush);
                }
                DeviceCommand::SetWriteThrough(is_on) => self.queues.set_write_through(is_on),
                DeviceCommand::FinishFlush(flushed) => self.driver.finish_flush(flushed),
            }
        }
    }

    fn set_timer(&mut self, now: Instant) {
        let deadlines = [self.driver.deadline(), self.queues.limited_until()];
        if let Some(due) = deadlines.into_iter().flatten().min() {
            self.timer.fire_by(due, now);
        }
    }
}
