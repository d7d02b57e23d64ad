//! Undoes gzip or zstd, whichever a stream turns out to be.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::GzDecoder;
use snapblk_cache::{Code, Error, Result};

use super::stream::{unwrap_error, wrap_error};

const BUFFER_BYTES: usize = 256 << 10;
const MAGIC_BYTES: u64 = 4;

/// Returns a reader of the decompressed bytes. A stream that is not compressed passes through.
///
/// `source` must wrap its errors with [`wrap_error`], or they are reported as damage in the data.
pub fn decompress<'a>(mut source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    let mut start = source.by_ref().take(MAGIC_BYTES);
    start.read_to_end(&mut magic).map_err(unwrap_error)?;

    let whole = io::Cursor::new(magic.clone()).chain(source);
    let whole = BufReader::with_capacity(BUFFER_BYTES, whole);
    match magic[..] {
        [0x1f, 0x8b, 0x08, _] => Ok(Box::new(Decoder {
            method: "gzip",
            inner: GzipMembers {
                current: Some(GzDecoder::new(whole)),
            },
        })),
        // A zstd stream starts with a frame of data, or with one that a decoder skips.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Ok(Box::new(Decoder {
            method: "zstd",
            inner: zstd::Decoder::with_buffer(whole)?,
        })),
        _ => Ok(Box::new(whole)),
    }
}

/// Decodes any number of gzip members. It skips zeroes between and after them, with which bsdtar
/// pads its output.
struct GzipMembers<R> {
    /// This is `None` once the stream has ended.
    current: Option<GzDecoder<R>>,
}

impl<R: BufRead> Read for GzipMembers<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.current {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }

            let has_more = skip_zeroes(member.get_mut())?;
            let finished = self.current.take();
            if has_more {
                self.current = finished.map(|member| GzDecoder::new(member.into_inner()));
            }
        }
        Ok(0)
    }
}

/// Returns whether anything follows the zeroes.
fn skip_zeroes(source: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let buffered = source.fill_buf()?;
        let zeroes = buffered.iter().take_while(|&&byte| byte == 0).count();
        if zeroes == 0 {
            return Ok(!buffered.is_empty());
        }
        source.consume(zeroes);
    }
}

/// Reports a decoder's own errors as damage, and lets those of its source through.
struct Decoder<R> {
    method: &'static str,
    inner: R,
}

impl<R> Decoder<R> {
    fn explain(&self, error: io::Error) -> Error {
        match error.downcast::<Error>() {
            Ok(from_source) => from_source,
            Err(own) => Code::Corrupt.error(format!(
                "its {} stream is damaged or cut short ({own}); get a sound copy",
                self.method
            )),
        }
    }
}

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.inner.read(buffer);
        result.map_err(|error| wrap_error(self.explain(error)))
    }
}
