//! Attempts a mounted file's requests on the disk, and keeps those that must wait.

use std::collections::HashMap;
use std::time::Instant;

use super::request::Request;
use super::sys;
use crate::disk::driver::{OWNER_TAG, ParkedRequests};
use crate::disk::{Disk, Op, Outcome, Scope, Ticket, Wakeup};
use crate::io::{Buffer, Payload};
use crate::metrics::{Class, Count, Tally};

/// What has become of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    Answered,
    Parked,
}

struct ParkedRequest {
    request: Request<'static>,
    arrived: Instant,
}

/// The file's requests that have not been answered yet.
#[derive(Default)]
pub struct FileRequests {
    /// By tag.
    parked: HashMap<u32, ParkedRequest>,
    last_tag: u32,
    /// Where a read is put together.
    read_buffer: Vec<u8>,
}

impl FileRequests {
    /// Makes the first attempt at a request.
    pub fn submit(&mut self, disk: &mut Disk, request: Request<'_>, arrived: Instant) -> Attempt {
        // Tags wrap around just before the owner's.
        self.last_tag = (self.last_tag + 1) % OWNER_TAG;
        self.attempt(disk, Ticket::new(self.last_tag), request, arrived)
    }

    fn attempt(
        &mut self,
        disk: &mut Disk,
        ticket: Ticket,
        request: Request<'_>,
        arrived: Instant,
    ) -> Attempt {
        let Some(request) = answer_if_mapped(disk, request, arrived) else {
            return Attempt::Answered;
        };

        match self.run(disk, ticket, &request) {
            Some(outcome) => {
                self.finish(disk, request, outcome, arrived);
                Attempt::Answered
            }
            None => {
                let request = request.into_owned();
                self.parked
                    .insert(ticket.tag, ParkedRequest { request, arrived });
                Attempt::Parked
            }
        }
    }

    /// Returns `None` if the disk has parked the request.
    fn run(&mut self, disk: &mut Disk, ticket: Ticket, request: &Request<'_>) -> Option<Outcome> {
        match *request {
            Request::Read { offset, bytes, .. } => {
                if self.read_buffer.len() < bytes {
                    self.read_buffer.resize(bytes, 0);
                }
                let segments = [self.read_buffer[..bytes].as_mut().into()];
                let into = Buffer::new(&segments);
                disk.submit(ticket, Op::Read { offset, into })
            }
            Request::Write {
                offset, ref data, ..
            } => Payload::with_bytes(data, |from| disk.submit(ticket, Op::Write { offset, from })),
            Request::Zero { offset, bytes, .. } => {
                disk.submit(ticket, Op::WriteZeroes { offset, bytes })
            }
            Request::Sync { .. } => disk.submit(ticket, Op::Flush(Scope::Everything)),
        }
    }

    fn finish(&self, disk: &Disk, request: Request<'_>, outcome: Outcome, arrived: Instant) {
        match outcome {
            Ok(()) => count_success(disk, request.class(), request.data_bytes(), arrived),
            Err(_) => disk.meters().count(Count::Errors),
        }
        request.answer(outcome, &self.read_buffer);
    }
}

impl ParkedRequests for FileRequests {
    fn resume(&mut self, disk: &mut Disk, wakeup: Wakeup) {
        let tag = wakeup.tag();
        let Some(ParkedRequest { request, arrived }) = self.parked.remove(&tag) else {
            return;
        };
        match wakeup {
            Wakeup::Retry(ticket) => {
                self.attempt(disk, ticket, request, arrived);
            }
            Wakeup::Done(_, outcome) => self.finish(disk, request, outcome, arrived),
        }
    }
}

/// Answers a read whose bytes are mapped. Any other request is handed back.
fn answer_if_mapped<'a>(
    disk: &mut Disk,
    request: Request<'a>,
    arrived: Instant,
) -> Option<Request<'a>> {
    let Request::Read {
        offset,
        bytes,
        reply,
    } = request
    else {
        return Some(request);
    };

    match sys::try_reply_from_mapping(disk, offset, bytes, reply) {
        Ok(()) => {
            count_success(disk, Class::Read, bytes as u64, arrived);
            None
        }
        Err(reply) => Some(Request::Read {
            offset,
            bytes,
            reply,
        }),
    }
}

fn count_success(disk: &Disk, class: Class, bytes: u64, arrived: Instant) {
    let mut tally = Tally::default();
    tally.add(class, bytes);
    disk.meters().record(&mut tally, arrived.elapsed());
}
