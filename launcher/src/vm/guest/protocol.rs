//! What `run` and the guest's init say to each other, over one byte stream.
//!
//! A frame is a tag, a little-endian length, and that many bytes. Input and output are sent as they
//! are, and every other frame as JSON.
//!
//! The guest is not trusted. Its init lives on in each suspended VM, so every later release must
//! speak [`VERSION`] to it, and no name that is serialized here may change.
//!
//! An init or a host of the first release hangs up on a frame that it does not know. So each side
//! first says that it has streams, with [`Greeting::open_streams`] and [`Frame::HasStreams`].

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::time::{Duration, SystemTime};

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
/// How many frames of output a guest may send to a host that has streams, before that has taken the first.
pub const OUTPUT_WINDOW: usize = 8;
/// The most bytes of a stream in one frame.
pub const MAX_CHUNK_BYTES: usize = 64 << 10;
/// The exit status of a command that has outlasted its timeout.
pub const TIMED_OUT: u8 = 124;
/// The most that is shown of a guest's message.
const MAX_MESSAGE_CHARACTERS: usize = 4096;
/// Room for the longest command line that Linux runs, as JSON.
const MAX_FRAME_BYTES: usize = 16 << 20;

const INPUT_TAG: u8 = 0;
const OUTPUT_TAG: u8 = 1;
const ERRORS_TAG: u8 = 2;
const JSON_TAG: u8 = 3;
/// The body is the stream's ID, and then the bytes.
const STREAM_TAG: u8 = 4;

pub type StreamId = u128;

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
    /// The same for a command with a user or a timeout, which the first release would ignore in a `Greet`.
    GreetWithLimits(Box<Greeting>),
    /// Asks the guest to end the connection between two frames, since a suspend will break it.
    Park,
    /// Bytes for the command's standard input.
    #[serde(skip)]
    Input(Vec<u8>),
    InputEnded,
    Resize(WindowSize),
    /// A signal for the command's process group.
    Signal(i32),
    /// One frame of output has been passed on, so the guest may send another.
    OutputTaken,
    StreamOpened(StreamId, Box<Task>),

    // These come from both sides.
    #[serde(skip)]
    StreamData(StreamId, Vec<u8>),
    /// Part of the stream's window has been read, and may be filled again.
    StreamTaken(StreamId),
    StreamClosed(StreamId),

    // These are sent only within the stream of a task.
    Frozen,
    Thaw,
    /// The answer to [`Frame::Thaw`], if the filesystems were frozen until then.
    Thawed,
    /// Ends the archive of a copy. A guest that receives one also answers with this.
    Copied(snapblk_cache::Result<Totals>),

    // These come from the guest.
    /// The guest has booted. It says this once, before the first greeting.
    Hello,
    /// Comes before the answer to a greeting that has [`Greeting::open_streams`].
    HasStreams,
    /// The answer to a greeting.
    Running {
        has_terminal: bool,
    },
    /// The answer to [`Frame::Park`], and the last frame on its connection.
    Parked,
    /// One frame of input has been written to the command, so the host may send another.
    InputTaken,
    /// Bytes from the command's standard output, or from its terminal.
    #[serde(skip)]
    Output(Vec<u8>),
    /// Bytes from the command's standard error.
    #[serde(skip)]
    Errors(Vec<u8>),
    /// The command has ended with this status, and the filesystem is clean.
    Exit(u8),
    /// The init itself has failed, for this reason.
    Failed(String),
}

/// What a stream is for. Its bytes are frames too, which `run` passes on unread.
#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// Runs a command. The stream carries the same frames as the console of the guest's own command.
    Exec(Start),
    /// Freezes the filesystems, until [`Frame::Thaw`] or the end of the stream.
    Freeze,
    /// Sends the file or the folder at this path.
    Send(OsString),
    Receive(CopyTarget),
}

/// Where a copy goes.
#[derive(Debug, Serialize, Deserialize)]
pub struct CopyTarget {
    pub path: OsString,
    /// If `path` is a folder, the copy gets this name in it. Without one, it is merged into that folder.
    pub name: Option<OsString>,
}

/// What a copy consists of.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    /// Files, folders and symbolic links.
    pub files: u64,
    /// The length of the files' contents.
    pub bytes: u64,
    /// The sockets, pipes and devices that were left out.
    pub skipped: u64,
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
    /// The streams that go on from an earlier connection. This is `None` from a host without streams.
    #[serde(default)]
    pub open_streams: Option<Vec<StreamId>>,
}

