//! Brings cold blocks into the page cache, merging neighbours, and wakes the requests that wait for them.

use std::collections::VecDeque;

use snapblk_cache::model::block::{Block, Extent};

use super::{Stack, Ticket, Wakeup};
use crate::io::{Engine, MAX_READ_BLOCKS, MAX_READS, Read};

/// The most that one run of one attempt asks for: 4 MiB.
const MAX_WANTED_BLOCKS: u32 = 1024;
/// Past this many queued reads no more are added, and their requests try again.
const MAX_QUEUED: usize = 4096;

/// Blocks of the layer at one position.
#[derive(Clone, Copy, Debug)]
struct Span {
    layer: u8,
    extent: Extent,
}

impl Span {
    fn holds(&self, layer: u8, block: Block) -> bool {
        self.layer == layer && self.extent.contains(block)
    }
}

pub struct Fetcher {
    engine: Engine,
    queued: VecDeque<Span>,
    /// Each read in flight, with its slot.
    in_flight: Vec<(u8, Span)>,
    free_slots: Vec<u8>,
    waiters: Vec<(Ticket, u8, Block)>,
    /// Whether every waiter must try again, whatever it waits for.
    wake_all: bool,
}

impl Fetcher {
    pub fn new(engine: Engine) -> Self {
        let free_slots = (0..MAX_READS).collect();
        Self {
            engine,
            queued: VecDeque::new(),
            in_flight: Vec::new(),
            free_slots,
            waiters: Vec::new(),
            wake_all: false,
        }
    }

    #[inline]
    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    /// Asks for the start of `extent`, and returns the last block asked for: the one to wait on.
    pub fn want(&mut self, layer: u8, extent: Extent) -> Block {
        let mut rest = Extent::new(extent.start, extent.blocks().min(MAX_WANTED_BLOCKS));
        let last = Block(rest.end.0 - 1);
        while !rest.is_empty() {
            let mut asked = self
                .queued
                .iter()
                .rev()
                .take(MAX_READS.into())
                .chain(self.in_flight.iter().map(|read| &read.1));
            if let Some(span) = asked.find(|span| span.holds(layer, rest.start)) {
                rest.start = span.extent.end;
                continue;
            }
            let joins = |span: &Span| {
                span.layer == layer
                    && span.extent.end == rest.start
                    && span.extent.blocks() < MAX_READ_BLOCKS
            };
            if !self.queued.back().is_some_and(joins) {
                if self.queued.len() == MAX_QUEUED {
                    self.wake_all = true;
                    break;
                }
                self.queued.push_back(Span {
                    layer,
                    extent: Extent::new(rest.start, 0),
                });
            }
            if let Some(span) = self.queued.back_mut() {
                span.extent.end = rest.end.min(span.extent.start + MAX_READ_BLOCKS);
                rest.start = span.extent.end;
            }
        }
        last
    }

    /// Parks a request until a block that [`Self::want`] returned has been read.
    pub fn wait(&mut self, ticket: Ticket, layer: u8, block: Block) {
        self.waiters.push((ticket, layer, block));
    }

    /// Forgets what the positions meant, and has every waiter try again.
    pub fn restart(&mut self) {
        self.queued.clear();
        self.engine.forget_files();
        self.wake_all = true;
    }

    #[inline]
    pub fn poll(&mut self, stack: &Stack, wakeups: &mut Vec<Wakeup>) {
        if self.wake_all || !self.queued.is_empty() || !self.in_flight.is_empty() {
            self.advance(stack, wakeups);
        }
    }

    fn advance(&mut self, stack: &Stack, wakeups: &mut Vec<Wakeup>) {
        loop {
            while let Some(&slot) = self.free_slots.last()
                && let Some(span) = self.queued.pop_front()
            {
                let file = &stack.sources[usize::from(span.layer)].file;
                if self.engine.start(
                    Read {
                        slot,
                        layer: span.layer,
                        extent: span.extent,
                    },
                    file,
                ) {
                    self.free_slots.pop();
                    self.in_flight.push((slot, span));
                } else {
                    self.wake_all = true;
                }
            }
            self.engine.poll(|slot| {
                let Some(at) = self.in_flight.iter().position(|read| read.0 == slot) else {
                    return;
                };
                let (_, span) = self.in_flight.swap_remove(at);
                self.free_slots.push(slot);
                let woken = self
                    .waiters
                    .extract_if(.., |(_, layer, block)| span.holds(*layer, *block));
                wakeups.extend(woken.map(|waiter| Wakeup::Retry(waiter.0)));
            });
            if self.queued.is_empty() || self.free_slots.is_empty() {
                break;
            }
        }
        if std::mem::take(&mut self.wake_all) {
            wakeups.extend(self.waiters.drain(..).map(|waiter| Wakeup::Retry(waiter.0)));
        }
    }
}
