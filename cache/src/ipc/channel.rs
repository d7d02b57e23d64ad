//! Messages and descriptors between our own processes, over a Unix stream socket.
//!
//! A message is three little-endian words (protocol version, length, number of descriptors), that
//! many bytes of JSON, and one byte for each batch of descriptors. The protocols are private, but an
//! upgrade mixes releases: add optional fields freely, and raise the version for anything else.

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

use crate::model::format::u32_at;
pub use crate::model::serde_path as path;

const PROTOCOL_VERSION: u32 = 1;
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_DESCRIPTORS: usize = 1024;
/// The kernel passes at most 253 descriptors at a time.
const BATCH: usize = 250;

/// One end of a connection.
#[derive(Debug)]
pub struct Channel(pub UnixStream);

impl Channel {
    /// The channel that a parent process handed over as our standard input.
    pub fn from_stdin() -> io::Result<Self> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        rustix::net::sockopt::socket_type(&socket).map_err(|_| {
            io::Error::other("this program is started by snapblk, not by hand; see snapblk --help")
        })?;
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
        let body = serde_json::to_vec(message)?;
        check_lengths(body.len(), descriptors.len())?;
        let mut bytes = PROTOCOL_VERSION.to_le_bytes().to_vec();
        for length in [body.len(), descriptors.len()] {
            bytes.extend(
                u32::try_from(length)
                    .map_err(io::Error::other)?
                    .to_le_bytes(),
            );
        }
        bytes.extend(body);
        send(&self.0, &bytes, &[])?;
        descriptors
            .chunks(BATCH)
            .try_for_each(|batch| send(&self.0, &[0], batch))
    }

    /// Receives a message, or `None` once the other side has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        Ok(self.receive_with()?.map(|(message, _)| message))
    }

    /// Receives a message and its descriptors, or `None` once the other side has gone.
    pub fn receive_with<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<File>)>> {
        match self.read_message() {
            Err(error) if is_hang_up(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    fn read_message<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<File>)> {
        let mut head = [0; 12];
        (&self.0).read_exact(&mut head)?;
        let (version, bytes, count) = (
            u32_at(&head, 0),
            u32_at(&head, 4) as usize,
            u32_at(&head, 8) as usize,
        );
        if version != PROTOCOL_VERSION {
            return Err(io::Error::other(format!(
                "the other process speaks protocol {version}, and this one {PROTOCOL_VERSION}; restart the older one"
            )));
        }
        check_lengths(bytes, count)?;
        let mut body = vec![0; bytes];
        (&self.0).read_exact(&mut body)?;
        let mut descriptors = Vec::new();
        for _ in 0..count.div_ceil(BATCH) {
            receive(&self.0, &mut [0], &mut descriptors)?;
        }
        let message = serde_json::from_slice(&body).map_err(io::Error::other)?;
        Ok((message, descriptors.into_iter().map(File::from).collect()))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn check_lengths(bytes: usize, descriptors: usize) -> io::Result<()> {
    if bytes > MAX_MESSAGE_BYTES || descriptors > MAX_DESCRIPTORS {
        return Err(io::Error::other(format!(
            "a message of {bytes} bytes and {descriptors} descriptors is too long"
        )));
    }
    Ok(())
}

/// Whether an error only means that the other side has gone.
pub fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// Sends all of `bytes`, with the descriptors attached to the first.
pub fn send(
    socket: &UnixStream,
    mut bytes: &[u8],
    mut descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let slices = [IoSlice::new(bytes)];
        let sent = retry_on_intr(|| {
            rustix::net::sendmsg(socket, &slices, &mut control, SendFlags::NOSIGNAL)
        })?;
        (bytes, descriptors) = (&bytes[sent..], &[]);
    }
    Ok(())
}

/// Fills `bytes`, and adds any descriptors that come with them.
pub fn receive(
    socket: &UnixStream,
    mut bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            rustix::net::recvmsg(
                socket,
                &mut [IoSliceMut::new(bytes)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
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
