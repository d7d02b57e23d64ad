//! Keeps a guest from flooding the log.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

const WARNINGS_PER_PERIOD: u32 = 5;
const PERIOD: Duration = Duration::from_secs(60);

/// Lets a few warnings a minute through, and counts the rest.
#[derive(Debug, Default)]
pub struct Throttle {
    period_start: Option<Instant>,
    /// The warnings logged in this period.
    logged: u32,
    /// The warnings dropped since the last one that was logged.
    suppressed: u64,
}

impl Throttle {
    /// Logs a warning, unless there have been too many.
    #[cold]
    pub fn warn(&mut self, message: Arguments<'_>) {
        let is_in_period = self
            .period_start
            .is_some_and(|start| start.elapsed() < PERIOD);
        if !is_in_period {
            self.period_start = Some(Instant::now());
            self.logged = 0;
        }

        if self.logged == WARNINGS_PER_PERIOD {
            self.suppressed += 1;
            return;
        }

        if self.suppressed == 0 {
            tracing::warn!("{message}");
        } else {
            tracing::warn!(suppressed = self.suppressed, "{message}");
        }
        self.logged += 1;
        self.suppressed = 0;
    }
}
