//! A seeded simulation of the real owner, driver, overlay and recovery code, over storage that fails.
//!
//! The code runs on small files in memory, with its file calls intercepted. `storage` decides the fate of
//! each call, `device` and `contents` know what a power cut would leave, and `promises` knows what a read
//! may return. `docs/testing.md` says how to run and replay it.

mod allocations;
mod base;
mod calls;
mod contents;
mod descriptors;
mod device;
mod host;
mod promises;
mod replay;
mod requests;
mod rig;
mod schedule;
mod snapshot;
mod storage;
mod worker;

use std::panic::{AssertUnwindSafe, catch_unwind};

use self::schedule::{Faults, Simulator, Tally};
use self::storage::FAULTS;

const DEFAULT_SCHEDULES: u64 = 2000;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

/// A schedule that fails is played again, to print its steps.
fn play(simulator: &mut Simulator, seed: u64, faults: Faults) {
    if catch_unwind(AssertUnwindSafe(|| simulator.play(seed, faults))).is_err() {
        println!("SNAPBLK_TEST_SEED={seed} fails, with faults {faults:?}:");
        simulator.is_traced = true;
        simulator.play(seed, faults);
        panic!("seed {seed} failed once, and then passed");
    }
}

#[test]
fn seeded_schedules_of_faults_break_no_promise() {
    let first_seed = setting("SNAPBLK_TEST_SEED");
    let count = match (setting("SNAPBLK_TEST_SCHEDULES"), first_seed) {
        (Some(count), _) => count,
        (None, Some(_)) => 1,
        (None, None) => DEFAULT_SCHEDULES,
    };

    let mut simulator = Simulator::new();
    simulator.is_traced = count == 1;
    for (done, seed) in (1..=count).zip(first_seed.unwrap_or(0)..) {
        play(&mut simulator, seed, Faults::Seeded);
        if done % 10_000 == 0 || done == count {
            println!("{done} schedules: {:?}", simulator.tally);
        }
    }

    assert!(
        simulator.tally.rarest() as u64 >= count / 100,
        "the schedules miss a kind of fault: {:?}",
        simulator.tally
    );
}

#[test]
fn no_fault_at_any_call_of_a_schedule_with_a_snapshot_breaks_a_promise() {
    let mut simulator = Simulator::new();
    let takes_a_snapshot = |seed: &u64| {
        simulator.tally = Tally::default();
        play(&mut simulator, *seed, Faults::None);
        simulator.tally.snapshots > 0
    };
    let seed = (0..1000).find(takes_a_snapshot).unwrap();

    for after_calls in 0..simulator.tally.calls {
        for fault in FAULTS {
            play(&mut simulator, seed, Faults::One { after_calls, fault });
        }
    }
}

#[test]
fn a_seed_replays_call_for_call() {
    let tally = || {
        let mut simulator = Simulator::new();
        for seed in 0..20 {
            play(&mut simulator, seed, Faults::Seeded);
        }
        simulator.tally
    };
    assert_eq!(tally(), tally());
}
