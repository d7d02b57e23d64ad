//! Sends a trace's requests again, each as soon as no more are in flight than were in the guest.

use std::time::{Duration, Instant};

use snapblk_tests::client::{Client, OK};
use snapblk_tests::ring::SLOTS;
use snapblk_tests::{MIB, noise};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_OUT;

use super::trace::{Step, Trace};
use crate::load::Outcome;
use crate::report::Samples;

/// Each write gets another piece of this much noise, so no push can compress it.
const DATA_BYTES: usize = 64 * MIB;

/// Goes through the trace again and again, for this long.
pub fn run(client: &mut Client, trace: &Trace, time: Duration) -> Outcome {
    let data = noise(1, DATA_BYTES);
    let started = Instant::now();
    let mut replay = Replay {
        client,
        data,
        idle_slots: (0..SLOTS).collect(),
        sent_at: [started; _],
        waits_us: Samples::default(),
    };
    for step in trace.steps.iter().cycle() {
        if started.elapsed() >= time {
            break;
        }
        replay.send(step);
    }
    replay.wait_for_depth(0);

    let requests = replay.waits_us.0.len();
    Outcome {
        requests,
        per_second: requests as f64 / started.elapsed().as_secs_f64(),
        p99_us: replay.waits_us.quantile(0.99),
    }
}

struct Replay<'a> {
    client: &'a mut Client,
    data: Vec<u8>,
    idle_slots: Vec<u16>,
    sent_at: [Instant; SLOTS as usize],
    waits_us: Samples,
}

impl Replay<'_> {
    fn send(&mut self, Step { request, in_flight }: &Step) {
        self.wait_for_depth((*in_flight).min(usize::from(SLOTS) - 1));
        let slot = self.idle_slots.pop().expect("one has been kept free");

        // A slot's buffer holds no more, and the guest's longest requests are hardly longer.
        let bytes = request.bytes.min(MIB);
        if request.kind == VIRTIO_BLK_T_OUT {
            let start = fastrand::usize(..DATA_BYTES - MIB);
            let buffer = self.client.data_at(slot);
            self.client.ring.put(buffer, &self.data[start..][..bytes]);
        }
        self.sent_at[usize::from(slot)] = Instant::now();
        self.client.offer(slot, request.kind, request.offset, bytes);
        self.client.publish();
    }

    fn wait_for_depth(&mut self, depth: usize) {
        while usize::from(SLOTS) - self.idle_slots.len() > depth {
            let slot = self.client.reap();
            assert_eq!(self.client.status(slot), OK, "a request failed");
            let wait = self.sent_at[usize::from(slot)].elapsed();
            self.waits_us.0.push(wait.as_secs_f64() * 1e6);
            self.idle_slots.push(slot);
        }
    }
}
