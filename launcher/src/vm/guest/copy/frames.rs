//! Carries a tar in frames, so that its sender can end it with an error at any point.

use std::io::{self, BufWriter, Cursor, Read, Write};

use snapblk_cache::{Code, Error, Result};

use crate::vm::guest::protocol::{Frame, MAX_DATA_BYTES, Totals, printable};

/// More than the padding that any tar ends with.
const MAX_PADDING_BYTES: u64 = 16 << 10;
const CUT_SHORT: &str = "the VM stopped, or was suspended, before the copy was complete";

pub struct FrameWriter<W> {
    stream: W,
}

impl<W: Write> FrameWriter<W> {
    pub fn buffered(stream: W) -> BufWriter<Self> {
        BufWriter::with_capacity(MAX_DATA_BYTES, Self { stream })
    }
}

impl<W: Write> Write for FrameWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = bytes.len().min(MAX_DATA_BYTES);
        Frame::Output(bytes[..length].to_vec()).write(&mut self.stream)?;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

pub struct FrameReader<R> {
    stream: R,
    bytes: Cursor<Vec<u8>>,
    /// How the sender has ended the tar, once it has.
    end: Option<Result<Totals>>,
}

impl<R: Read> FrameReader<R> {
    pub fn new(stream: R) -> Self {
        Self {
            stream,
            bytes: Cursor::default(),
            end: None,
        }
    }

    pub fn failure(&self) -> Option<Error> {
        self.end.clone()?.err()
    }

    /// Returns what the sender has counted. Call it after the tar's last entry.
    pub fn finish(mut self) -> Result<Totals> {
        io::copy(&mut self.by_ref().take(MAX_PADDING_BYTES), &mut io::sink())?;
        self.end
            .unwrap_or_else(|| Err(Code::Failed.error("the archive goes on after its end")))
    }
}

impl<R: Read> Read for FrameReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.bytes.read(buffer)?;
            if length > 0 || buffer.is_empty() || self.end.is_some() {
                return Ok(length);
            }
            match Frame::read(&mut self.stream) {
                Ok(Frame::Output(bytes)) => self.bytes = Cursor::new(bytes),
                Ok(Frame::Copied(result)) => self.end = Some(result.map_err(distrust)),
                Ok(_) | Err(_) => self.end = Some(Err(Code::Failed.error(CUT_SHORT))),
            }
        }
    }
}

/// Keeps of the other side's error only what is safe to show, and a code that a copy can have.
pub fn distrust(error: Error) -> Error {
    let code = match error.code {
        Code::Usage | Code::NotFound | Code::NoSpace => error.code,
        _ => Code::Failed,
    };
    code.error(printable(&error.message))
}
