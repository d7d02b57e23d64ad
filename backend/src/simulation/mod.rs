//! A seeded simulation of the real overlay, flush, snapshot and recovery code, over storage that fails.
//!
//! The code runs on small files in memory, with its file calls intercepted. `storage` decides the fate of
//! each call, `device` and `contents` know what a power cut would leave, and `promises` knows what a read
//! may return. `docs/durability.md` says how to run and replay it.

mod allocations;
mod calls;
mod contents;
mod device;
mod host;
mod promises;
mod replay;
mod schedule;
mod storage;
mod worker;

use std::panic::{AssertUnwindSafe, catch_unwind};

use self::schedule::{Faults, Stage, Tally};
use self::storage::{Crash, FAULTS};

/// Part of a schedule, which a crash cuts short.
type Step = Result<(), Crash>;

/// Passes over an error that a fault can explain. Any other is a bug.
#[track_caller]
fn tolerate<T>(result: Result<T, impl std::fmt::Display>) -> Option<T> {
    if let Err(error) = &result {
        assert!(
            storage::with(|storage| storage.is_sick),
            "with no fault to explain it: {error}"
        );
    }
    result.ok()
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

/// A schedule that fails is played again, to print its steps.
fn play(stage: &mut Stage, seed: u64, faults: Faults) {
    if catch_unwind(AssertUnwindSafe(|| stage.play(seed, faults))).is_err() {
        println!("SNAPBLK_TEST_SEED={seed} fails, with faults {faults:?}:");
        stage.is_traced = true;
        stage.play(seed, faults);
        panic!("seed {seed} failed once, and then passed");
    }
}

#[test]
fn seeded_schedules_of_faults_break_no_promise() {
    let (first, mut stage) = (setting("SNAPBLK_TEST_SEED"), Stage::new());
    let count = setting("SNAPBLK_TEST_SCHEDULES").unwrap_or(if first.is_some() { 1 } else { 2000 });
    stage.is_traced = count == 1;
    for (done, seed) in (1..=count).zip(first.unwrap_or(0)..) {
        play(&mut stage, seed, Faults::Seeded);
        if done % 10_000 == 0 || done == count {
            println!("{done} schedules: {:?}", stage.tally);
        }
    }
    let Tally {
        calls,
        kills,
        power_cuts,
        failed_syncs,
        stalls,
        snapshots,
    } = stage.tally;
    let rarest = [calls, kills, power_cuts, failed_syncs, stalls, snapshots]
        .into_iter()
        .min()
        .unwrap();
    assert!(
        rarest as u64 >= count / 100,
        "the schedules miss a kind of fault: {:?}",
        stage.tally
    );
}

#[test]
fn no_fault_at_any_call_of_a_schedule_with_a_snapshot_breaks_a_promise() {
    let mut stage = Stage::new();
    let mut takes_a_snapshot = |seed: &u64| {
        stage.tally = Tally::default();
        play(&mut stage, *seed, Faults::One(0, &[]));
        stage.tally.snapshots > 0
    };
    let seed = (0..1000).find(&mut takes_a_snapshot).unwrap();
    for call in 0..stage.tally.calls {
        FAULTS
            .into_iter()
            .for_each(|fault| play(&mut stage, seed, Faults::One(call, fault)));
    }
}

#[test]
fn a_seed_replays_call_for_call() {
    let tally = || {
        let mut stage = Stage::new();
        (0..20).for_each(|seed| play(&mut stage, seed, Faults::Seeded));
        stage.tally
    };
    assert_eq!(tally(), tally());
}
