//! Runs decoded requests on the disk, and says how each ended.

use snapblk_cache::sys::sigbus::{Fault, guarded};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
};
use vm_memory::{GuestMemoryMmap, VolatileSlice};

use super::chain::Segments;
use super::inflight::Marks;
use super::request::{Kind, Request};
use crate::disk::{Disk, Op, Outcome, Scope, Ticket};
use crate::io::Buffer;
use crate::throttle::Throttle;

/// The value of a request's status byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Ok = 0,
    IoError = 1,
    Unsupported = 2,
}

const _: () = {
    assert!(Status::Ok as u32 == VIRTIO_BLK_S_OK);
    assert!(Status::IoError as u32 == VIRTIO_BLK_S_IOERR);
    assert!(Status::Unsupported as u32 == VIRTIO_BLK_S_UNSUPP);
};

impl From<Outcome> for Status {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Ok(()) => Self::Ok,
            Err(_) => Self::IoError,
        }
    }
}

/// What a queue needs in order to run requests.
pub struct Context<'a> {
    pub memory: &'a GuestMemoryMmap,
    pub marks: Marks<'a>,
    pub disk: &'a mut Disk,
    /// The disk's serial number, which the guest asks for with GET_ID.
    pub serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    /// Whether each write must be durable before it completes.
    pub is_write_through: bool,
    pub log: &'a mut Throttle,
}

impl Context<'_> {
    /// Attempts a request. Returns its status, or `None` if the disk has parked it.
    #[inline]
    pub(super) fn run(
        &mut self,
        ticket: Ticket,
        request: &Request<'_>,
        segments: &Segments<'_>,
    ) -> Option<Status> {
        let data = &segments[request.segments.clone()];
        if let Some(op) = disk_op(request.kind, data) {
            let mut outcome = self.disk.submit(ticket, op)?;
            if outcome.is_ok() && self.needs_flush(request.kind) {
                // The request ends with this flush. If that has to be retried, so is the write.
                outcome = self.disk.submit(ticket, Op::Flush(Scope::Everything))?;
            }
            return Some(Status::from(outcome));
        }

        let status = match request.kind {
            Kind::GetId => self.copy_serial(data),
            Kind::Malformed(why) => {
                self.log
                    .warn(format_args!("the guest sent a bad request: {why}"));
                Status::IoError
            }
            _ => Status::Unsupported,
        };
        Some(status)
    }

    /// Attempts a request that was parked or replayed. It runs by itself, so that it gets the blame
    /// if it kills the worker.
    pub(super) fn retry(
        &mut self,
        ticket: Ticket,
        request: &Request<'_>,
        segments: &Segments<'_>,
    ) -> Option<Status> {
        let marks = self.marks;
        let attempt = marks.run_alone(request.head, || self.run(ticket, request, segments));
        if let Some(status_unless_parked) = attempt {
            return status_unless_parked;
        }

        self.log.warn(format_args!(
            "failing a request that has killed three workers: {:?}",
            request.kind
        ));
        Some(Status::IoError)
    }

    /// Attempts two or more neighbouring reads or writes as one, and says whether they all
    /// succeeded. If not, run each by itself.
    #[inline]
    pub(super) fn try_merged(
        &mut self,
        neighbours: &[Request<'_>],
        segments: &Segments<'_>,
    ) -> bool {
        let [first, .., last] = neighbours else {
            return false;
        };
        if self.needs_flush(first.kind) {
            // Only a request of its own can wait for a flush. Those of one batch share the sync.
            return false;
        }
        let data = &segments[first.segments.start..last.segments.end];
        match disk_op(first.kind, data) {
            Some(op) => self.disk.try_merged(op),
            None => false,
        }
    }

    #[inline]
    fn needs_flush(&self, kind: Kind) -> bool {
        self.is_write_through
            && matches!(
                kind,
                Kind::Write { .. } | Kind::WriteZeroes { .. } | Kind::Discard { .. }
            )
    }

    fn copy_serial(&mut self, data: &[VolatileSlice<'_>]) -> Status {
        let target = Buffer::new(data).take(self.serial.len());
        let serial = VolatileSlice::from(self.serial.as_mut_slice());
        match guarded(|| target.copy_from(serial)) {
            Ok(()) => Status::Ok,
            Err(Fault) => Status::IoError,
        }
    }
}

/// What to ask of the disk, or `None` for a request that does not concern it.
#[inline]
fn disk_op<'a>(kind: Kind, data: &'a [VolatileSlice<'a>]) -> Option<Op<'a>> {
    match kind {
        Kind::Read { offset } => Some(Op::Read {
            offset,
            into: Buffer::new(data),
        }),
        Kind::Write { offset } => Some(Op::Write {
            offset,
            from: Buffer::new(data).into(),
        }),
        Kind::Discard { offset, bytes } => Some(Op::Discard { offset, bytes }),
        Kind::WriteZeroes { offset, bytes } => Some(Op::WriteZeroes { offset, bytes }),
        Kind::Flush => Some(Op::Flush(Scope::Everything)),
        Kind::GetId | Kind::Unsupported | Kind::Malformed(_) => None,
    }
}
