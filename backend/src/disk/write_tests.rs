//! Writes that take several attempts, one step at a time.

use snapblk_cache::layer::overlay::{Overlay, OverlayFiles};
use snapblk_cache::model::block::BLOCK_BYTES;

use super::*;
use crate::io::{Buffer, JobRunner};

const BLOCKS: u32 = 8;

fn new_overlay() -> Member {
    let files = OverlayFiles::new([(); 3].map(|()| tempfile::tempfile().unwrap()));
    files.format(Block(BLOCKS)).unwrap();
    let overlay = Box::new(Overlay::attach(files).unwrap());
    let data = overlay.data().try_clone().unwrap();
    Member::Overlay {
        id: LayerId::random(),
        data,
        overlay,
    }
}

fn stack_of(members: Vec<Member>) -> Blueprint {
    Blueprint {
        size_bytes: Block(BLOCKS).offset(),
        map: Arc::default(),
        members,
        pauses_writes: false,
    }
}

/// A disk whose tags are the bytes that its writes fill their blocks with.
struct Rig {
    disk: Disk,
    write_thread: JobRunner,
    wakeups: Vec<Wakeup>,
}

impl Rig {
    fn new() -> Self {
        let options = Options {
            without: vec![Optimization::WriteThread],
            ..Options::default()
        };
        let (handle, write_thread) = WriteThread::with_runner();
        let waker = Arc::new(Waker::new().unwrap());
        let disk =
            Disk::new(stack_of(vec![new_overlay()]), &options, &waker, handle).taking_turns(1);
        Self {
            disk,
            write_thread,
            wakeups: Vec::new(),
        }
    }

    /// Blocks 0 and 2 have been written and then zeroed, and so become holes after the next flush.
    fn with_zeroed_blocks() -> Self {
        let mut rig = Self::new();
        for fill in [1, 0] {
            assert!(rig.write(Ticket::new(fill), 0, 1) && rig.write(Ticket::new(fill), 2, 1));
        }
        rig
    }

    /// Flushes while the write thread is busy, and leaves a write of block 2 in its queue.
    fn queue_write_beside_ready_holes(&mut self) {
        self.disk.set_congested(true);
        assert!(!self.write(Ticket::new(3), 5, 1));
        self.poll();
        self.flush();
        assert!(!self.write(Ticket::new(4), 2, 1));
        self.finish_job();
    }

    /// Says whether the write has completed.
    fn write(&mut self, ticket: Ticket, first_block: u32, blocks: usize) -> bool {
        let mut bytes = vec![u8::try_from(ticket.tag).unwrap(); blocks * BLOCK_BYTES];
        let segments = [bytes.as_mut_slice().into()];
        let op = Op::Write {
            offset: Block(first_block).offset(),
            from: Buffer::new(&segments).into(),
        };
        self.disk.submit(ticket, op).map(Result::unwrap).is_some()
    }

    fn read(&mut self, block: u32) -> u8 {
        let mut bytes = [0xff; BLOCK_BYTES];
        let segments = [bytes.as_mut_slice().into()];
        let op = Op::Read {
            offset: Block(block).offset(),
            into: Buffer::new(&segments),
        };
        self.disk.submit(Ticket::new(0), op).unwrap().unwrap();
        bytes[0]
    }

    fn poll(&mut self) {
        self.disk.poll(Instant::now(), &mut self.wakeups);
    }

    fn finish_job(&mut self) {
        assert!(self.write_thread.run_next());
        self.poll();
    }

    fn next_retry(&mut self) -> Ticket {
        match self.wakeups.remove(0) {
            Wakeup::Retry(ticket) => ticket,
            done => panic!("{done:?}"),
        }
    }

    /// Runs a flush, and says whether it had anything to sync.
    fn flush(&mut self) -> bool {
        self.disk
            .submit(Ticket::new(0), Op::Flush(Scope::Everything));
        let flush = self.disk.start_flush().unwrap();
        let is_slow = flush.is_slow();
        self.disk.finish_flush(flush.run(), &mut Vec::new());
        is_slow
    }

    /// Has the write thread start to overwrite the first block, which is flushed.
    fn start_overwrite(&mut self) {
        assert!(self.write(Ticket::new(1), 0, 1) && self.flush());
        self.disk.set_congested(true);
        assert!(!self.write(Ticket::new(2), 0, 1));
        self.poll();
    }
}

