//! Counts who has a mounted file open, and decides when nobody needs it any more.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use snapblk_cache::sys::mapping::AtomicMapping;

use super::inflight::USER_WORDS;
use super::protocol::{Message, Operation};

/// How often a mount that waits for its end checks for users.
const CHECK_PERIOD: Duration = Duration::from_millis(500);
/// For how many checks a mount waits for its first user.
const CHECKS_BEFORE_FIRST_USER: u32 = 60;
/// For how many checks it waits after the last one.
const CHECKS_AFTER_LAST_USER: u32 = 1;

/// The low bits of a word, which hold the count. That leaves 40 bits to tell messages apart.
const COUNT_MASK: u64 = (1 << 24) - 1;

/// The count, in the shared record of requests in flight. The worker keeps it, and the keeper reads it.
pub struct Users {
    mapping: AtomicMapping<AtomicU64>,
}

impl Users {
    pub fn map(record: &File) -> io::Result<Self> {
        let mapping = AtomicMapping::new(record, USER_WORDS * size_of::<u64>())?;
        Ok(Self { mapping })
    }

    /// Counts a message that opens or closes the file. Call it before the message is answered.
    #[inline]
    pub fn note(&self, message: &Message) {
        match message.operation {
            Operation::Open { .. } => {
                self.add(1, message.unique);
                self.was_opened().store(1, Ordering::Relaxed);
            }
            Operation::Release => self.add(-1, message.unique),
            _ => {}
        }
    }

    /// How many times the file is open now. A mapping counts until it is gone.
    pub fn open_count(&self) -> u64 {
        self.count().load(Ordering::Acquire) & COUNT_MASK
    }

    pub fn any(&self) -> bool {
        self.open_count() > 0
    }

    /// Forgets that the file has been opened so far.
    pub fn forget_opens(&self) {
        self.was_opened().store(0, Ordering::Relaxed);
    }

    /// A new worker may be given the last message again. So the count's word also has the low bits of
    /// the `unique` of the message that changed it last, and both change in one store.
    fn add(&self, change: i64, unique: u64) {
        let word = self.count().load(Ordering::Acquire);
        let changed_by = unique << COUNT_MASK.count_ones();
        if word & !COUNT_MASK == changed_by {
            return;
        }
        let count = (word & COUNT_MASK).saturating_add_signed(change);
        self.count().store(changed_by | count, Ordering::Release);
    }

    fn count(&self) -> &AtomicU64 {
        &self.mapping.words()[0]
    }

    /// Set by each open, so that a short one between two checks is not missed.
    fn was_opened(&self) -> &AtomicU64 {
        &self.mapping.words()[1]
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

        let was_opened = users.was_opened().swap(0, Ordering::Relaxed) != 0;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuse::inflight;

    #[test]
    fn a_message_that_is_replayed_counts_once() {
        let users = Users::map(&inflight::create().unwrap()).unwrap();
        let open = Operation::Open {
            is_for_writing: true,
        };
        let steps = [
            (2, open, true),
            (4, open, true),
            (6, Operation::Release, true),
            (8, Operation::Release, false),
        ];
        for (unique, operation, is_in_use) in steps {
            for _replay in 0..2 {
                users.note(&Message { unique, operation });
                assert_eq!(users.any(), is_in_use, "after message {unique}");
            }
        }
    }
}
