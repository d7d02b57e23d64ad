//! A seeded simulation of three hosts and a store, which run the real commands under faults.
//!
//! One seed gives one [`schedule`] of steps. Each step goes like this:
//!
//! 1. [`generator`] draws a command and perhaps a fault, or the schedule does some [`damage`] to
//!    the folders of the [`world`].
//! 2. [`commands`] runs the engine in a forked [`process`], into which [`faults`] are injected. It
//!    sends a [`report`] of each thing that it acknowledges.
//! 3. [`observe`] reads every disk and snapshot, without changing anything.
//! 4. [`promises`] checks that all that was acknowledged is still there.
//!
//! [`failover`] is a second simulation, of hosts that run at the same time and compete for a lease.
//!
//! `docs/testing.md` says how to run the simulation, and how to replay a seed.

mod commands;
mod contents;
mod damage;
mod failover;
mod faults;
mod generator;
mod images;
mod layer_view;
mod observe;
mod paths;
mod process;
mod promises;
mod report;
mod schedule;
mod serving;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use self::schedule::{Schedule, Tally};

const DEFAULT_SCHEDULES: u64 = 200;
/// A long run prints a line after this many schedules.
const PROGRESS_SCHEDULES: u64 = 500;

/// Each of these must happen at least once in a hundred schedules, or they would prove little.
const EXPECTED_EVENTS: [&str; 20] = [
    "adopted",
    "altered",
    "archived",
    "catalog deleted",
    "catalog rolled back",
    "copied",
    "diverged",
    "emptied",
    "evicted",
    "evicted frames",
    "exported",
    "imported",
    "imported with references",
    "killed",
    "pushed",
    "swapped",
    "took",
    "unavailable",
    "unmounted",
    "wrote",
];

#[test]
fn three_hosts_lose_nothing_that_was_acknowledged() {
    let first_seed = setting("SNAPBLK_TEST_SEED");
    let time_limit = setting("SNAPBLK_TEST_SECONDS").map(Duration::from_secs);
    let default_count = if time_limit.is_some() {
        u64::MAX
    } else if first_seed.is_some() {
        1
    } else {
        DEFAULT_SCHEDULES
    };
    let count = setting("SNAPBLK_TEST_SCHEDULES").unwrap_or(default_count);

    let started = Instant::now();
    let mut tally = Tally::new();
    let mut done = 0;
    while done < count && time_limit.is_none_or(|limit| started.elapsed() < limit) {
        play(first_seed.unwrap_or(0) + done, &mut tally);
        done += 1;
        if done % PROGRESS_SCHEDULES == 0 {
            println!("{done} schedules");
        }
    }

    println!("{done} schedules: {tally:?}");
    for event in EXPECTED_EVENTS {
        let times = tally.get(event).copied().unwrap_or(0);
        assert!(
            times >= done / 100,
            "the schedules miss {event:?}: {tally:?}"
        );
    }
}

/// A host catches up with a generation whose object has lost its index. The frames are still
/// there, so its next push writes the object again.
#[test]
fn a_disk_on_a_truncated_object_keeps_its_promises() {
    play(101_291, &mut Tally::new());
}

/// A snapshot of an evicted, clean disk is killed before its hold, and another host then removes the
/// generation that the disk is a copy of.
#[test]
fn an_unwritten_disk_goes_with_its_generation_after_a_killed_command_too() {
    play(400_052, &mut Tally::new());
}

/// The store fails just as a host starts a disk of which it has only a part. Later generations
/// then replace the disk's base.
#[test]
fn a_disk_that_started_without_a_hold_gets_one_from_gc() {
    play(401_963, &mut Tally::new());
}

/// `rm --remote` of an evicted snapshot is killed after this host has forgotten it. The store still has it.
#[test]
fn a_killed_removal_leaves_an_evicted_snapshot_in_the_store() {
    play(408_209, &mut Tally::new());
}

/// Plays one schedule, and adds its events to `tally`. If it fails, this prints its steps.
fn play(seed: u64, tally: &mut Tally) {
    let mut schedule = Schedule::new(seed);
    let played = catch_unwind(AssertUnwindSafe(|| schedule.play()));
    assert!(
        played.is_ok(),
        "SNAPBLK_TEST_SEED={seed} fails after these steps:\n{}",
        schedule.trace.join("\n")
    );

    for (event, times) in schedule.tally {
        *tally.entry(event).or_default() += times;
    }
}

fn setting(variable: &str) -> Option<u64> {
    let value = std::env::var(variable).ok()?;
    Some(value.parse().unwrap())
}