#[test]
fn a_long_write_starts_again_on_the_overlay_of_a_revert() {
    let mut rig = Rig::new();
    assert!(!rig.write(Ticket::new(7), 0, 2));
    rig.disk
        .swap(stack_of(vec![new_overlay()]), &mut rig.wakeups);
    for is_last_turn in [false, true] {
        rig.poll();
        let ticket = rig.next_retry();
        assert_eq!(rig.write(ticket, 0, 2), is_last_turn);
    }
    assert_eq!([rig.read(0), rig.read(1)], [7, 7]);
}

#[test]
fn a_flush_covers_an_offloaded_write_that_an_earlier_flush_has_overtaken() {
    let mut rig = Rig::new();
    rig.start_overwrite();
    rig.flush();
    rig.finish_job();
    let ticket = rig.next_retry();
    assert!(rig.write(ticket, 0, 1) && rig.flush());
}

#[test]
fn a_seal_waits_for_the_write_thread_whose_write_then_starts_again() {
    let mut rig = Rig::new();
    rig.start_overwrite();
    let old_top = Member::SameOverlay(rig.disk.stack.top_id().unwrap());
    rig.disk
        .swap(stack_of(vec![old_top, new_overlay()]), &mut rig.wakeups);
    rig.disk
        .submit(Ticket::new(0), Op::Flush(Scope::SwappedOut));
    assert!(rig.disk.start_flush().is_none());

    rig.finish_job();
    assert!(rig.disk.start_flush().is_some_and(|flush| flush.is_slow()));
    assert_eq!(
        rig.read(0),
        2,
        "the new overlay shows a block that it was never given"
    );
    let ticket = rig.next_retry();
    assert_eq!(rig.disk.written_bytes(&ticket), 0);
}

#[test]
fn a_hole_gets_its_turn_among_writes_and_spares_a_block_that_is_about_to_be_written() {
    let mut rig = Rig::with_zeroed_blocks();
    rig.queue_write_beside_ready_holes();

    rig.poll();
    assert!(
        rig.disk.offload.check_unlocked(0, 1).is_err(),
        "the hole is not being punched"
    );
    rig.finish_job();
    assert!(
        rig.disk
            .offload
            .check_unlocked(Block(2).offset(), 1)
            .is_err()
    );
    rig.poll();
    rig.finish_job();
    assert_eq!([rig.read(0), rig.read(2), rig.read(5)], [0, 4, 3]);
}

#[test]
fn no_write_is_queued_ahead_of_a_request_that_waits_for_locked_blocks() {
    let mut rig = Rig::new();
    rig.start_overwrite();
    let discard = Op::Discard {
        offset: 0,
        bytes: Block(2).offset(),
    };
    assert!(rig.disk.submit(Ticket::new(9), discard).is_none());
    assert!(!rig.write(Ticket::new(3), 1, 1));
    rig.finish_job();
    let ticket = rig.next_retry();
    assert!(ticket.tag == 9 && rig.disk.submit(ticket, discard).is_some());
}

#[test]
fn queued_writes_count_against_the_cap() {
    let mut rig = Rig::new();
    rig.disk.cap_overlay(snapblk_cache::catalog::Limits {
        max_overlay_bytes: Some(BLOCK_BYTES as u64),
        ..Default::default()
    });
    rig.disk.set_congested(true);
    assert!(!rig.write(Ticket::new(1), 0, 1) && rig.disk.stall().is_none());
    assert!(!rig.write(Ticket::new(2), 1, 1) && rig.disk.stall().is_some());
}

#[test]
fn a_flush_that_frees_nothing_leaves_the_disk_without_a_deadline() {
    let mut rig = Rig::new();
    assert!(rig.write(Ticket::new(1), 0, 1) && rig.flush());
    assert_eq!(rig.disk.deadline(), None);
}

#[test]
fn a_hole_in_a_swapped_out_overlay_leaves_a_queued_write_its_lock() {
    let mut rig = Rig::with_zeroed_blocks();
    let old_top = Member::SameOverlay(rig.disk.stack.top_id().unwrap());
    rig.disk
        .swap(stack_of(vec![old_top, new_overlay()]), &mut rig.wakeups);
    rig.queue_write_beside_ready_holes();

    rig.poll();
    rig.finish_job();
    let queued_block = rig.disk.offload.check_unlocked(Block(2).offset(), 1);
    assert!(queued_block.is_err());
}
