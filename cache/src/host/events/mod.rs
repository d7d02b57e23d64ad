//! The history of a root's events, which any process appends to and any number read.
//!
//! The history is a folder of *segments*, each with one JSON object a line. Every event has a *cursor*, which is greater
//! than that of any event before it. A segment's name is the last cursor before its first event, so the name of the oldest
//! one tells a reader whether it has missed any.
//!
//! Nothing is synced. So that a power cut cannot give a cursor to a second event, cursors follow the clock: each is the
//! time in microseconds, or one more than the last if the clock is behind that.
//!
//! Readers take no lock, so no writer ever waits for one.

mod reader;
mod segments;
mod writer;

pub use self::reader::Reader;
pub use self::segments::Recorded;
pub use self::writer::record;

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use tempfile::TempDir;

    use super::segments::{self, MAX_SEGMENTS};
    use super::writer::append;
    use super::*;
    use crate::host::root::Root;
    use crate::model::event::EventCode;

    const SMALL_SEGMENT_BYTES: u64 = 400;

    fn new_root() -> (TempDir, Root) {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::open(folder.path()).unwrap();
        (folder, root)
    }

    fn add(root: &Root, number: usize) {
        let event = EventCode::Evicted.of_host(number.to_string());
        append(root, event, SMALL_SEGMENT_BYTES).unwrap();
    }

    fn read(reader: &mut Reader) -> Vec<Recorded> {
        std::iter::from_fn(|| reader.next_event().unwrap()).collect()
    }

    fn numbers(events: &[Recorded]) -> Vec<usize> {
        let number = |recorded: &Recorded| recorded.event.message.parse().unwrap();
        events.iter().map(number).collect()
    }

    #[test]
    fn a_reader_that_keeps_up_or_restarts_gets_each_event_once() {
        let (_folder, root) = new_root();
        let mut follower = Reader::new(&root, None);
        let mut cursor = None;
        for first in (0..200).step_by(10) {
            (first..first + 10).for_each(|number| add(&root, number));
            let expected = Vec::from_iter(first..first + 10);
            assert_eq!(numbers(&read(&mut follower)), expected);

            let after_restart = read(&mut Reader::new(&root, cursor));
            assert_eq!(numbers(&after_restart), expected);
            cursor = Some(after_restart[9].cursor);
        }
        assert_eq!(segments::list(&root).unwrap().len(), MAX_SEGMENTS);
    }

    #[test]
    fn a_reader_that_has_fallen_behind_is_told_once_and_gets_the_rest() {
        let (_folder, root) = new_root();
        add(&root, 0);
        let mut follower = Reader::new(&root, None);
        let cursor = read(&mut follower)[0].cursor;
        (1..200).for_each(|number| add(&root, number));

        let kept = numbers(&read(&mut Reader::new(&root, None)));
        for mut reader in [follower, Reader::new(&root, Some(cursor))] {
            let events = read(&mut reader);
            let is_notice = |recorded: &Recorded| recorded.event.code == EventCode::Missed;
            let notice = events.iter().position(is_notice).unwrap();
            assert_eq!(numbers(&events[notice + 1..]), kept);
            let after_notice = read(&mut Reader::new(&root, Some(events[notice].cursor)));
            assert_eq!(numbers(&after_notice), kept);
        }
    }

    #[test]
    fn a_reader_is_told_if_the_history_has_been_deleted() {
        let (_folder, root) = new_root();
        add(&root, 0);
        let cursor = read(&mut Reader::new(&root, None))[0].cursor;
        add(&root, 1);
        fs::remove_dir_all(root.events()).unwrap();
        add(&root, 2);
        let events = read(&mut Reader::new(&root, Some(cursor)));
        assert_eq!(events[0].event.code, EventCode::Missed);
        assert_eq!(numbers(&events[1..]), [2]);
    }

    #[test]
    fn a_torn_line_costs_no_other_event() {
        let (_folder, root) = new_root();
        add(&root, 0);
        let segment = segments::path(&root, segments::list(&root).unwrap()[0]);
        let mut file = File::options().append(true).open(segment).unwrap();
        file.write_all(b"{\"cursor\":1\0\0\xff").unwrap();

        let mut follower = Reader::new(&root, None);
        assert_eq!(numbers(&read(&mut follower)), [0]);
        add(&root, 1);
        assert_eq!(numbers(&read(&mut follower)), [1]);
    }

    #[test]
    fn many_writers_at_once_lose_no_event_and_keep_the_cursors_in_order() {
        let (_folder, root) = new_root();
        std::thread::scope(|scope| {
            for writer in 0..8 {
                let root = &root;
                scope.spawn(move || (0..5).for_each(|turn| add(root, writer * 5 + turn)));
            }
        });
        let events = read(&mut Reader::new(&root, None));
        assert!(events.is_sorted_by(|earlier, later| earlier.cursor < later.cursor));
        let mut all = numbers(&events);
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..40));
    }
}
