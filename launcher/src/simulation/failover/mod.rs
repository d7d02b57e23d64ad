//! A seeded simulation of three hosts that compete for one leased name, and push it continuously.
//!
//! Each host has a [`server`] and a heartbeat. Both are [`actor`]s: processes that run the real code one step at a time,
//! and that can be frozen or killed before any request and any look at the clock. The [`schedule`] keeps the time, cuts
//! hosts off from the store, and loses replies. [`promises`] has what must hold throughout.

mod actor;
mod promises;
mod schedule;
mod server;

use std::panic::{AssertUnwindSafe, catch_unwind};

use self::schedule::Schedule;
use super::schedule::Tally;
use super::setting;

const DEFAULT_SCHEDULES: u64 = 40;

/// Each of these must happen at least once in twenty schedules, or they would prove little.
const EXPECTED_EVENTS: [&str; 11] = [
    "busy",
    "diverged",
    "forced",
    "frozen",
    "killed",
    "lost",
    "pushed",
    "regained",
    "released",
    "took over",
    "wrote",
];

#[test]
fn a_leased_name_has_one_writer_and_no_write_is_lost() {
    let first_seed = setting("SNAPBLK_TEST_SEED");
    let default_count = first_seed.map_or(DEFAULT_SCHEDULES, |_| 1);
    let count = setting("SNAPBLK_TEST_SCHEDULES").unwrap_or(default_count);

    let mut tally = Tally::new();
    for seed in (first_seed.unwrap_or(0)..).take(count.try_into().unwrap()) {
        let mut schedule = Schedule::new(seed);
        let played = catch_unwind(AssertUnwindSafe(|| schedule.play(&mut tally)));
        assert!(
            played.is_ok(),
            "SNAPBLK_TEST_SEED={seed} fails after these steps:\n{}",
            schedule.trace.join("\n")
        );
    }

    println!("{count} schedules: {tally:?}");
    for event in EXPECTED_EVENTS {
        let times = tally.get(event).copied().unwrap_or(0);
        assert!(times >= count / 20, "the schedules miss {event:?}");
    }
}
