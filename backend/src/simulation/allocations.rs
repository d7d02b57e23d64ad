//! Counts this test program's allocations, to show that warm requests make none.

#![allow(unsafe_code)]

use std::alloc::{self, GlobalAlloc, System};
use std::cell::Cell;
use std::ops::Range;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use super::rig::{Guest, LAYOUT, one_block_disk};
use crate::metrics::{Meters, Tally};
use crate::throttle::Throttle;
use crate::vhost::virtio::{Context, Layout, Queue, inflight};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and the counter neither allocates nor has a destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: our caller's promises are the system allocator's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: alloc::Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn warm_reads_and_overwrites_allocate_nothing() {
    let meters = Meters::map(&Meters::create().unwrap()).unwrap();
    let daemon = UnixDatagram::unbound().unwrap();
    let guest = Guest::new();
    let record = inflight::Record::map(&inflight::create().unwrap()).unwrap();
    let context = &mut Context {
        memory: &guest.memory,
        marks: record.queue(0),
        disk: &mut one_block_disk().connected(meters.clone(), daemon),
        serial: [0; _],
        is_write_through: false,
        log: &mut Throttle::default(),
    };
    let layout = Layout {
        event_idx: true,
        ..LAYOUT
    };
    let mut wakeups = Vec::new();
    let mut queue = Queue::start(0, layout, context, &mut wakeups);
    let mut tally = Tally::default();

    let mut allocations_of = |requests: Range<u16>| {
        let before = ALLOCATIONS.get();
        for count in requests {
            if count % 2 == 1 {
                guest.prepare_write();
            } else {
                guest.prepare_read();
            }
            guest.offer(count);

            queue.serve(context, usize::MAX, Instant::now(), &mut tally);
            context.disk.poll(Instant::now(), &mut wakeups);
            meters.record(&mut tally, Duration::ZERO);
        }
        ALLOCATIONS.get() - before
    };
    assert!(
        allocations_of(1..5) > 0,
        "the first write sets up its window"
    );
    assert_eq!(allocations_of(5..1001), 0);

    let counted = meters.read(Duration::ZERO);
    assert_eq!((counted.read.requests, counted.write.requests), (500, 500));
}
