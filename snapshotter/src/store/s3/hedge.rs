//! Sends a slow request a second time, and takes whichever answer comes first.
//!
//! S3's slow answers come from single servers and connections, so another try is usually quick.

use std::pin::pin;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// A request is slow once it has taken this many times the usual wait.
const SLOW_FACTOR: u32 = 4;
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(200);
/// The usual wait, until requests have been timed.
const FIRST_USUAL_WAIT: Duration = Duration::from_millis(100);
/// The usual wait is a moving average, in which the latest request has one part in this many.
const AVERAGE_WEIGHT: u32 = 16;
/// The price of a second request. Each request earns one credit, so a store that is slow for everyone gets at most a
/// tenth more requests.
const HEDGE_CREDITS: u32 = 10;
const MAX_CREDITS: u32 = 8 * HEDGE_CREDITS;

pub struct Hedge {
    state: Mutex<State>,
}

struct State {
    usual_wait: Duration,
    credits: u32,
}

impl Default for Hedge {
    fn default() -> Self {
        let state = State {
            usual_wait: FIRST_USUAL_WAIT,
            credits: MAX_CREDITS,
        };
        Self {
            state: Mutex::new(state),
        }
    }
}

impl Hedge {
    /// Sends a request, and a second one if the first is slow. `send` must be safe to repeat.
    pub async fn run<F: Future>(&self, send: impl Fn() -> F) -> F::Output {
        let started = Instant::now();
        let delay = (self.lock().usual_wait * SLOW_FACTOR).max(MIN_HEDGE_DELAY);

        let mut first = pin!(send());
        let answer = if let Ok(answer) = tokio::time::timeout(delay, &mut first).await {
            answer
        } else if self.try_spend_credits() {
            tokio::select! {
                answer = first => answer,
                answer = send() => answer,
            }
        } else {
            first.await
        };

        self.record(started.elapsed().min(delay));
        answer
    }

    fn try_spend_credits(&self) -> bool {
        let mut state = self.lock();
        if state.credits < HEDGE_CREDITS {
            return false;
        }
        state.credits -= HEDGE_CREDITS;
        true
    }

    fn record(&self, wait: Duration) {
        let mut state = self.lock();
        state.usual_wait = (state.usual_wait * (AVERAGE_WEIGHT - 1) + wait) / AVERAGE_WEIGHT;
        state.credits = (state.credits + 1).min(MAX_CREDITS);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of the state panics")
    }
}
