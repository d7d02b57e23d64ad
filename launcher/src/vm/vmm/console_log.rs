//! The file that gets the output of the VMM and of the guest's kernel, which explains a failure.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use super::scratch::{Scratch, VmFile};

/// An error shows at most this much of the log.
const TAIL_LINES: usize = 12;
const TAIL_BYTES: u64 = 8192;

pub fn open(scratch: &Scratch) -> io::Result<File> {
    let path = scratch.path(VmFile::ConsoleLog);
    File::options().append(true).create(true).open(path)
}

/// The end of the log, or nothing if it cannot be read.
pub fn last_lines(scratch: &Scratch) -> Vec<String> {
    let bytes = read_tail(scratch).unwrap_or_default();
    // The guest is not trusted, and must not send escape sequences to the user's terminal.
    let text = String::from_utf8_lossy(&bytes).replace(|c: char| c.is_control() && c != '\n', "");

    let skipped = text.lines().count().saturating_sub(TAIL_LINES);
    text.lines().skip(skipped).map(String::from).collect()
}

fn read_tail(scratch: &Scratch) -> io::Result<Vec<u8>> {
    let mut log = File::open(scratch.path(VmFile::ConsoleLog))?;
    let start = log.metadata()?.len().saturating_sub(TAIL_BYTES);
    log.seek(SeekFrom::Start(start))?;

    let mut bytes = Vec::new();
    log.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}
