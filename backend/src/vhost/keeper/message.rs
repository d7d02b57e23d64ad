//! A vhost-user message, understood just well enough to pass it on and to remember it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use snapblk_cache::ipc::channel;
use snapblk_cache::model::format::u32_at;
use vhost::vhost_user::message::{
    FrontendReq, MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE, VhostUserHeaderFlag,
};

const VERSION: u32 = 1;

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
        let (mut head, mut descriptors) = ([0; 12], Vec::new());
        channel::receive(socket, &mut head, &mut descriptors)?;
        let bytes = u32_at(&head, 8) as usize;
        if bytes > MAX_MSG_SIZE || descriptors.len() > MAX_ATTACHED_FD_ENTRIES {
            return Err(io::Error::other(
                "it sent something that is not a vhost-user message",
            ));
        }
        let mut body = vec![0; bytes];
        channel::receive(socket, &mut body, &mut Vec::new())?;
        Ok(Self {
            code: u32_at(&head, 0),
            flags: u32_at(&head, 4),
            body,
            descriptors,
        })
    }

    pub fn send(&self, socket: &UnixStream) -> io::Result<()> {
        let head = [
            self.code,
            self.flags,
            self.body.len().try_into().map_err(io::Error::other)?,
        ];
        let bytes = [head.map(u32::to_le_bytes).as_flattened(), &self.body].concat();
        channel::send(
            socket,
            &bytes,
            &self.descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )
    }

    pub fn request(&self) -> Option<FrontendReq> {
        self.code.try_into().ok()
    }

    /// The answer to this message.
    pub fn reply(&self, body: Vec<u8>) -> Self {
        Self {
            flags: VERSION | VhostUserHeaderFlag::REPLY.bits(),
            ..Self::new(self.code, body)
        }
    }

    /// Whether the sender asks for an acknowledgement, which counts only once REPLY_ACK is agreed.
    pub fn asks_for_ack(&self) -> bool {
        self.flags & VhostUserHeaderFlag::NEED_REPLY.bits() != 0
    }

    /// The same message, asking for no acknowledgement.
    pub fn unacknowledged(self) -> Self {
        Self {
            flags: self.flags & !VhostUserHeaderFlag::NEED_REPLY.bits(),
            ..self
        }
    }

    /// The little-endian number in these bytes of the body. Bytes that it lacks count as zero.
    pub fn number(&self, bytes: std::ops::Range<usize>) -> u64 {
        bytes.rev().fold(0, |number, at| {
            number << 8 | u64::from(self.body.get(at).copied().unwrap_or(0))
        })
    }
}
