//! Sends a slow request a second time, and takes whichever answer comes first.
//!
//! S3's slow answers come from single servers and connections, so another try is usually quick.

use std::pin::pin;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A request is slow once it has taken this many times the usual wait.
const SLOW_FACTOR: u32 = 4;
const LEAST_PATIENCE: Duration = Duration::from_millis(200);
/// Each request earns one credit, so a store that is slow for everyone gets at most a tenth more.
const HEDGE_CREDITS: u32 = 10;
const MOST_CREDITS: u32 = 8 * HEDGE_CREDITS;

/// The usual wait for an answer, and the credits in hand.
pub struct Hedge(Mutex<(Duration, u32)>);

impl Default for Hedge {
    fn default() -> Self {
        Self(Mutex::new((Duration::from_millis(100), MOST_CREDITS)))
    }
}

impl Hedge {
    /// `send` must be safe to repeat.
    pub async fn run<F: Future>(&self, send: impl Fn() -> F) -> F::Output {
        let state = || self.0.lock().expect("no holder of the state panics");
        let (started, patience) = (
            Instant::now(),
            (state().0 * SLOW_FACTOR).max(LEAST_PATIENCE),
        );
        let spend = || {
            let credits = &mut state().1;
            credits
                .checked_sub(HEDGE_CREDITS)
                .map(|left| *credits = left)
                .is_some()
        };
        let mut first = pin!(send());
        let answer = match tokio::time::timeout(patience, &mut first).await {
            Ok(answer) => answer,
            Err(_) if spend() => {
                tokio::select! { answer = first => answer, answer = send() => answer }
            }
            Err(_) => first.await,
        };
        let (usual, credits) = &mut *state();
        *usual = (*usual * 15 + started.elapsed().min(patience)) / 16;
        *credits = (*credits + 1).min(MOST_CREDITS);
        answer
    }
}
