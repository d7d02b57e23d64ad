//! Reads the history from a cursor on, while writers add to its end and delete from its start.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::time::SystemTime;

use super::segments::{self, Recorded};
use crate::host::root::Root;
use crate::model::error::if_present;
use crate::model::event::EventCode;
use crate::model::units::timestamp;

/// A place in the history.
pub struct Reader {
    root: Root,
    /// The cursor of the last event that was read. `None` stands for the start of whatever history there is.
    cursor: Option<u64>,
    segment: Option<OpenSegment>,
}

struct OpenSegment {
    after: u64,
    lines: BufReader<File>,
    /// The start of a line that is still being written.
    line: Vec<u8>,
}

impl OpenSegment {
    fn next_event(&mut self) -> io::Result<Option<Recorded>> {
        loop {
            self.lines.read_until(b'\n', &mut self.line)?;
            if !self.line.ends_with(b"\n") {
                return Ok(None);
            }
            if let Some(recorded) = Recorded::parse(&std::mem::take(&mut self.line)) {
                return Ok(Some(recorded));
            }
        }
    }
}

impl Reader {
    /// A reader of the events after `cursor`, or else of all.
    pub fn new(root: &Root, cursor: Option<u64>) -> Self {
        Self {
            root: root.clone(),
            cursor,
            segment: None,
        }
    }

    /// The next event, or `None` if there is none yet.
    pub fn next_event(&mut self) -> io::Result<Option<Recorded>> {
        loop {
            if let Some(recorded) = self.next_in_segment()? {
                return Ok(Some(recorded));
            }
            let Some(after) = self.choose_next_segment()? else {
                return Ok(None);
            };
            // Ours may have got its last events just before that one was begun.
            if let Some(recorded) = self.next_in_segment()? {
                return Ok(Some(recorded));
            }

            let Some(file) = if_present(File::open(segments::path(&self.root, after)))? else {
                continue;
            };
            self.segment = Some(OpenSegment {
                after,
                lines: BufReader::new(file),
                line: Vec::new(),
            });
            if self.cursor.is_some_and(|cursor| cursor < after) {
                self.cursor = Some(after);
                return Ok(Some(missed_up_to(after)));
            }
        }
    }

    fn next_in_segment(&mut self) -> io::Result<Option<Recorded>> {
        let Some(segment) = &mut self.segment else {
            return Ok(None);
        };
        while let Some(recorded) = segment.next_event()? {
            if Some(recorded.cursor) > self.cursor {
                self.cursor = Some(recorded.cursor);
                return Ok(Some(recorded));
            }
        }
        Ok(None)
    }

    /// Of the segments after the open one, this is the last that starts no later than the cursor, or else the first.
    fn choose_next_segment(&self) -> io::Result<Option<u64>> {
        let open = self.segment.as_ref().map(|segment| segment.after);
        let mut later = segments::list(&self.root)?;
        later.retain(|&after| Some(after) > open);
        let with_cursor = later.iter().rfind(|&&after| Some(after) <= self.cursor);
        Ok(with_cursor.or(later.first()).copied())
    }
}

fn missed_up_to(cursor: u64) -> Recorded {
    let message = "the history no longer has the events up to this cursor; \
                   \"snapblk ls\" and \"snapblk stats\" show the present state";
    Recorded {
        cursor,
        time: timestamp(SystemTime::now()),
        event: EventCode::Missed.of_host(message),
    }
}
