//! What `run` and the guest's init say to each other, over one byte stream.
//!
//! A frame is a tag, a little-endian length, and that many bytes. Input and output are sent as they
//! are, and every other frame as JSON.
//!
//! The guest is not trusted. Its init lives on in each suspended VM, so every later release must
//! speak [`VERSION`] to it, and no name that is serialized here may change.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use snapblk_cache::model::id::random_bits;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The version that a suspended VM is marked with.
pub const VERSION: u32 = 1;
/// The kernel parameter that makes the guest use vsock, and not a virtio serial port.
pub const USE_VSOCK: &str = "SNAPBLK_VSOCK";
/// The vsock port that the guest first connects to, and on which it listens for later connections.
pub const VSOCK_PORT: u32 = 1077;
/// The most input or output in one frame.
pub const MAX_DATA_BYTES: usize = 32 << 10;
/// How many frames of input the host may send before the guest has taken the first.
pub const INPUT_WINDOW: usize = 8;
/// Room for the longest command line that Linux runs, as JSON.
const MAX_FRAME_BYTES: usize = 16 << 20;

const INPUT_TAG: u8 = 0;
const OUTPUT_TAG: u8 = 1;
const ERRORS_TAG: u8 = 2;
const JSON_TAG: u8 = 3;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    tag: u8,
    body_bytes: U32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    // These come from the host.
    /// The first frame on each connection.
    Greet(Box<Greeting>),
    /// Asks the guest to end the connection between two frames, since a suspend will break it.
    Park,
    /// Bytes for the command's standard input.
    Input(Vec<u8>),
    InputEnded,
    Resize(WindowSize),
    /// A signal for the command's process group.
    Signal(i32),

    // These come from the guest.
    /// The guest has booted. It says this once, before the first greeting.
    Hello,
    /// The answer to a greeting.
    Running {
        has_terminal: bool,
    },
    /// The answer to [`Frame::Park`], and the last frame on its connection.
    Parked,
    /// One frame of input has been written to the command, so the host may send another.
    InputTaken,
    /// Bytes from the command's standard output, or from its terminal.
    Output(Vec<u8>),
    /// Bytes from the command's standard error.
    Errors(Vec<u8>),
    /// The command has ended with this status, and the filesystem is clean.
    Exit(u8),
    /// The init itself has failed, for this reason.
    Failed(String),
}

/// What a guest needs to know after a boot or a resume.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub hostname: String,
    pub now: SystemTime,
    /// Entropy for the kernel, whose random numbers the forks of one VM would otherwise share.
    pub seed: [u8; 16],
    /// A command to start. Without one, the command that is running goes on.
    pub start: Option<Start>,
}

impl Greeting {
    /// A greeting with the present time, and a fresh seed.
    pub fn new(hostname: String, start: Option<Start>) -> Self {
        Self {
            hostname,
            now: SystemTime::now(),
            seed: random_bits().to_le_bytes(),
            start,
        }
    }
}

/// A command, and what to run it with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// The program and its arguments. If this is empty, a shell runs.
    pub command: Vec<OsString>,
    /// Variables, each as `NAME=VALUE`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    /// Without a terminal, the command runs on pipes.
    pub terminal: Option<Terminal>,
    /// What to mount before the guest's first command. An init of the first release ignores this, but
    /// only a guest that has just booted is sent any.
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    /// Like the volumes, this counts only for the first command.
    #[serde(default)]
    pub disk: DiskFacts,
}

/// What only the host knows of the disk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DiskFacts {
    /// Whether it descends from a container image.
    pub is_container: bool,
    /// Nothing has been written to it from this byte on.
    pub data_end: Option<u64>,
}

/// Where a volume is mounted. The first is the drive after the disk, and so on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeMount {
    pub path: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    /// The value of `TERM`.
    pub kind: String,
    pub window: WindowSize,
}

/// The size of a terminal, which is sent as `[rows, columns]`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "[u16; 2]", into = "[u16; 2]")]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

impl From<[u16; 2]> for WindowSize {
    fn from([rows, columns]: [u16; 2]) -> Self {
        Self { rows, columns }
    }
}

impl From<WindowSize> for [u16; 2] {
    fn from(size: WindowSize) -> Self {
        [size.rows, size.columns]
    }
}

impl Frame {
    pub fn write(&self, writer: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Input(bytes) => write_frame(writer, INPUT_TAG, bytes),
            Self::Output(bytes) => write_frame(writer, OUTPUT_TAG, bytes),
            Self::Errors(bytes) => write_frame(writer, ERRORS_TAG, bytes),
            other => write_frame(writer, JSON_TAG, &serde_json::to_vec(other)?),
        }
    }

    pub fn read(reader: &mut impl Read) -> io::Result<Self> {
        let mut bytes = [0; size_of::<Header>()];
        reader.read_exact(&mut bytes)?;
        let header: Header = zerocopy::transmute!(bytes);

        let body_bytes = header.body_bytes.get() as usize;
        if body_bytes > MAX_FRAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = vec![0; body_bytes];
        reader.read_exact(&mut body)?;

        Ok(match header.tag {
            INPUT_TAG => Self::Input(body),
            OUTPUT_TAG => Self::Output(body),
            ERRORS_TAG => Self::Errors(body),
            _ => serde_json::from_slice(&body)?,
        })
    }
}

fn write_frame(writer: &mut impl Write, tag: u8, body: &[u8]) -> io::Result<()> {
    let body_bytes = u32::try_from(body.len()).map_err(io::Error::other)?;
    let header = Header {
        tag,
        body_bytes: body_bytes.into(),
    };
    writer.write_all(&[header.as_bytes(), body].concat())
}

/// The exit status that a shell reports for a command that this signal has killed.
pub fn status_of_signal(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(u8::MAX)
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
