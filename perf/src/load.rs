//! Keeps a number of requests in flight, and times each.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use snapblk_tests::client::{Client, OK};
use snapblk_tests::{BLOCK, MIB, noise};

/// The order of the offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Random,
    Sequential,
    /// Every block once, scattered.
    Once,
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub writes: bool,
    pub order: Order,
    pub bytes: usize,
    pub depth: u16,
    /// Whether a flush follows each write. The pair counts as one request.
    pub flushes: bool,
}

pub const READ: Load = Load {
    writes: false,
    order: Order::Random,
    bytes: BLOCK,
    depth: 64,
    flushes: false,
};
pub const WRITE: Load = Load {
    writes: true,
    ..READ
};

pub struct Outcome {
    pub requests: usize,
    pub per_second: f64,
    pub p99_us: f64,
}

impl Load {
    /// Runs over the first `span` bytes, for `time` or `most` requests.
    pub fn run(self, client: &mut Client, span: usize, time: Duration, most: usize) -> Outcome {
        let mut latencies =
            Histogram::<u32>::new_with_max(60_000_000_000, 2).expect("a minute fits");
        let started = Instant::now();
        let requests = self.drive(client, span, most, |sent, done| {
            latencies.saturating_record((done - sent).as_nanos() as u64);
            done - started < time
        });
        let per_second = requests as f64 / started.elapsed().as_secs_f64();
        Outcome {
            requests,
            per_second,
            p99_us: latencies.value_at_quantile(0.99) as f64 / 1e3,
        }
    }

    /// Shows `finished` when each request was sent and when it was done, and goes on while that says so.
    pub fn drive(
        self,
        client: &mut Client,
        span: usize,
        most: usize,
        mut finished: impl FnMut(Instant, Instant) -> bool,
    ) -> usize {
        client.stride = self.bytes;
        client.ring.put(
            client.data_at(0),
            &noise(1, self.bytes * usize::from(self.depth)),
        );
        let (places, mut rng) = (span / self.bytes, fastrand::Rng::new());
        let most = if self.order == Order::Once {
            most.min(places)
        } else {
            most
        };
        let (mut idle, mut now) = ((0..self.depth).collect::<Vec<_>>(), Instant::now());
        let (mut sent_at, mut sent, mut done, mut going) = (vec![now; idle.len()], 0, 0, true);
        loop {
            while going
                && sent < most
                && let Some(slot) = idle.pop()
            {
                let place = match self.order {
                    Order::Random => rng.usize(..places),
                    Order::Sequential => sent % places,
                    // A prime, so that no place comes twice.
                    Order::Once => sent * 0x9e37_79b1 % places,
                };
                client.offer(slot, self.writes.into(), place * self.bytes, self.bytes);
                (sent_at[usize::from(slot)], sent) = (now, sent + 1);
            }
            client.publish();
            if done == sent {
                client.stride = MIB;
                return done;
            }
            let first = idle.len();
            idle.push(client.reap());
            idle.extend(std::iter::from_fn(|| client.ring.take_used()).map(|(head, _)| head / 3));
            assert!(
                idle[first..].iter().all(|&slot| client.status(slot) == OK),
                "a request failed"
            );
            if self.flushes {
                client.flush();
            }
            (now, done) = (Instant::now(), done + idle.len() - first);
            idle[first..]
                .iter()
                .for_each(|&slot| going &= finished(sent_at[usize::from(slot)], now));
        }
    }
}

/// Passes over the span, flushes, and passes twice more, so that it is in memory and mapped however the backend does that.
pub fn warm(client: &mut Client, span: usize, writes: bool) {
    let pass = Load {
        writes,
        order: Order::Sequential,
        bytes: MIB,
        depth: 1,
        flushes: false,
    };
    pass.drive(client, span, span / MIB, |_, _| true);
    client.flush();
    pass.drive(client, span, 2 * span / MIB, |_, _| true);
}
