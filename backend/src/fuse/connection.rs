//! A mount's connection to the kernel: a descriptor of `/dev/fuse`, which gives requests and takes
//! answers.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::MmapMut;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use vm_memory::{ReadVolatile, VolatileMemoryError, VolatileSlice};
use zerocopy::IntoBytes;

use super::protocol::{
    HEAD_BYTES, INTERRUPT_BIT, InitIn, InitOut, InvalidateOut, MAJOR_VERSION, MAX_DATA_BYTES,
    MAX_MESSAGE_BYTES, MINOR_VERSION, Message, NOTIFY_INVALIDATE, Operation, OutHeader, ROOT_NODE,
    init_flags,
};
use crate::CacheMode;

/// Room for the readahead of many VMs that share a file, so that a few which wait for the store hold
/// up no other.
pub const MAX_BACKGROUND_REQUESTS: u16 = 256;
const HEADER_BYTES: usize = size_of::<OutHeader>();

/// The kernel fails every request once all copies of this descriptor are closed.
#[derive(Debug)]
pub struct KernelConnection {
    device: File,
}

#[derive(Clone, Copy, Debug)]
pub enum Received {
    Message(Message),
    /// No request is waiting.
    Nothing,
    /// The mount is gone, and nobody has the file open.
    Unmounted,
}

impl KernelConnection {
    /// Takes the descriptor of a new mount, and answers the kernel's first request.
    pub fn greet(device: OwnedFd, cache: CacheMode) -> io::Result<Self> {
        let connection = Self::from(File::from(device));
        let mut buffer = vec![0; MAX_MESSAGE_BYTES];
        let Received::Message(Message {
            unique,
            operation: Operation::Init(offer),
        }) = connection.receive(buffer.as_mut_slice().into())?
        else {
            return Err(io::Error::other("the kernel did not greet us"));
        };

        let mut answers = connection.answers()?;
        answers.send(unique, Ok(terms(offer, cache)?.as_bytes()))?;
        rustix::io::ioctl_fionbio(&connection.device, true)?;
        Ok(connection)
    }

    /// Reads the next request into `buffer`, which has room for the longest. It never waits.
    #[inline]
    pub fn receive(&self, mut buffer: VolatileSlice<'_>) -> io::Result<Received> {
        let error = match self.device.as_fd().read_volatile(&mut buffer) {
            Ok(_) => return Ok(Received::Message(parse(buffer))),
            Err(VolatileMemoryError::IOError(error)) => error,
            Err(error) => return Err(io::Error::other(error)),
        };
        match Errno::from_io_error(&error) {
            // The last of these means that the request was withdrawn as we read it.
            Some(Errno::AGAIN | Errno::INTR | Errno::NOENT) => Ok(Received::Nothing),
            Some(Errno::NODEV | Errno::CONNABORTED) => Ok(Received::Unmounted),
            _ => Err(error),
        }
    }

    /// Sleeps until [`Self::receive`] has news.
    pub fn wait(&self) {
        let mut sources = [PollFd::new(&self.device, PollFlags::IN)];
        // A poll that fails only wakes us early.
        let _ = rustix::event::poll(&mut sources, None);
    }

    /// Makes the sending half.
    pub fn answers(&self) -> io::Result<Answers> {
        Ok(Answers {
            device: self.device.try_clone()?,
            buffer: MmapMut::map_anon(HEADER_BYTES + MAX_DATA_BYTES)?,
        })
    }
}

impl From<File> for KernelConnection {
    fn from(device: File) -> Self {
        Self { device }
    }
}

impl AsFd for KernelConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

/// Parses the message that was last read into `buffer`.
#[inline]
pub fn parse(buffer: VolatileSlice<'_>) -> Message {
    let mut head = [0; HEAD_BYTES];
    buffer.copy_to(&mut head);
    Message::parse(&head)
}

