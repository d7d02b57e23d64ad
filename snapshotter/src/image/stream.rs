//! Streams of bytes: decompressing them, counting them, and keeping them in files without a name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use flate2::bufread::GzDecoder;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, index, nonzero_runs};
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Error, Result};

use crate::progress::Progress;

const STEP_BYTES: usize = 256 << 10;

/// Carries an error of ours through [`Read`], and through any decoder on top, with its code.
pub fn carried(error: impl Into<Error>) -> io::Error {
    io::Error::other(error.into())
}

/// The error that [`carried`] was given, if it was.
pub fn unwrapped(error: io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(Error::from)
}

/// A part of a file, read without moving the file's own position.
pub struct Slice<'a>(pub &'a File, pub Range<u64>);

impl Read for Slice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, left) = self;
        let wanted = buffer.len().min(index(left.end - left.start));
        let count = file.read_at(&mut buffer[..wanted], left.start)?;
        left.start += count as u64;
        Ok(count)
    }
}

/// Reports what is read as progress.
pub struct Counted<'a, R>(pub R, pub &'a Progress);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self
            .0
            .read(buffer)
            .map_err(|error| carried(unwrapped(error)))?;
        self.1.advance(count as u64).map_err(carried)?;
        Ok(count)
    }
}

/// Undoes gzip or zstd, and passes anything else through. An error that `source` has not
/// [`carried`] is taken for the decoder's own.
pub fn decompressed<'a>(mut source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source
        .by_ref()
        .take(4)
        .read_to_end(&mut magic)
        .map_err(unwrapped)?;
    let mut whole = BufReader::with_capacity(STEP_BYTES, io::Cursor::new(magic).chain(source));
    Ok(match whole.fill_buf().map_err(unwrapped)? {
        [0x1f, 0x8b, 8, _] => Box::new(Decoded("gzip", Gzip(Some(GzDecoder::new(whole))))),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(Decoded("zstd", zstd::Decoder::with_buffer(whole)?))
        }
        _ => Box::new(whole),
    })
}

/// Any number of members, with the zeroes between and after them that bsdtar pads its output with.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            match member.read(buffer)? {
                0 if !buffer.is_empty() => {}
                count => return Ok(count),
            }
            let rest = member.get_mut().fill_buf()?;
            match rest.iter().take_while(|&&byte| byte == 0).count() {
                0 if rest.is_empty() => self.0 = None,
                0 => {
                    self.0 = self
                        .0
                        .take()
                        .map(|member| GzDecoder::new(member.into_inner()))
                }
                padding => member.get_mut().consume(padding),
            }
        }
        Ok(0)
    }
}

struct Decoded<R>(&'static str, R);

impl<R: Read> Read for Decoded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| {
            carried(error.downcast::<Error>().unwrap_or_else(|error| {
                let method = self.0;
                Code::Corrupt.error(format!(
                    "its {method} stream is damaged or cut short ({error}); get a sound copy"
                ))
            }))
        })
    }
}

/// Copies `source` into a sparse file that has no name, and so vanishes however this process ends.
pub fn spool(root: &Root, mut source: impl Read, progress: &Progress) -> Result<File> {
    let (file, mut step, mut offset) = (tempfile::tempfile_in(root.run())?, Vec::new(), 0);
    while source
        .by_ref()
        .take(STEP_BYTES as u64)
        .read_to_end(&mut step)
        .map_err(unwrapped)?
        > 0
    {
        let length = step.len() as u64;
        if offset + length > MAX_DISK_BYTES {
            return Err(Code::Usage.error("it is longer than the largest disk, 8 TiB"));
        }
        step.resize(step.len().next_multiple_of(BLOCK_BYTES), 0);
        for run in nonzero_runs(Block(0), &step) {
            let bytes = &step[index(run.start.offset())..][..run.bytes()];
            file.write_all_at(bytes, offset + run.start.offset())?;
        }
        offset += length;
        step.clear();
        progress.advance(0)?;
    }
    file.set_len(offset)?;
    Ok(file)
}
