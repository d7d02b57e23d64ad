//! Keeps a guest from flooding the log.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

const BURST: u32 = 5;
const PERIOD: Duration = Duration::from_secs(60);

/// Lets a few warnings a minute through, and counts the rest.
#[derive(Debug, Default)]
pub struct Throttle {
    period_start: Option<Instant>,
    logged: u32,
    suppressed: u64,
}

impl Throttle {
    /// Logs a warning, unless there have been too many.
    #[cold]
    pub fn warn(&mut self, message: Arguments<'_>) {
        if self
            .period_start
            .is_none_or(|start| start.elapsed() >= PERIOD)
        {
            (self.period_start, self.logged) = (Some(Instant::now()), 0);
        }
        if self.logged == BURST {
            self.suppressed += 1;
            return;
        }
        self.logged += 1;
        match std::mem::take(&mut self.suppressed) {
            0 => tracing::warn!("{message}"),
            suppressed => tracing::warn!(suppressed, "{message}"),
        }
    }
}
