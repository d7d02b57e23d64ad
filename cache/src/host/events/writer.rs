//! Appends to the history, and keeps it within its bound.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rustix::fs::FallocateFlags;

use super::segments::{self, MAX_SEGMENTS, Recorded, SEGMENT_BYTES};
use crate::host::lock;
use crate::host::medium;
use crate::host::root::Root;
use crate::model::block::index;
use crate::model::event::Event;
use crate::model::units::timestamp;

const MAX_MESSAGE_BYTES: usize = 1024;
/// This much of a segment's end has a whole line, even if JSON escapes every byte of its message.
const TAIL_BYTES: u64 = 16 << 10;
/// The space that is set aside past a segment's end, so that a full disk can still be reported.
const SPARE_BYTES: u64 = 32 << 10;
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_POLL_PERIOD: Duration = Duration::from_millis(1);

/// Adds an event to the history.
pub fn record(root: &Root, event: Event) {
    // What has happened must not fail for want of its record.
    let _ = append(root, event, SEGMENT_BYTES);
}

pub(super) fn append(root: &Root, mut event: Event, segment_bytes: u64) -> io::Result<()> {
    fs::create_dir_all(root.events())?;
    let folder = File::open(root.events())?;
    lock_soon(&folder)?;

    let now = SystemTime::now();
    let mut segment = Segment::open_newest(root, microseconds(now))?;
    if segment.length >= segment_bytes {
        segment = Segment::open(root, segment.last_cursor)?;
        delete_oldest(root)?;
    }

    let end = event.message.floor_char_boundary(MAX_MESSAGE_BYTES);
    event.message.truncate(end);
    segment.append(&Recorded {
        cursor: microseconds(now).max(segment.last_cursor + 1),
        time: timestamp(now),
        event,
    })
}

/// A process that is stopped while it has the lock must not stop every push on the host.
fn lock_soon(folder: &File) -> io::Result<()> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while !lock::try_exclusive(folder)? {
        if Instant::now() >= deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(LOCK_POLL_PERIOD);
    }
    Ok(())
}

/// The end of a segment.
struct Segment {
    file: File,
    length: u64,
    last_cursor: u64,
    is_last_line_torn: bool,
}

impl Segment {
    /// An empty history gets a segment whose events follow `now`.
    fn open_newest(root: &Root, now: u64) -> io::Result<Self> {
        let newest = segments::list(root)?.pop();
        Self::open(root, newest.unwrap_or(now))
    }

    fn open(root: &Root, after: u64) -> io::Result<Self> {
        let file = medium::open_or_create(&segments::path(root, after))?;
        let length = file.metadata()?.len();
        let mut tail = vec![0; index(length.min(TAIL_BYTES))];
        let tail_start = length - tail.len() as u64;
        file.read_exact_at(&mut tail, tail_start)?;

        let last = tail.rsplit(|&byte| byte == b'\n').find_map(Recorded::parse);
        Ok(Self {
            file,
            length,
            last_cursor: last.map_or(after, |last| last.cursor),
            is_last_line_torn: tail.last().is_some_and(|&byte| byte != b'\n'),
        })
    }

    fn append(&self, recorded: &Recorded) -> io::Result<()> {
        let mut line = Vec::new();
        if self.is_last_line_torn {
            line.push(b'\n');
        }
        serde_json::to_writer(&mut line, recorded)?;
        line.push(b'\n');
        self.file.write_all_at(&line, self.length)?;

        // Without the spare space, only the events of a full disk are lost.
        let flags = FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.file, flags, self.length, SPARE_BYTES);
        Ok(())
    }
}

fn delete_oldest(root: &Root) -> io::Result<()> {
    let all = segments::list(root)?;
    let surplus = all.len().saturating_sub(MAX_SEGMENTS);
    for &after in &all[..surplus] {
        fs::remove_file(segments::path(root, after))?;
    }
    Ok(())
}

fn microseconds(time: SystemTime) -> u64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    u64::try_from(since_epoch.as_micros()).unwrap_or(0)
}
