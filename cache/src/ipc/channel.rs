//! Messages and descriptors between our own processes, over a Unix stream socket.
//!
//! The protocols are private, but an upgrade mixes releases. Add optional fields freely, and raise
//! the version for any other change.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub use crate::model::serde_path as path;

const PROTOCOL_VERSION: u32 = 1;
/// The longest message, as JSON.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The longest message between two processes that trust each other.
const MAX_LONG_MESSAGE_BYTES: usize = 1 << 31;
const MAX_DESCRIPTORS: usize = 1024;
/// The kernel passes at most 253 descriptors at a time.
const DESCRIPTORS_PER_BATCH: usize = 250;

/// The start of each message. Its numbers are little-endian.
///
/// ```text
///  0  the protocol's version
///  4  the length of the body
///  8  the number of descriptors
/// 12  the body, as JSON
///     one byte for each batch of descriptors, to which the batch is attached
/// ```
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    version: U32,
    body_bytes: U32,
    descriptors: U32,
}

impl Header {
    fn new(body_bytes: usize, descriptors: usize, max_bytes: usize) -> io::Result<Self> {
        check_lengths(body_bytes, descriptors, max_bytes)?;
        let body_bytes = u32::try_from(body_bytes).map_err(io::Error::other)?;
        let descriptors = u32::try_from(descriptors).map_err(io::Error::other)?;
        Ok(Self {
            version: U32::new(PROTOCOL_VERSION),
            body_bytes: U32::new(body_bytes),
            descriptors: U32::new(descriptors),
        })
    }

    /// Reads a header, and refuses one of another version or with lengths past the limits.
    fn read(mut socket: &UnixStream, max_bytes: usize) -> io::Result<Self> {
        let mut header = Self::new_zeroed();
        socket.read_exact(header.as_mut_bytes())?;

        let version = header.version.get();
        if version != PROTOCOL_VERSION {
            return Err(io::Error::other(format!(
                "the other process speaks protocol {version}, and this one {PROTOCOL_VERSION}; \
                 restart the older one"
            )));
        }
        check_lengths(header.body_bytes(), header.descriptors(), max_bytes)?;
        Ok(header)
    }

    fn body_bytes(&self) -> usize {
        self.body_bytes.get() as usize
    }

    fn descriptors(&self) -> usize {
        self.descriptors.get() as usize
    }
}

/// One end of a connection.
#[derive(Debug)]
pub struct Channel(pub UnixStream);

