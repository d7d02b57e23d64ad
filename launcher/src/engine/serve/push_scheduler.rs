//! Decides when a persistent disk is pushed while its server runs. It does no I/O.

use std::time::{Duration, Instant};

use snapblk_cache::model::persistence::Policy;

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);
const LOG_PERIOD: Duration = Duration::from_secs(60);

pub struct PushScheduler {
    /// How often to push while a VM is attached.
    period: Option<Duration>,
    pushes_when_vm_leaves: bool,
    is_vm_attached: bool,
    next_push: Option<Instant>,
    /// How long to wait if the next push fails.
    retry_delay: Duration,
    last_logged_failure: Option<Instant>,
}

impl PushScheduler {
    /// `policy` is `None` for a disk that is not persistent, which is never pushed.
    ///
    /// A server that `stops_with_first_vm` pushes as it stops, so no push is scheduled for that.
    pub fn new(policy: Option<Policy>, stops_with_first_vm: bool) -> Self {
        Self {
            period: policy.and_then(Policy::period),
            pushes_when_vm_leaves: policy.is_some() && !stops_with_first_vm,
            is_vm_attached: false,
            next_push: None,
            retry_delay: FIRST_RETRY_DELAY,
            last_logged_failure: None,
        }
    }

    pub fn next_push(&self) -> Option<Instant> {
        self.next_push
    }

    pub fn is_vm_attached(&self) -> bool {
        self.is_vm_attached
    }

    pub fn vm_attached(&mut self, now: Instant) {
        self.is_vm_attached = true;
        if self.next_push.is_none() {
            self.next_push = self.next_periodic_push(now);
        }
    }

    pub fn vm_left(&mut self, now: Instant) {
        self.is_vm_attached = false;
        self.next_push = self.pushes_when_vm_leaves.then_some(now);
    }

    /// A push has ended, and there is no use in repeating it. The period counts from when it `began`, since it has
    /// only what was written until then.
    pub fn push_finished(&mut self, began: Instant, now: Instant) {
        self.next_push = self.next_periodic_push(began).map(|next| next.max(now));
        self.retry_delay = FIRST_RETRY_DELAY;
    }

    /// A push has failed, and is still owed. Each failure in a row doubles the wait.
    pub fn push_failed(&mut self, now: Instant) {
        let retry = now + self.retry_delay;
        self.next_push = match self.next_periodic_push(now) {
            Some(periodic) => Some(periodic.min(retry)),
            None => Some(retry),
        };
        self.retry_delay = (self.retry_delay * 2).min(MAX_RETRY_DELAY);
    }

    /// Each failure is an event, but a store that is down must not add a line to the log every second.
    pub fn should_log_failure(&mut self, now: Instant) -> bool {
        let is_due = self
            .last_logged_failure
            .is_none_or(|last| now >= last + LOG_PERIOD);
        if is_due {
            self.last_logged_failure = Some(now);
        }
        is_due
    }

    fn next_periodic_push(&self, now: Instant) -> Option<Instant> {
        if !self.is_vm_attached {
            return None;
        }
        Some(now + self.period?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every(seconds: u64) -> Option<Policy> {
        Some(Policy {
            every_ms: Some(seconds * 1000),
            ..Policy::default()
        })
    }

    fn seconds_to_next_push(pushes: &PushScheduler, now: Instant) -> Option<u64> {
        Some((pushes.next_push()? - now).as_secs())
    }

    #[test]
    fn a_disk_that_is_not_persistent_is_never_pushed() {
        let now = Instant::now();
        let mut pushes = PushScheduler::new(None, false);
        pushes.vm_attached(now);
        assert_eq!(pushes.next_push(), None);
        pushes.vm_left(now);
        assert_eq!(pushes.next_push(), None);
    }

    #[test]
    fn periodic_pushes_end_with_one_more_when_the_vm_leaves() {
        let now = Instant::now();
        let mut pushes = PushScheduler::new(every(60), false);
        pushes.vm_attached(now);
        assert_eq!(seconds_to_next_push(&pushes, now), Some(60));
        pushes.vm_left(now);
        assert_eq!(seconds_to_next_push(&pushes, now), Some(0));
        pushes.push_finished(now, now);
        assert_eq!(pushes.next_push(), None);
    }

    #[test]
    fn the_time_that_a_push_takes_does_not_add_to_the_period() {
        let began = Instant::now();
        let mut pushes = PushScheduler::new(every(10), false);
        pushes.vm_attached(began);
        for (taken, expected) in [(3, 7), (25, 0)] {
            let now = began + Duration::from_secs(taken);
            pushes.push_finished(began, now);
            assert_eq!(seconds_to_next_push(&pushes, now), Some(expected));
        }
    }

    #[test]
    fn a_server_that_stops_with_its_vm_is_left_to_do_the_last_push() {
        let now = Instant::now();
        let mut pushes = PushScheduler::new(every(60), true);
        pushes.vm_attached(now);
        pushes.vm_left(now);
        assert_eq!(pushes.next_push(), None);
    }

    #[test]
    fn retries_back_off_but_never_wait_longer_than_the_period() {
        let now = Instant::now();
        let mut pushes = PushScheduler::new(every(10), false);
        pushes.vm_attached(now);
        for expected in [2, 4, 8, 10, 10] {
            pushes.push_failed(now);
            assert_eq!(seconds_to_next_push(&pushes, now), Some(expected));
        }
        pushes.push_finished(now, now);
        pushes.push_failed(now);
        assert_eq!(seconds_to_next_push(&pushes, now), Some(2));
    }
}
