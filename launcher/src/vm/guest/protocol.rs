//! What `run` and the guest's init say to each other, over one byte stream.
//!
//! A frame is a tag, a little-endian length, and that many bytes: data as it is, anything else as JSON.
//! The guest is not trusted. Its init lives on in each suspended VM, so every later release must speak [`VERSION`] to it.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// The version that a suspended VM is marked with.
pub const VERSION: u32 = 1;
/// Under Firecracker, the vsock port that the guest connects to, and on which it listens for each later connection.
pub const VSOCK_PORT: u32 = 1077;
/// The most data in one frame.
pub const MAX_DATA_BYTES: usize = 32 << 10;
/// How many frames of input may be on their way at a time.
pub const INPUT_WINDOW: usize = 8;
/// Room for the longest command line that Linux runs, as JSON.
const MAX_FRAME_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// Empty for a shell.
    pub command: Vec<OsString>,
    /// Each as `NAME=VALUE`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    /// If the command is to have one.
    pub terminal: Option<Terminal>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    /// The value of `TERM`.
    pub kind: String,
    /// Rows and columns.
    pub window: (u16, u16),
}

/// The host's first frame on each connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub hostname: String,
    pub now: SystemTime,
    /// For the kernel's random numbers, which the forks of one VM would otherwise share.
    pub seed: [u8; 16],
    /// Without it, the command that runs already goes on.
    pub start: Option<Start>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    // From the host.
    Greet(Box<Greeting>),
    /// The connection is about to be lost.
    Park,
    Input(Vec<u8>),
    InputEnded,
    /// Rows and columns.
    Resize(u16, u16),
    Signal(i32),
    // From the guest.
    Hello,
    /// The answer to a greeting.
    Running {
        has_terminal: bool,
    },
    /// The last frame on a connection.
    Parked,
    InputTaken,
    Output(Vec<u8>),
    Errors(Vec<u8>),
    /// The command has ended, and the filesystem is clean.
    Exit(u8),
    Failed(String),
}

impl Frame {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let json;
        let (tag, body) = match self {
            Self::Input(bytes) => (0, bytes),
            Self::Output(bytes) => (1, bytes),
            Self::Errors(bytes) => (2, bytes),
            other => {
                json = serde_json::to_vec(other)?;
                (3, &json)
            }
        };
        out.write_all(&[&[tag], &body.len().to_le_bytes()[..4], body].concat())
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut head = [0; 5];
        from.read_exact(&mut head)?;
        let [tag, length @ ..] = head;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = vec![0; length];
        from.read_exact(&mut body)?;
        Ok(match tag {
            0 => Self::Input(body),
            1 => Self::Output(body),
            2 => Self::Errors(body),
            _ => serde_json::from_slice(&body)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use snapblk_tests::messages::assert_released;

    use super::*;

    #[test]
    fn the_init_in_a_vm_of_the_first_release_is_still_understood() {
        assert_eq!(
            (VSOCK_PORT, MAX_DATA_BYTES, INPUT_WINDOW),
            (1077, 32 << 10, 8)
        );
        for bytes in [
            &b"\0\x02\0\0\0in"[..],
            b"\x01\x01\0\0\0o",
            b"\x02\0\0\0\0",
            b"\x03\x06\0\0\0\"Park\"",
        ] {
            let (frame, mut written) = (Frame::read(&mut &*bytes).unwrap(), Vec::new());
            frame.write(&mut written).unwrap();
            let tag = match frame {
                Frame::Input(_) => 0,
                Frame::Output(_) => 1,
                Frame::Errors(_) => 2,
                _ => 3,
            };
            assert_eq!((tag, &*written), (bytes[0], bytes));
        }
        assert_released::<Frame>(&[
            r#"{"Greet":{"hostname":"h","now":{"secs_since_epoch":1,"nanos_since_epoch":2},
                "seed":[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15],"start":{"command":[{"Unix":[115,104]}],
                "env":["A=b"],"workdir":null,"terminal":{"kind":"xterm","window":[24,80]}}}}"#,
            r#""InputEnded""#,
            r#"{"Resize":[24,80]}"#,
            r#"{"Signal":15}"#,
            r#""Hello""#,
            r#"{"Running":{"has_terminal":true}}"#,
            r#""Parked""#,
            r#""InputTaken""#,
            r#"{"Exit":0}"#,
            r#"{"Failed":"why"}"#,
        ]);
    }
}
