//! Copies a file or a folder over a stream. `cp` and the guest's init both use this, in either role.
//!
//! The sender writes a tar in frames, and then [`Frame::Copied`]. The tar's first entry is the file or
//! the folder itself, named `.`, and each folder is followed at once by all that it holds. So only the
//! receiver chooses where the copy goes, and needs to remember only the folders that it is in.

mod entry;
mod frames;
mod pack;
mod unpack;

use std::io::{Read, Write};
use std::path::Path;

use snapblk_cache::Result;

use self::frames::{FrameReader, FrameWriter};
pub use self::unpack::Sender;
use super::protocol::{CopyTarget, Frame, Totals};

/// A failure is also sent to the receiver.
pub fn send(source: &Path, mut stream: impl Write) -> Result<Totals> {
    let result = pack::pack(source, FrameWriter::buffered(&mut stream));
    let reported = Frame::Copied(result.clone()).write(&mut stream);
    let totals = result?;
    reported?;
    Ok(totals)
}

pub fn receive(target: &CopyTarget, sender: Sender, stream: impl Read) -> Result<Totals> {
    let mut frames = FrameReader::new(stream);
    let unpacked = unpack::unpack(&mut frames, target, sender);
    // A sender that has failed has cut its tar short, and knows the real cause.
    if let Some(error) = frames.failure() {
        return Err(error);
    }
    let totals = unpacked?;
    let sent = frames.finish()?;
    Ok(Totals {
        skipped: sent.skipped,
        ..totals
    })
}

/// Reads the receiver's answer to [`send`]. Returns `None` if the stream has ended without one.
pub fn read_answer(mut stream: impl Read) -> Option<Result<()>> {
    match Frame::read(&mut stream) {
        Ok(Frame::Copied(result)) => Some(result.map(drop).map_err(frames::distrust)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_shorter_than_its_size_does_not_arrive_padded() {
        // Each file of sysfs claims to have a whole page.
        let source = Path::new("/sys/devices/system/cpu/online");
        let mut stream = Vec::new();
        assert!(send(source, &mut stream).is_err());

        let scratch = tempfile::tempdir().unwrap();
        let target = CopyTarget {
            path: scratch.path().join("copy").into(),
            name: None,
        };
        let error = receive(&target, Sender::Guest, &stream[..]).unwrap_err();
        assert!(error.message.contains("shorter than its size"), "{error}");
        assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 0);
    }
}
