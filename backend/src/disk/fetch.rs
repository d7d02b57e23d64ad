//! Brings cold blocks into the page cache, and wakes the requests that wait for them.
//!
//! A block is *cold* if its layer's file has it, but it is not in memory.

use std::collections::VecDeque;

use snapblk_cache::model::block::{Block, Extent};

use super::request::{Ticket, Wakeup};
use super::stack::Stack;
use crate::io::{BackgroundRead, BackgroundReader, MAX_READ_BLOCKS, MAX_READS};

/// The most blocks that one call of [`Fetcher::fetch`] asks for: 4 MiB.
const MAX_FETCH_BLOCKS: u32 = 1024;
/// Past this many queued reads no more are added, and their requests try again.
const MAX_QUEUED: usize = 4096;

/// Blocks of the layer at one position in the stack.
#[derive(Clone, Copy, Debug)]
struct Span {
    position: u8,
    extent: Extent,
}

impl Span {
    fn contains(&self, position: u8, block: Block) -> bool {
        self.position == position && self.extent.contains(block)
    }

    /// Whether a read of this span can grow to take in `block`.
    fn can_grow_to(&self, position: u8, block: Block) -> bool {
        self.position == position
            && self.extent.end == block
            && self.extent.blocks() < MAX_READ_BLOCKS
    }
}

/// A read that has been started.
struct InFlight {
    slot: u8,
    span: Span,
}

/// A request that waits for one block.
struct Waiter {
    ticket: Ticket,
    position: u8,
    block: Block,
}

/// Queues background reads, and merges those of neighbouring blocks.
pub struct Fetcher {
    reader: BackgroundReader,
    queued: VecDeque<Span>,
    in_flight: Vec<InFlight>,
    free_slots: Vec<u8>,
    waiters: Vec<Waiter>,
    /// Whether every waiter must try again, because the read that it waits for may never end.
    must_wake_all: bool,
}

impl Fetcher {
    pub fn new(reader: BackgroundReader) -> Self {
        Self {
            reader,
            queued: VecDeque::new(),
            in_flight: Vec::new(),
            free_slots: (0..MAX_READS).collect(),
            waiters: Vec::new(),
            must_wake_all: false,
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

    /// Queues reads for `extent`, or for its start if it is long. Returns the last block that it
    /// asked for, which is the one to wait for.
    pub fn fetch(&mut self, position: u8, extent: Extent) -> Block {
        let mut rest = Extent::new(extent.start, extent.blocks().min(MAX_FETCH_BLOCKS));
        let last_block = Block(rest.end.0 - 1);

        while !rest.is_empty() {
            if let Some(span) = self.find_pending(position, rest.start) {
                rest.start = span.extent.end;
            } else if let Some(end) = self.enqueue(position, rest) {
                rest.start = end;
            } else {
                self.must_wake_all = true;
                break;
            }
        }
        last_block
    }

    /// A read that covers `block` already. Of the queue, only the newest part is searched, since a
    /// duplicate read does no harm.
    fn find_pending(&self, position: u8, block: Block) -> Option<&Span> {
        let newest_queued = self.queued.iter().rev().take(MAX_READS.into());
        let in_flight = self.in_flight.iter().map(|read| &read.span);
        newest_queued
            .chain(in_flight)
            .find(|span| span.contains(position, block))
    }

    /// Queues as much of `extent` as fits into one read, and returns where that ends. Returns
    /// `None` if the queue is full.
    fn enqueue(&mut self, position: u8, extent: Extent) -> Option<Block> {
        if let Some(last) = self.queued.back_mut()
            && last.can_grow_to(position, extent.start)
        {
            last.extent.end = extent.end.min(last.extent.start + MAX_READ_BLOCKS);
            return Some(last.extent.end);
        }
        if self.queued.len() == MAX_QUEUED {
            return None;
        }
        let extent = extent.until(extent.start + MAX_READ_BLOCKS);
        self.queued.push_back(Span { position, extent });
        Some(extent.end)
    }

    /// Parks a request until a block that [`Self::fetch`] returned has been read.
    pub fn park(&mut self, ticket: Ticket, position: u8, block: Block) {
        self.waiters.push(Waiter {
            ticket,
            position,
            block,
        });
    }

    /// Prepares for a new stack, in which the positions mean other layers. Every waiter will try
    /// again.
    pub fn restart(&mut self) {
        self.queued.clear();
        self.reader.forget_files();
        self.must_wake_all = true;
    }

    /// Starts queued reads, and adds the requests whose blocks have been read to `wakeups`.
    #[inline]
    pub fn poll(&mut self, stack: &Stack, wakeups: &mut Vec<Wakeup>) {
        if self.must_wake_all || !self.queued.is_empty() || !self.in_flight.is_empty() {
            self.advance(stack, wakeups);
        }
    }

    fn advance(&mut self, stack: &Stack, wakeups: &mut Vec<Wakeup>) {
        // A read that ends frees its slot for another.
        loop {
            self.start_reads(stack);
            self.finish_reads(wakeups);
            if self.queued.is_empty() || self.free_slots.is_empty() {
                break;
            }
        }

        if self.must_wake_all {
            self.must_wake_all = false;
            for waiter in self.waiters.drain(..) {
                wakeups.push(Wakeup::Retry(waiter.ticket));
            }
        }
    }

    fn start_reads(&mut self, stack: &Stack) {
        while let Some(&slot) = self.free_slots.last() {
            let Some(span) = self.queued.pop_front() else {
                return;
            };
            let read = BackgroundRead {
                slot,
                position: span.position,
                extent: span.extent,
            };
            let has_started = self.reader.start(read, &stack.layer(span.position).file);
            if has_started {
                self.free_slots.pop();
                self.in_flight.push(InFlight { slot, span });
            } else {
                self.must_wake_all = true;
            }
        }
    }

    fn finish_reads(&mut self, wakeups: &mut Vec<Wakeup>) {
        self.reader.poll(|slot| {
            let Some(at) = self.in_flight.iter().position(|read| read.slot == slot) else {
                return;
            };
            let span = self.in_flight.swap_remove(at).span;
            self.free_slots.push(slot);

            let is_served = |waiter: &mut Waiter| span.contains(waiter.position, waiter.block);
            for waiter in self.waiters.extract_if(.., is_served) {
                wakeups.push(Wakeup::Retry(waiter.ticket));
            }
        });
    }
}
