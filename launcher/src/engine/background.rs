//! Leaves jobs to the background, where at most two snapshotters do them for the whole root.
//!
//! Nothing depends on such a job, so no failure here fails a command.

use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use snapblk_cache::space::safety;
use snapblk_snapshotter::jobs::{BackgroundJob, Job, Lane, Queue};

use super::host::Host;
use super::snapshotter;
use crate::sys;

const FINISH_TIMEOUT: Duration = Duration::from_secs(5);
const FINISH_POLL_PERIOD: Duration = Duration::from_millis(5);

/// One thread for each runner of short jobs that this process has started, which ends when the runner does.
static SHORT_RUNNERS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// Queues a job for a background process, and does not wait for it.
pub fn add(host: &Host, job: BackgroundJob) {
    #[cfg(test)]
    if snapshotter::in_process::is_enabled() {
        let _ = snapshotter::in_process::perform::<(), ()>(host, Job::Background(job), Ok);
        return;
    }

    let lane = Lane::of(&job);
    if Queue::new(host.root(), lane).add(&job).is_ok() {
        start_runner(host, lane);
    }
}

/// Has the jobs done whose runner was killed, as happens when the systemd unit that started it ends.
pub fn resume(host: &Host) {
    for lane in Lane::ALL {
        start_runner(host, lane);
    }
}

/// Does nothing if the lane has a runner, or no job.
fn start_runner(host: &Host, lane: Lane) {
    let Ok(Some(lock)) = Queue::new(host.root(), lane).claim() else {
        return;
    };
    let started = snapshotter::start(host, Job::RunQueue(lane), Some(lock.as_fd()), Stdio::null());
    let Ok((mut runner, _channel)) = started else {
        return;
    };
    if lane == Lane::Long {
        sys::make_idle(&runner);
    }
    let waiter = thread::spawn(move || {
        // The wait only reaps the process.
        let _ = runner.wait();
    });

    let mut short_runners = SHORT_RUNNERS.lock().expect("no holder panics");
    short_runners.retain(|waiter| !waiter.is_finished());
    if lane == Lane::Short {
        short_runners.push(waiter);
    }
}

/// Waits a while for the runners of short jobs that this process has started. Other commands can keep those busy.
pub fn finish_short_jobs() {
    let deadline = Instant::now() + FINISH_TIMEOUT;
    let short_runners = SHORT_RUNNERS.lock().expect("no holder panics");
    while !short_runners.iter().all(JoinHandle::is_finished) && Instant::now() < deadline {
        thread::sleep(FINISH_POLL_PERIOD);
    }
}

/// If this host has holds in a store, has those dropped which nothing needs any more.
pub fn release_holds(host: &Host) {
    if host.catalog.holds().is_ok_and(|holds| !holds.is_empty()) {
        add(host, BackgroundJob::ReleaseHolds);
    }
}

/// Like [`release_holds`], but adds the job also if a layer lacks a hold, since the job writes those too. To find
/// out, this looks at every layer.
pub fn tend_holds(host: &Host) {
    if safety::unheld_origins(&host.catalog).is_ok_and(|unheld| !unheld.is_empty()) {
        add(host, BackgroundJob::ReleaseHolds);
    } else {
        release_holds(host);
    }
}
