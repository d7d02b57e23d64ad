//! A vhost-user message, understood just well enough to pass it on and to remember it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use snapblk_cache::ipc::channel;
use vhost::vhost_user::message::{
    FrontendReq, MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE, VhostUserHeaderFlag,
};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The version of vhost-user, which lies in the lowest bits of the flags.
const VERSION: u32 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    code: U32,
    flags: U32,
    body_bytes: U32,
}

#[derive(Debug)]
pub struct Message {
    pub code: u32,
    pub flags: u32,
    pub body: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Message {
    pub fn new(code: impl Into<u32>, body: Vec<u8>) -> Self {
        Self {
            code: code.into(),
            flags: VERSION,
            body,
            descriptors: Vec::new(),
        }
    }

    pub fn receive(socket: &UnixStream) -> io::Result<Self> {
        let mut header = Header::new_zeroed();
        let mut descriptors = Vec::new();
        channel::receive(socket, header.as_mut_bytes(), &mut descriptors)?;

        let body_bytes = header.body_bytes.get() as usize;
        if body_bytes > MAX_MSG_SIZE || descriptors.len() > MAX_ATTACHED_FD_ENTRIES {
            return Err(io::Error::other(
                "it sent something that is not a vhost-user message",
            ));
        }

        // Descriptors belong with the header. Any that come with the body are closed.
        let mut body = vec![0; body_bytes];
        channel::receive(socket, &mut body, &mut Vec::new())?;
        Ok(Self {
            code: header.code.get(),
            flags: header.flags.get(),
            body,
            descriptors,
        })
    }

    pub fn send(&self, socket: &UnixStream) -> io::Result<()> {
        let body_bytes = u32::try_from(self.body.len()).map_err(io::Error::other)?;
        let header = Header {
            code: self.code.into(),
            flags: self.flags.into(),
            body_bytes: body_bytes.into(),
        };
        let bytes = [header.as_bytes(), &self.body].concat();
        let descriptors: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
        channel::send(socket, &bytes, &descriptors)
    }

    /// The kind of request, unless it is one that we do not know.
    pub fn request(&self) -> Option<FrontendReq> {
        self.code.try_into().ok()
    }

    /// An answer to this message.
    pub fn reply(&self, body: Vec<u8>) -> Self {
        Self {
            flags: VERSION | VhostUserHeaderFlag::REPLY.bits(),
            ..Self::new(self.code, body)
        }
    }

    /// The answer that says that this message has succeeded.
    pub fn acknowledgement(&self) -> Self {
        self.reply(0u64.to_le_bytes().to_vec())
    }

    /// Whether the sender asks for an acknowledgement, which counts only once REPLY_ACK is agreed.
    pub fn asks_for_ack(&self) -> bool {
        self.flags & VhostUserHeaderFlag::NEED_REPLY.bits() != 0
    }

    /// The same message, asking for no acknowledgement.
    pub fn without_ack(self) -> Self {
        Self {
            flags: self.flags & !VhostUserHeaderFlag::NEED_REPLY.bits(),
            ..self
        }
    }

    /// The value of a message whose body is one number, such as features or an acknowledgement.
    pub fn value(&self) -> u64 {
        self.word(0)
    }

    /// The queue that a message about a ring is for. Every such body starts with its index.
    pub fn queue_index(&self) -> u8 {
        self.body.first().copied().unwrap_or(0)
    }

    /// The guest address of the region that a message adds or removes. It follows a word of padding.
    pub fn region_address(&self) -> u64 {
        self.word(1)
    }

    /// One of the body's 64-bit words. Bytes that the body lacks count as zero.
    fn word(&self, index: usize) -> u64 {
        let mut word = [0; 8];
        if let Some(bytes) = self.body.chunks(word.len()).nth(index) {
            word[..bytes.len()].copy_from_slice(bytes);
        }
        u64::from_le_bytes(word)
    }
}