/// Our answer to what the kernel offers.
fn terms(offer: InitIn, cache: CacheMode) -> io::Result<InitOut> {
    if offer.major != MAJOR_VERSION {
        let message = format!("the kernel speaks version {} of FUSE", offer.major);
        return Err(io::Error::other(message));
    }

    let mut wanted = init_flags::ASYNC_READ | init_flags::BIG_WRITES | init_flags::MAX_PAGES;
    if cache == CacheMode::Writeback {
        wanted |= init_flags::WRITEBACK_CACHE;
    }
    let max_pages = MAX_DATA_BYTES / rustix::param::page_size();
    Ok(InitOut {
        major: MAJOR_VERSION,
        minor: MINOR_VERSION.min(offer.minor),
        max_readahead: offer.max_readahead,
        flags: wanted & offer.flags,
        max_background: MAX_BACKGROUND_REQUESTS,
        congestion_threshold: MAX_BACKGROUND_REQUESTS / 4 * 3,
        max_write: MAX_DATA_BYTES.try_into().map_err(io::Error::other)?,
        max_pages: max_pages.try_into().map_err(io::Error::other)?,
        ..InitOut::default()
    })
}

/// Sends answers to the kernel, each from the same buffer.
pub struct Answers {
    device: File,
    buffer: MmapMut,
}

impl Answers {
    /// Keeps the buffer in memory.
    ///
    /// If we are killed while the kernel copies an answer, it finishes the copy only from pages that
    /// are present, and otherwise fails the request. So no answer may come from a layer's mapping.
    pub fn lock_in_memory(&self) -> io::Result<()> {
        self.buffer.lock()
    }

    /// The place for an answer of `bytes`, which [`Self::send_prepared`] then sends.
    #[inline]
    pub fn prepare(&mut self, bytes: usize) -> &mut [u8] {
        &mut self.buffer[HEADER_BYTES..][..bytes]
    }

    #[inline]
    pub fn send_prepared(&mut self, unique: u64, bytes: usize) -> io::Result<()> {
        self.write(unique, 0, bytes)?;
        Ok(())
    }

    #[inline]
    pub fn send(&mut self, unique: u64, answer: Result<&[u8], Errno>) -> io::Result<()> {
        match answer {
            Ok(body) => {
                self.prepare(body.len()).copy_from_slice(body);
                self.write(unique, 0, body.len())?;
            }
            Err(errno) => {
                self.write(unique, -errno.raw_os_error(), 0)?;
            }
        }
        Ok(())
    }

    /// Whether the kernel still waits for the answer to a request.
    ///
    /// This answers an interrupt of that request. The kernel accepts that only for a request that it
    /// has handed out whole and that has no answer yet, and then does nothing more.
    pub fn is_awaited(&mut self, unique: u64) -> io::Result<bool> {
        self.write(unique | INTERRUPT_BIT, 0, 0)
    }

    /// Has the kernel ask for the file's attributes again.
    pub fn invalidate_attributes(&mut self) {
        let invalidate = InvalidateOut {
            ino: ROOT_NODE,
            off: -1,
            len: 0,
        };
        let body = invalidate.as_bytes();
        self.prepare(body.len()).copy_from_slice(body);
        // This fails after an unmount. After any other failure, the attributes soon expire anyway.
        let _ = self.write(0, NOTIFY_INVALIDATE, body.len());
    }

    /// Sends a header, and the body that is in the buffer. Returns false if the kernel knows no such
    /// request, as after an unmount.
    #[inline]
    fn write(&mut self, unique: u64, error: i32, body_bytes: usize) -> io::Result<bool> {
        let bytes = HEADER_BYTES + body_bytes;
        let len = bytes.try_into().map_err(io::Error::other)?;
        let header = OutHeader { len, error, unique };
        self.buffer[..HEADER_BYTES].copy_from_slice(header.as_bytes());

        match rustix::io::write(&self.device, &self.buffer[..bytes]) {
            Ok(_) => Ok(true),
            Err(Errno::NOENT | Errno::NODEV) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}
