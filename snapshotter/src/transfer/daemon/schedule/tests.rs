//! Tests of the order in which frames are fetched.

use super::*;

const FRAMES: usize = 40;

/// A layer of which two frames fill a task.
fn schedule() -> (Schedule, LayerId, Instant) {
    let mut schedule = Schedule::new(3);
    let id = LayerId::random();
    schedule.add(
        id,
        "store",
        1 << 18,
        std::iter::repeat_n(1 << 19, FRAMES),
        0..FRAMES,
    );
    schedule.need(id, 0..FRAMES);
    schedule.fetch_needed(id);
    (schedule, id, Instant::now())
}

fn task(next: Next) -> Task {
    match next {
        Next::Run(task) => task,
        other => panic!("expected a task, not {other:?}"),
    }
}

#[test]
fn a_miss_waits_for_no_cap_and_hints_go_before_the_bulk_fetch() {
    let (mut schedule, id, now) = schedule();
    schedule.bandwidth = Some(1 << 20);
    for frame in [30, 9, 8] {
        schedule.hint(id, frame);
    }
    schedule.want(id, 30, now);
    let later = now + Duration::from_secs(1);
    assert_eq!(task(schedule.take(Lane::Background, now)).frames, 8..10);
    assert_eq!(schedule.take(Lane::Background, now), Next::WaitUntil(later));
    assert_eq!(task(schedule.take(Lane::Miss, now)).frames, 30..31);

    schedule.want(id, 9, now);
    assert_eq!(
        schedule.take(Lane::Miss, now),
        Next::Wait,
        "it is on its way already"
    );
    assert_eq!(task(schedule.take(Lane::Background, later)).frames, 0..2);
}

#[test]
fn the_bulk_fetch_starts_with_the_smallest_layer_and_yields_to_hints_in_flight() {
    let (mut schedule, large, now) = schedule();
    let small = LayerId::random();
    schedule.add(
        small,
        "store",
        1 << 18,
        std::iter::repeat_n(1 << 19, 2),
        0..2,
    );
    schedule.need(small, 0..2);
    schedule.fetch_needed(small);
    schedule.hint(large, 30);
    let hinted = task(schedule.take(Lane::Background, now));
    assert_eq!(task(schedule.take(Lane::Background, now)).layer, small);
    assert_eq!(schedule.take(Lane::Background, now), Next::Wait);

    schedule.arrived(large, 30);
    schedule.finish(&hinted, now);
    assert_eq!(task(schedule.take(Lane::Background, now)).layer, large);
}

#[test]
fn whatever_fails_every_frame_arrives_once_in_the_end() {
    for seed in 0..200 {
        let (mut schedule, id, mut now) = schedule();
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut running: Vec<Task> = Vec::new();
        let mut arrivals = [0; FRAMES];
        for step in 0..2000 {
            let frame = rng.usize(..FRAMES);
            match rng.u8(..5) {
                0 if step < 50 && arrivals[frame] == 0 => schedule.want(id, frame, now),
                1 if step < 50 => schedule.hint(id, frame),
                2 | 3 => {
                    let lane = [Lane::Miss, Lane::Background][frame % 2];
                    if let Next::Run(task) = schedule.take(lane, now) {
                        running.push(task);
                    }
                }
                4 if !running.is_empty() => {
                    let task = running.swap_remove(frame % running.len());
                    for frame in task.frames.clone().take_while(|_| step > 200 || rng.bool()) {
                        schedule.arrived(id, frame);
                        arrivals[frame] += 1;
                    }
                    schedule.finish(&task, now);
                }
                _ => now += Duration::from_secs(1),
            }
        }
        assert_eq!(arrivals, [1; FRAMES], "seed {seed}");
    }
}

#[test]
fn the_bulk_fetch_leaves_out_frames_that_no_disk_needs_until_one_does() {
    let mut schedule = Schedule::new(3);
    let (id, now) = (LayerId::random(), Instant::now());
    schedule.add(
        id,
        "store",
        1 << 18,
        std::iter::repeat_n(1, FRAMES),
        0..FRAMES,
    );
    assert!(schedule.need(id, 4..6));
    schedule.fetch_needed(id);
    assert_eq!(task(schedule.take(Lane::Background, now)).frames, 4..6);
    assert_eq!(schedule.take(Lane::Background, now), Next::Wait);

    assert!(!schedule.need(id, 4..5));
    assert!(schedule.need(id, 1..2));
    schedule.fetch_needed(id);
    assert_eq!(task(schedule.take(Lane::Background, now)).frames, 1..2);
}

#[test]
fn stores_that_do_not_answer_leave_threads_for_another() {
    let mut schedule = Schedule::new(3);
    let now = Instant::now();
    let started_by_store = ["silent", "also silent", "healthy"].map(|store| {
        let id = LayerId::random();
        schedule.add(
            id,
            store,
            1 << 18,
            std::iter::repeat_n(1 << 20, 100),
            0..100,
        );
        for frame in 0..100 {
            schedule.want(id, frame, now);
        }
        let starts = (0..100).take_while(|_| schedule.take(Lane::Miss, now) != Next::Wait);
        starts.count()
    });
    assert_eq!(started_by_store, [32, 11, 4]);
}