impl Channel {
    /// The channel that a parent process handed over as our standard input.
    pub fn from_stdin() -> io::Result<Self> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        let is_socket = rustix::net::sockopt::socket_type(&socket).is_ok();
        if !is_socket {
            let message = "this program is started by snapblk, not by hand; see snapblk --help";
            return Err(io::Error::other(message));
        }
        Ok(Self(socket.into()))
    }

    /// Sends a message.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[])
    }

    /// Sends a message and descriptors.
    pub fn send_with(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        self.write_message(message, descriptors, MAX_MESSAGE_BYTES)
    }

    /// Like [`Self::send_with`], for a message that the other side takes with [`Self::receive_long`].
    pub fn send_long(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        self.write_message(message, descriptors, MAX_LONG_MESSAGE_BYTES)
    }

    fn write_message(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
        max_bytes: usize,
    ) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let header = Header::new(body.len(), descriptors.len(), max_bytes)?;
        send(&self.0, &[header.as_bytes(), &body].concat(), &[])?;

        for batch in descriptors.chunks(DESCRIPTORS_PER_BATCH) {
            send(&self.0, &[0], batch)?;
        }
        Ok(())
    }

    /// Receives a message, or `None` once the other side has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        let received = self.receive_with()?;
        Ok(received.map(|(message, _descriptors)| message))
    }

    /// Receives a message and its descriptors, or `None` once the other side has gone.
    pub fn receive_with<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<File>)>> {
        unless_hung_up(self.read_message(MAX_MESSAGE_BYTES))
    }

    /// Like [`Self::receive_with`], from a process that may make us allocate as much as it likes.
    pub fn receive_long<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<File>)>> {
        unless_hung_up(self.read_message(MAX_LONG_MESSAGE_BYTES))
    }

    fn read_message<T: DeserializeOwned>(&self, max_bytes: usize) -> io::Result<(T, Vec<File>)> {
        let mut socket = &self.0;
        let header = Header::read(socket, max_bytes)?;
        let mut body = vec![0; header.body_bytes()];
        socket.read_exact(&mut body)?;

        let mut descriptors = Vec::new();
        let batches = header.descriptors().div_ceil(DESCRIPTORS_PER_BATCH);
        for _ in 0..batches {
            receive(socket, &mut [0], &mut descriptors)?;
        }

        let message = serde_json::from_slice(&body).map_err(io::Error::other)?;
        let files = descriptors.into_iter().map(File::from).collect();
        Ok((message, files))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn check_lengths(bytes: usize, descriptors: usize, max_bytes: usize) -> io::Result<()> {
    if bytes > max_bytes || descriptors > MAX_DESCRIPTORS {
        return Err(io::Error::other(format!(
            "a message of {bytes} bytes and {descriptors} descriptors is too long"
        )));
    }
    Ok(())
}

fn unless_hung_up<T>(received: io::Result<T>) -> io::Result<Option<T>> {
    match received {
        Ok(received) => Ok(Some(received)),
        Err(error) if is_hang_up(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether an error only means that the other side has gone.
pub fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// Sends all of `bytes`, with the descriptors attached to the first byte.
pub fn send(
    socket: &UnixStream,
    mut bytes: &[u8],
    mut descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut space =
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_PER_BATCH))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            let fits = control.push(SendAncillaryMessage::ScmRights(descriptors));
            if !fits {
                return Err(io::Error::other("too many descriptors for one message"));
            }
        }

        let slices = [IoSlice::new(bytes)];
        let sent = retry_on_intr(|| {
            rustix::net::sendmsg(socket, &slices, &mut control, SendFlags::NOSIGNAL)
        })?;

        bytes = &bytes[sent..];
        descriptors = &[];
    }
    Ok(())
}

/// Fills `bytes`, and appends the descriptors that come with them to `descriptors`.
pub fn receive(
    socket: &UnixStream,
    mut bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut space =
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_PER_BATCH))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut slices = [IoSliceMut::new(bytes)];
        let received = retry_on_intr(|| {
            rustix::net::recvmsg(socket, &mut slices, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;

        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = message {
                descriptors.extend(passed);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::other(
                "descriptors were dropped; raise the limit on open files (ulimit -n)",
            ));
        }
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes = &mut bytes[received.bytes..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn more_descriptors_than_the_kernel_passes_at_once_arrive_whole() {
        let (near, far) = UnixStream::pair().unwrap();
        let file = tempfile::tempfile().unwrap();
        Channel(near)
            .send_with(&"hello", &[file.as_fd(); 300])
            .unwrap();
        let far = Channel(far);
        let (text, files) = far.receive_with::<String>().unwrap().unwrap();
        assert_eq!((text.as_str(), files.len()), ("hello", 300));
        assert!(far.receive::<String>().unwrap().is_none());
    }

    #[test]
    fn another_version_or_a_huge_length_is_refused() {
        for (head, cause) in [
            ([2, 0, 0], "protocol 2"),
            ([1, u32::MAX, 0], "too long"),
            ([1, 0, 9999], "too long"),
        ] {
            let (mut near, far) = UnixStream::pair().unwrap();
            near.write_all(&head.map(u32::to_le_bytes).concat())
                .unwrap();
            assert!(
                Channel(far)
                    .receive::<String>()
                    .unwrap_err()
                    .to_string()
                    .contains(cause)
            );
        }
    }
}
