//! Readers that the sources of an import share, and a way for our errors to pass through them.

use std::borrow::Borrow;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use snapblk_cache::Error;
use snapblk_cache::model::block::index;

use crate::progress::Progress;

/// Wraps an error of ours so that it keeps its code on the way through [`Read`] and any decoder.
pub fn wrap_error(error: Error) -> io::Error {
    io::Error::other(error)
}

/// Undoes [`wrap_error`], and converts any other error in the usual way.
pub fn unwrap_error(error: io::Error) -> Error {
    match error.downcast::<Error>() {
        Ok(ours) => ours,
        Err(other) => other.into(),
    }
}

/// Reads a part of a file, without moving the file's own position.
pub struct FileRange<F> {
    file: F,
    unread: Range<u64>,
}

impl<F: Borrow<File>> FileRange<F> {
    pub fn new(file: F, range: Range<u64>) -> Self {
        Self {
            file,
            unread: range,
        }
    }
}

impl<F: Borrow<File>> Read for FileRange<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let file: &File = self.file.borrow();
        let wanted = buffer.len().min(index(self.unread.end - self.unread.start));
        let count = file.read_at(&mut buffer[..wanted], self.unread.start)?;
        self.unread.start += count as u64;
        Ok(count)
    }
}

/// Reports the bytes that are read as progress. Every error that it returns is wrapped, so that a
/// decoder on top does not take it for damage in the data.
pub struct ProgressReader<'a, R> {
    source: R,
    progress: &'a Progress,
}

impl<'a, R: Read> ProgressReader<'a, R> {
    pub fn new(source: R, progress: &'a Progress) -> Self {
        Self { source, progress }
    }
}

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.source.read(buffer) {
            Ok(count) => count,
            Err(error) => return Err(wrap_error(unwrap_error(error))),
        };
        self.progress.advance(count as u64).map_err(wrap_error)?;
        Ok(count)
    }
}
