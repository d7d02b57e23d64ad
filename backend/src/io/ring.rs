//! Background reads on io_uring, with fixed files and a fixed buffer.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, squeue, types};
use memmap2::{MmapMut, MmapRaw};
use snapblk_cache::model::block::BLOCK_BYTES;
use snapblk_cache::model::limits::MAX_LAYERS;

use super::{MAX_READ_BLOCKS, MAX_READS, Read, Waker};

/// `IORING_REGISTER_FILES_UPDATE`.
const REGISTER_FILES_UPDATE: u8 = 6;
const NO_FILES: [i32; MAX_LAYERS] = [-1; MAX_LAYERS];

pub struct Ring {
    ring: IoUring,
    /// Where every read lands. Nobody looks at it, so they can all share it. It is never unmapped,
    /// since the kernel may go on writing to it for a moment after the ring is closed.
    sink: &'static MmapRaw,
    sink_is_registered: bool,
    /// One bit for each position whose file is registered.
    registered: u128,
    queued: bool,
}

impl Ring {
    pub fn new(waker: &Waker, fixed_buffer: bool) -> io::Result<Self> {
        let ring: IoUring = IoUring::builder()
            .setup_r_disabled()
            .build(MAX_READS.into())?;
        ring.submitter().register_files(&NO_FILES)?;
        ring.submitter().register_eventfd(waker.as_raw_fd())?;
        let sink = Box::leak(Box::new(MmapRaw::from(MmapMut::map_anon(
            MAX_READ_BLOCKS as usize * BLOCK_BYTES,
        )?)));
        let vector = libc::iovec {
            iov_base: sink.as_mut_ptr().cast(),
            iov_len: sink.len(),
        };
        // The limit on locked memory is shared by all of a user's disks, so this may well fail.
        // SAFETY: the sink stays mapped for the life of the process.
        let sink_is_registered =
            fixed_buffer && unsafe { ring.submitter().register_buffers(&[vector]) }.is_ok();
        // A ring's operations pass seccomp by, so this one can only read files that the worker already has.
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
            sink_is_registered,
            registered: 0,
            queued: false,
        })
    }

    pub fn start(&mut self, read: Read, file: &File) -> bool {
        if self.registered >> read.layer & 1 == 0 {
            if self
                .ring
                .submitter()
                .register_files_update(read.layer.into(), &[file.as_raw_fd()])
                .is_err()
            {
                return false;
            }
            self.registered |= 1 << read.layer;
        }
        let (file, sink, offset) = (
            types::Fixed(read.layer.into()),
            self.sink.as_mut_ptr(),
            read.extent.start.offset(),
        );
        let Ok(bytes) = read.extent.bytes().min(self.sink.len()).try_into() else {
            return false;
        };
        let entry = if self.sink_is_registered {
            opcode::ReadFixed::new(file, sink, bytes, 0)
                .offset(offset)
                .build()
        } else {
            opcode::Read::new(file, sink, bytes).offset(offset).build()
        };
        self.queued = true;
        // SAFETY: the read stays within the sink, which outlives it and which no Rust code reads.
        unsafe {
            self.ring
                .submission()
                .push(&entry.user_data(read.slot.into()))
        }
        .is_ok()
    }

    #[inline]
    pub fn poll(&mut self, mut ended: impl FnMut(u8)) {
        if self.queued {
            // What the kernel does not take now stays queued for the next poll.
            let _ = self.ring.submit();
            self.queued = !self.ring.submission().is_empty();
        }
        self.ring
            .completion()
            .filter_map(|entry| entry.user_data().try_into().ok())
            .for_each(&mut ended);
    }

    pub fn forget_files(&mut self) {
        if std::mem::take(&mut self.registered) != 0 {
            // A file that stays is replaced when its position is next used.
            let _ = self.ring.submitter().register_files_update(0, &NO_FILES);
        }
    }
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
