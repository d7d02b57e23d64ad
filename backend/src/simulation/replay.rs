//! A worker's death on either side of a publication, which a real kill hits too seldom.

use std::os::unix::fs::FileExt;

use snapblk_cache::layer::overlay::OverlayFiles;
use snapblk_cache::model::block::Block;
use snapblk_cache::model::id::LayerId;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::worker::disk_of;
use crate::disk::driver::{LayerKind, Loader};
use crate::throttle::Throttle;
use crate::vhost::virtio::{Context, Layout, Queue, inflight};

const LAYOUT: Layout = Layout {
    size: 4,
    descriptors: 0,
    available: 0x100,
    used: 0x200,
    event_idx: false,
};

#[test]
fn a_completion_is_replayed_only_if_the_worker_died_before_publishing_it() {
    let files = [(); 3].map(|()| tempfile::tempfile().unwrap());
    OverlayFiles::new(files.each_ref().map(|file| file.try_clone().unwrap()))
        .format(Block(1))
        .unwrap();
    let layers = [(LayerId::random(), LayerKind::Overlay { failed: false })];
    let disk = &mut disk_of(
        Loader::default()
            .prepare(4096, &layers, files.into())
            .unwrap(),
    );
    let memory = &GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 4096)]).unwrap();
    // A header and a status byte, the ring that offers them, and the type of a flush.
    let chain = [0x300, 16 | 1 << 32 | 1 << 48, 0x310, 1 | 2 << 32];
    for (at, words) in [
        (0, &chain[..]),
        (LAYOUT.available, &[1 << 16]),
        (0x300, &[4u64]),
    ] {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        memory.write_slice(&bytes, GuestAddress(at)).unwrap();
    }
    let (file, log) = (inflight::create().unwrap(), &mut Throttle::default());
    let record = inflight::Record::map(&file).unwrap();
    let context = &mut Context {
        memory,
        marks: record.queue(0),
        disk,
        serial: [0; _],
        log,
    };

    let mut wakeups = Vec::new();
    let mut queue = Queue::start(0, LAYOUT, context, &mut wakeups);
    queue.serve(
        context,
        usize::MAX,
        std::time::Instant::now(),
        &mut crate::metrics::Tally::default(),
    );
    let flush = context.disk.start_flush().unwrap();
    context.disk.finish_flush(flush.run(), &mut wakeups);
    queue.resume(context, wakeups.pop().unwrap());
    let mut marks_at_death = [0; 16];
    file.read_exact_at(&mut marks_at_death, 0).unwrap();

    for replays in [1, 0] {
        let successor = Queue::start(0, LAYOUT, context, &mut wakeups);
        assert_eq!(
            (wakeups.drain(..).count(), successor.next_available()),
            (replays, 1)
        );
        queue.publish(context);
        file.write_all_at(&marks_at_death, 0).unwrap();
    }
}
