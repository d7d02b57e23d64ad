//! Counts this test program's allocations, to show that warm requests make none.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout as Shape, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use snapblk_cache::layer::overlay::OverlayFiles;
use snapblk_cache::model::block::Block;
use snapblk_cache::model::id::LayerId;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::worker::disk_of;
use crate::disk::driver::{LayerKind, Loader};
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
    unsafe fn alloc(&self, shape: Shape) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: our caller's promises are the system allocator's.
        unsafe { System.alloc(shape) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, shape: Shape) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, shape) }
    }
}

#[test]
fn warm_reads_and_overwrites_allocate_nothing() {
    let files = [(); 3].map(|()| tempfile::tempfile().unwrap());
    OverlayFiles::new(files.each_ref().map(|file| file.try_clone().unwrap()))
        .format(Block(1))
        .unwrap();
    let blueprint = Loader::default().prepare(
        4096,
        &[(LayerId::random(), LayerKind::Overlay { failed: false })],
        files.into(),
    );
    let meters = Meters::map(&Meters::create().unwrap()).unwrap();
    let disk = &mut disk_of(blueprint.unwrap()).connected(
        meters.clone(),
        std::os::unix::net::UnixDatagram::unbound().unwrap(),
    );
    let memory = &GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 8192)]).unwrap();
    let put = |at: u64, value: u64| memory.write_obj(value, GuestAddress(at)).unwrap();
    // A header, a block of data that is not zero, and a status byte.
    (0..)
        .step_by(8)
        .zip([0x300, 16 | 1 << 32 | 1 << 48, 0x1000, 0, 0x310, 1 | 2 << 32])
        .for_each(|(at, word)| put(at, word));
    put(0x1000, 7);
    let (record, log) = (
        inflight::Record::map(&inflight::create().unwrap()).unwrap(),
        &mut Throttle::default(),
    );
    let context = &mut Context {
        memory,
        marks: record.queue(0),
        disk,
        serial: [0; _],
        log,
    };
    let layout = Layout {
        size: 4,
        descriptors: 0,
        available: 0x100,
        used: 0x200,
        event_idx: true,
    };
    let (mut queue, mut tally, mut wakeups) = (
        Queue::start(0, layout, context, &mut Vec::new()),
        Tally::default(),
        Vec::new(),
    );
    let mut allocations_of = |requests: std::ops::Range<u64>| {
        let before = ALLOCATIONS.get();
        for n in requests {
            let is_write = n % 2;
            put(0x300, is_write);
            put(24, 4096 | (3 - 2 * is_write) << 32 | 2 << 48);
            put(layout.available, n << 16);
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
