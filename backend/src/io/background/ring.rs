//! Background reads on io_uring, with registered files and a registered buffer.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, squeue, types};
use memmap2::{MmapMut, MmapRaw};
use snapblk_cache::model::block::BLOCK_BYTES;
use snapblk_cache::model::limits::MAX_LAYERS;

use super::read::{BackgroundRead, MAX_READ_BLOCKS, MAX_READS};
use crate::io::waker::Waker;

/// `IORING_REGISTER_FILES_UPDATE`.
const REGISTER_FILES_UPDATE: u8 = 6;
/// A table of registered files in which every entry is empty.
const NO_FILES: [RawFd; MAX_LAYERS] = [-1; MAX_LAYERS];

const SINK_BYTES: usize = MAX_READ_BLOCKS as usize * BLOCK_BYTES;
/// The sink is the only registered buffer.
const SINK_INDEX: u16 = 0;

/// An io_uring instance that can only read. Its table of files has an entry for each position in
/// the stack.
pub struct Ring {
    ring: IoUring,
    /// Where every read lands. Nobody looks at it, so they can all share it. It is never unmapped,
    /// since the kernel may go on writing to it for a moment after the ring is closed.
    sink: &'static MmapRaw,
    is_sink_registered: bool,
    /// One bit for each position whose file is registered.
    registered_files: u128,
    /// Whether the submission queue has reads that the kernel has not taken.
    has_unsubmitted: bool,
}

impl Ring {
    /// Makes a ring that signals `waker` as reads end.
    pub fn new(waker: &Waker, try_fixed_buffer: bool) -> io::Result<Self> {
        // Only a ring that starts disabled can be restricted.
        let ring: IoUring = IoUring::builder()
            .setup_r_disabled()
            .build(MAX_READS.into())?;
        ring.submitter().register_files(&NO_FILES)?;
        ring.submitter().register_eventfd(waker.as_raw_fd())?;

        let sink = MmapRaw::from(MmapMut::map_anon(SINK_BYTES)?);
        let sink = Box::leak(Box::new(sink));
        // The limit on locked memory is shared by all of a user's disks, so this may well fail.
        let is_sink_registered = try_fixed_buffer && register_sink(&ring, sink).is_ok();

        // A ring's operations bypass seccomp. So this one can only read the files that the worker
        // has already.
        ring.submitter().register_restrictions(&mut [
            Restriction::sqe_op(opcode::Read::CODE),
            Restriction::sqe_op(opcode::ReadFixed::CODE),
            Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
            Restriction::register_op(REGISTER_FILES_UPDATE),
        ])?;
        ring.submitter().register_enable_rings()?;

        Ok(Self {
            ring,
            sink,
            is_sink_registered,
            registered_files: 0,
            has_unsubmitted: false,
        })
    }

    /// Queues a read, which the next [`Self::poll`] submits.
    pub fn start(&mut self, read: BackgroundRead, file: &File) -> io::Result<()> {
        let file = self.register_file(read.position, file)?;
        let sink = self.sink.as_mut_ptr();
        let bytes = u32::try_from(read.extent.bytes().min(SINK_BYTES)).map_err(io::Error::other)?;
        let offset = read.extent.start.offset();

        let entry = if self.is_sink_registered {
            opcode::ReadFixed::new(file, sink, bytes, SINK_INDEX)
                .offset(offset)
                .build()
        } else {
            opcode::Read::new(file, sink, bytes).offset(offset).build()
        };
        let entry = entry.user_data(read.slot.into());

        self.has_unsubmitted = true;
        // SAFETY: the read stays within the sink, which outlives it and which no Rust code reads.
        let pushed = unsafe { self.ring.submission().push(&entry) };
        pushed.map_err(|_full| io::ErrorKind::WouldBlock.into())
    }

    /// Registers `file` for this position, unless one is registered there already.
    fn register_file(&mut self, position: u8, file: &File) -> io::Result<types::Fixed> {
        let bit = 1u128 << position;
        if self.registered_files & bit == 0 {
            self.ring
                .submitter()
                .register_files_update(position.into(), &[file.as_raw_fd()])?;
            self.registered_files |= bit;
        }
        Ok(types::Fixed(position.into()))
    }

    /// Submits the queued reads, and calls `on_end` with the slot of each read that has ended.
    #[inline]
    pub fn poll(&mut self, mut on_end: impl FnMut(u8)) {
        if self.has_unsubmitted {
            // What the kernel does not take now stays queued for the next poll.
            let _ = self.ring.submit();
            self.has_unsubmitted = !self.ring.submission().is_empty();
        }
        for completion in self.ring.completion() {
            if let Ok(slot) = u8::try_from(completion.user_data()) {
                on_end(slot);
            }
        }
    }

    /// Empties the table of files.
    pub fn forget_files(&mut self) {
        if self.registered_files == 0 {
            return;
        }
        self.registered_files = 0;
        // If this fails, a file that stays is replaced when its position is next used.
        let _ = self.ring.submitter().register_files_update(0, &NO_FILES);
    }
}

fn register_sink(ring: &IoUring, sink: &'static MmapRaw) -> io::Result<()> {
    let vector = libc::iovec {
        iov_base: sink.as_mut_ptr().cast(),
        iov_len: sink.len(),
    };
    // SAFETY: the sink stays mapped for the life of the process.
    unsafe { ring.submitter().register_buffers(&[vector]) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_reads_its_files_and_does_nothing_else() {
        let mut ring = Ring::new(&Waker::new().unwrap(), false).expect("this test needs io_uring");
        let (file, sink) = (tempfile::tempfile().unwrap(), ring.sink.as_mut_ptr());
        ring.ring
            .submitter()
            .register_files_update(0, &[file.as_raw_fd()])
            .unwrap();
        for (entry, result) in [
            (opcode::Read::new(types::Fixed(0), sink, 1).build(), 0),
            (
                opcode::Write::new(types::Fixed(0), sink, 1).build(),
                -libc::EACCES,
            ),
            (
                opcode::Read::new(types::Fd(file.as_raw_fd()), sink, 1).build(),
                -libc::EACCES,
            ),
            (
                opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), c".".as_ptr()).build(),
                -libc::EACCES,
            ),
        ] {
            // SAFETY: each stays within the sink or a literal, and both last as long as the process.
            unsafe { ring.ring.submission().push(&entry) }.unwrap();
            ring.ring.submit_and_wait(1).unwrap();
            assert_eq!(ring.ring.completion().next().unwrap().result(), result);
        }
    }
}
