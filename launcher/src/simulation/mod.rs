//! A seeded simulation of three hosts and a store, which run the real commands while things go wrong.
//!
//! `schedule` draws each step, `world` keeps the folders and does the harm, `commands` runs the product in a
//! `process` of its own, `observe` then reads everything without changing it, and `promises` knows what must still
//! be there. `docs/durability.md` says how to run and replay it.

mod commands;
mod observe;
mod process;
mod promises;
mod schedule;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use self::schedule::Schedule;

/// How often each kind of step or fault has had an effect.
type Tally = BTreeMap<&'static str, u64>;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

#[test]
fn three_hosts_lose_nothing_that_was_acknowledged() {
    let first = setting("SNAPBLK_TEST_SEED");
    let time = setting("SNAPBLK_TEST_SECONDS").map(Duration::from_secs);
    let usual_count = match (time, first) {
        (Some(_), _) => u64::MAX,
        (None, Some(_)) => 1,
        (None, None) => 200,
    };
    let count = setting("SNAPBLK_TEST_SCHEDULES").unwrap_or(usual_count);
    let (started, mut tally) = (Instant::now(), Tally::new());
    let mut done = 0;
    while done < count && time.is_none_or(|time| started.elapsed() < time) {
        let seed = first.unwrap_or(0) + done;
        let mut schedule = Schedule::new(seed);
        if catch_unwind(AssertUnwindSafe(|| schedule.play(&mut tally))).is_err() {
            panic!(
                "SNAPBLK_TEST_SEED={seed} fails after these steps:\n{}",
                schedule.trace.join("\n")
            );
        }
        done += 1;
        if done % 500 == 0 {
            println!("{done} schedules");
        }
    }
    println!("{done} schedules: {tally:?}");
    for kind in schedule::EXPECTED {
        assert!(
            tally.get(kind).copied().unwrap_or(0) >= done / 100,
            "the schedules miss {kind:?}: {tally:?}"
        );
    }
}
