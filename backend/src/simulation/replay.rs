//! A worker's death on either side of a publication, which a real kill hits too seldom.

use std::os::unix::fs::FileExt;
use std::time::Instant;

use super::rig::{Guest, LAYOUT, one_block_disk};
use crate::metrics::Tally;
use crate::throttle::Throttle;
use crate::vhost::virtio::{Context, Queue, inflight};

#[test]
fn a_completion_is_replayed_only_if_the_worker_died_before_publishing_it() {
    let guest = Guest::new();
    let record_file = inflight::create().unwrap();
    let record = inflight::Record::map(&record_file).unwrap();
    let context = &mut Context {
        memory: &guest.memory,
        marks: record.queue(0),
        disk: &mut one_block_disk(),
        serial: [0; _],
        is_write_through: false,
        log: &mut Throttle::default(),
    };

    // The worker completes a flush, and has yet to publish that.
    guest.prepare_flush();
    guest.offer(1);
    let mut wakeups = Vec::new();
    let mut queue = Queue::start(0, LAYOUT, context, &mut wakeups);
    queue.serve(context, usize::MAX, Instant::now(), &mut Tally::default());
    let flush = context.disk.start_flush().unwrap();
    context.disk.finish_flush(flush.run(), &mut wakeups);
    queue.resume(context, wakeups.pop().unwrap());

    let mut marks_at_death = [0; 16];
    record_file.read_exact_at(&mut marks_at_death, 0).unwrap();

    // It dies before the publication in the first round, and just after it in the second.
    for expected_replays in [1, 0] {
        let mut replays = Vec::new();
        let successor = Queue::start(0, LAYOUT, context, &mut replays);
        assert_eq!(replays.len(), expected_replays);
        assert_eq!(successor.next_available(), 1);

        queue.publish(context);
        record_file.write_all_at(&marks_at_death, 0).unwrap();
    }
}