impl Greeting {
    /// A greeting with the present time, and a fresh seed.
    pub fn new(hostname: String, start: Option<Start>) -> Self {
        Self {
            hostname,
            now: SystemTime::now(),
            seed: random_bits().to_le_bytes(),
            start,
            open_streams: None,
        }
    }
}

/// A command, and what to run it with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
    /// `USER[:GROUP]`, each a name or an ID. The default is root.
    #[serde(default)]
    pub user: Option<String>,
    /// After this long, the command's process group is killed.
    #[serde(default)]
    pub timeout: Option<Duration>,
}

impl Start {
    /// Takes the environment, the folder and the user of `base`, as far as this does not set them.
    #[must_use]
    pub fn inherit(self, base: Self) -> Self {
        Self {
            env: [base.env, self.env].concat(),
            workdir: self.workdir.or(base.workdir),
            user: self.user.or(base.user),
            ..self
        }
    }

    /// The folder to start in, if it names one.
    pub fn folder(&self) -> Option<&str> {
        self.workdir.as_deref().filter(|folder| !folder.is_empty())
    }

    pub fn has_limits(&self) -> bool {
        self.user.is_some() || self.timeout.is_some()
    }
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
            Self::StreamData(id, bytes) => write_frame(
                writer,
                STREAM_TAG,
                &[&id.to_le_bytes(), &bytes[..]].concat(),
            ),
            other => write_frame(writer, JSON_TAG, &serde_json::to_vec(other)?),
        }
    }

    pub fn read(reader: &mut impl Read) -> io::Result<Self> {
        let mut bytes = [0; size_of::<Header>()];
        reader.read_exact(&mut bytes)?;
        let header: Header = zerocopy::transmute!(bytes);

        let body_bytes = header.body_bytes.get() as usize;
        let max_bytes = match header.tag {
            INPUT_TAG | OUTPUT_TAG | ERRORS_TAG => MAX_DATA_BYTES,
            STREAM_TAG => size_of::<StreamId>() + MAX_CHUNK_BYTES,
            _ => MAX_FRAME_BYTES,
        };
        if body_bytes > max_bytes {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = vec![0; body_bytes];
        reader.read_exact(&mut body)?;

        Ok(match header.tag {
            INPUT_TAG => Self::Input(body),
            OUTPUT_TAG => Self::Output(body),
            ERRORS_TAG => Self::Errors(body),
            STREAM_TAG => {
                let (id, bytes) = body.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
                Self::StreamData(StreamId::from_le_bytes(*id), bytes.to_vec())
            }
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

/// Makes a guest's message safe to show on a terminal.
pub fn printable(message: &str) -> String {
    let mut text = String::new();
    for character in message.chars().take(MAX_MESSAGE_CHARACTERS) {
        match character {
            '"' | '\'' | '\\' => text.push(character),
            _ => text.extend(character.escape_debug()),
        }
    }
    text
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

    #[test]
    fn the_messages_of_streams_keep_their_names() {
        assert_released::<Frame>(&[
            r#"{"GreetWithLimits":{"hostname":"h","now":{"secs_since_epoch":1,"nanos_since_epoch":2},
                "seed":[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15],"start":null,"open_streams":[1]}}"#,
            r#""HasStreams""#,
            r#""OutputTaken""#,
            r#"{"StreamOpened":[1,{"Exec":{"command":[],"env":[],"workdir":null,"terminal":null,
                "user":"a:b","timeout":{"secs":1,"nanos":0}}}]}"#,
            r#"{"StreamOpened":[1,"Freeze"]}"#,
            r#"{"StreamOpened":[1,{"Send":{"Unix":[47]}}]}"#,
            r#"{"StreamOpened":[1,{"Receive":{"path":{"Unix":[47]},"name":{"Unix":[97]}}}]}"#,
            r#"{"StreamTaken":1}"#,
            r#"{"StreamClosed":1}"#,
            r#""Frozen""#,
            r#""Thaw""#,
            r#""Thawed""#,
            r#"{"Copied":{"Ok":{"files":1,"bytes":2,"skipped":3}}}"#,
            r#"{"Copied":{"Err":{"code":"not_found","message":"why"}}}"#,
        ]);
    }
}
