//! Counts who has a mounted file open, and decides when nobody needs it any more.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How often a mount that waits for its end checks for users.
const CHECK_PERIOD: Duration = Duration::from_millis(500);
/// For how many checks a mount waits for its first user.
const CHECKS_BEFORE_FIRST_USER: u32 = 60;
/// For how many checks it waits after the last one.
const CHECKS_AFTER_LAST_USER: u32 = 1;

#[derive(Debug, Default)]
pub struct Users {
    /// How many times the file is open. A mapping counts until it is gone.
    open: AtomicUsize,
    /// Set by each open, so that a short one between two checks is not missed.
    was_opened: AtomicBool,
}

impl Users {
    pub fn note_open(&self) {
        self.open.fetch_add(1, Ordering::Relaxed);
        self.was_opened.store(true, Ordering::Relaxed);
    }

    pub fn note_close(&self) {
        self.open.fetch_sub(1, Ordering::Relaxed);
    }

    /// Whether anyone has the file open now.
    pub fn any(&self) -> bool {
        self.open.load(Ordering::Relaxed) > 0
    }
}

/// Counts down the checks that find no user.
pub struct IdleCountdown {
    checks_left: u32,
    next_check: Instant,
}

impl IdleCountdown {
    pub fn new() -> Self {
        Self {
            checks_left: CHECKS_BEFORE_FIRST_USER,
            next_check: Instant::now() + CHECK_PERIOD,
        }
    }

    /// When it is time for [`Self::has_run_out`].
    pub fn next_check(&self) -> Instant {
        self.next_check
    }

    /// Makes a check if one is due, and says whether that found the file unused for long enough.
    pub fn has_run_out(&mut self, users: &Users) -> bool {
        let now = Instant::now();
        if now < self.next_check {
            return false;
        }
        self.next_check = now + CHECK_PERIOD;

        let was_opened = users.was_opened.swap(false, Ordering::Relaxed);
        if was_opened || users.any() {
            self.checks_left = CHECKS_AFTER_LAST_USER;
            return false;
        }
        if self.checks_left > 0 {
            self.checks_left -= 1;
            return false;
        }
        true
    }
}
