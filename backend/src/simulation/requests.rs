//! The simulated guest's requests: attempts them on the disk, and checks them against the promises.

use std::collections::BTreeMap;
use std::ops::Range;

use snapblk_cache::model::block::index;

use super::promises::{Promises, SECTOR_BYTES, SECTORS_PER_BLOCK, Stamp, offset_of, stamped};
use super::storage::{self, tolerate};
use crate::disk::driver::ParkedRequests;
use crate::disk::{Disk, Op, Outcome, Scope, Ticket, Wakeup};
use crate::io::Buffer;

/// What a read's buffer starts with. No write uses it, so a sector that the read skips shows.
const UNREAD: Stamp = 0x7f;

/// The ranges are of sectors.
#[derive(Clone, Debug)]
pub enum Request {
    Read(Range<usize>),
    Write(Range<usize>, Stamp),
    WriteZeroes(Range<usize>),
    Discard(Range<usize>),
    Flush,
}

impl Request {
    fn sectors(&self) -> Range<usize> {
        match self {
            Self::Read(sectors)
            | Self::Write(sectors, _)
            | Self::WriteZeroes(sectors)
            | Self::Discard(sectors) => sectors.clone(),
            Self::Flush => 0..0,
        }
    }

    /// The sectors that it changes.
    fn written_sectors(&self) -> Range<usize> {
        match self {
            Self::Write(sectors, _) | Self::WriteZeroes(sectors) => sectors.clone(),
            // Only whole blocks are discarded.
            Self::Discard(sectors) => {
                let start = sectors.start.next_multiple_of(SECTORS_PER_BLOCK);
                let end = sectors.end - sectors.end % SECTORS_PER_BLOCK;
                start..end.max(start)
            }
            Self::Read(_) | Self::Flush => 0..0,
        }
    }

    /// What its buffer is filled with.
    fn stamp(&self) -> Stamp {
        match self {
            Self::Read(_) => UNREAD,
            Self::Write(_, stamp) => *stamp,
            Self::WriteZeroes(_) | Self::Discard(_) | Self::Flush => 0,
        }
    }

    /// Returns `None` if the disk has parked it.
    fn submit(&self, disk: &mut Disk, ticket: Ticket, data: &mut [u8]) -> Option<Outcome> {
        let offset = offset_of(self.sectors().start);
        let bytes = data.len() as u64;
        let segments = [data.into()];
        let buffer = Buffer::new(&segments);

        let op = match self {
            Self::Read(_) => Op::Read {
                offset,
                into: buffer,
            },
            Self::Write(..) => Op::Write {
                offset,
                from: buffer.into(),
            },
            Self::WriteZeroes(_) => Op::WriteZeroes { offset, bytes },
            Self::Discard(_) => Op::Discard { offset, bytes },
            Self::Flush => Op::Flush(Scope::Everything),
        };
        disk.submit(ticket, op)
    }
}

/// The simulation's front end. Use it only while the worker runs.
///
/// The code of a worker that has crashed runs on until it returns, so whatever it does after the crash
/// is ignored here.
pub struct Requests<'a> {
    /// By tag.
    pub parked: &'a mut BTreeMap<u32, Request>,
    pub promises: &'a mut Promises,
}

impl Requests<'_> {
    pub fn attempt(&mut self, disk: &mut Disk, ticket: Ticket, request: Request) {
        let stamp = request.stamp();
        let written = request.written_sectors();
        let mut data = stamped(request.sectors(), stamp);

        let done_sectors = index(disk.written_bytes(&ticket)) / SECTOR_BYTES;
        self.promises
            .write_began(written.start + done_sectors..written.end, stamp, ticket.tag);
        let outcome = request.submit(disk, ticket, &mut data);
        if storage::has_crashed() {
            return;
        }

        let Some(outcome) = outcome else {
            self.parked.insert(ticket.tag, request);
            return;
        };
        if tolerate(outcome).is_none() {
            return;
        }
        match request {
            Request::Read(sectors) => self.promises.now.check(sectors.start, &data, "the disk"),
            _ => self.promises.write_completed(written, stamp, ticket.tag),
        }
    }
}

impl ParkedRequests for Requests<'_> {
    fn resume(&mut self, disk: &mut Disk, wakeup: Wakeup) {
        if storage::has_crashed() {
            return;
        }

        let tag = wakeup.tag();
        let request = self.parked.remove(&tag).expect("each request ends once");
        match wakeup {
            Wakeup::Retry(ticket) => self.attempt(disk, ticket, request),
            // Only a flush succeeds without another attempt.
            Wakeup::Done(_, outcome) => {
                if tolerate(outcome).is_some() {
                    self.promises.flush_completed(tag);
                }
            }
        }
    }
}
