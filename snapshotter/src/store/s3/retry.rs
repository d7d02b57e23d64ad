//! How long a request may take, and the one policy by which it is retried. The SDK's own retries are off.

use std::time::{Duration, Instant};

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::RequestId;
use backon::{BlockingRetryable, ExponentialBuilder, Retryable};
use snapblk_cache::{Error, Result};

use super::error::{explain, is_untrusted_certificate, status};
use super::runtime::block_on;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for the start of an answer. The SDK would wait for ever.
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// No retry starts once a request's first failure is this long ago.
const DEADLINE: Duration = Duration::from_secs(120);
/// A request is given up at this many faults, so that a store which is down is soon reported.
const MAX_FAULTS: u32 = 5;
/// The standard variable of AWS's tools. It bounds the attempts of both kinds, in place of [`MAX_FAULTS`].
const MAX_ATTEMPTS_VARIABLE: &str = "AWS_MAX_ATTEMPTS";

/// The jitter makes each wait up to twice as long.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(5))
    .with_jitter()
    .without_max_times();

/// What a failure says of the next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The store works, and asks us to slow down.
    Throttled,
    /// A connection or a server has failed, and another may work.
    Fault,
    /// The same request would fail again.
    Final,
}

impl FailureKind {
    pub fn of<E>(error: &SdkError<E, HttpResponse>) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        // The code goes first, since the end of an upload reports its errors with the status 200.
        match (error.code(), status(error)) {
            (Some("SlowDown"), _) | (_, Some(429)) => Self::Throttled,
            // An answer to HEAD has no code. One without an ID is from a load balancer whose store is down.
            (_, Some(503)) if error.request_id().is_some() => Self::Throttled,
            (Some("InternalError" | "RequestTimeout"), _) => Self::Fault,
            // With 409, another write to the key was under way.
            (_, Some(408 | 409 | 500 | 502..=504)) => Self::Fault,
            (_, Some(300..)) => Self::Final,
            _ => Self::of_missing_answer(error),
        }
    }

    fn of_missing_answer<E: std::error::Error + 'static>(
        error: &SdkError<E, HttpResponse>,
    ) -> Self {
        let was_never_sent = matches!(error, SdkError::ConstructionFailure(_));
        if was_never_sent || is_untrusted_certificate(error) {
            Self::Final
        } else {
            Self::Fault
        }
    }
}

/// A failed attempt at something that takes more than a request, such as reading its body.
pub struct Failure {
    pub error: Error,
    pub kind: FailureKind,
}

impl<E> From<&SdkError<E, HttpResponse>> for Failure
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    fn from(error: &SdkError<E, HttpResponse>) -> Self {
        Self {
            error: explain(error),
            kind: FailureKind::of(error),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            error,
            kind: FailureKind::Final,
        }
    }
}

/// Sends a request until it succeeds, or the policy gives it up.
pub async fn send<T, E, F>(request: impl FnMut() -> F) -> F::Output
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
    F: Future<Output = std::result::Result<T, SdkError<E, HttpResponse>>>,
{
    let mut failures = Failures::default();
    let may_retry = |error: &_| failures.allow_retry(FailureKind::of(error), max_attempts());
    // The SDK's futures are too large for the stack.
    Box::pin(request.retry(BACKOFF).when(may_retry)).await
}

/// Like [`send`], but blocks.
pub fn call<T, E, F>(request: impl FnMut() -> F) -> F::Output
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
    F: Future<Output = std::result::Result<T, SdkError<E, HttpResponse>>>,
{
    block_on(send(request))
}

/// Makes attempts until one succeeds, or the policy gives them up.
pub fn attempt<T>(attempt: impl FnMut() -> std::result::Result<T, Failure>) -> Result<T> {
    let mut failures = Failures::default();
    let may_retry = |failure: &Failure| failures.allow_retry(failure.kind, max_attempts());
    let result = attempt.retry(BACKOFF).when(may_retry).call();
    result.map_err(|failure| failure.error)
}

fn max_attempts() -> Option<u32> {
    std::env::var(MAX_ATTEMPTS_VARIABLE).ok()?.parse().ok()
}

/// The failures of one request.
#[derive(Default)]
struct Failures {
    first_at: Option<Instant>,
    all: u32,
    faults: u32,
}

impl Failures {
    /// Counts a failure, and says whether to try again.
    fn allow_retry(&mut self, kind: FailureKind, max_attempts: Option<u32>) -> bool {
        let first_at = *self.first_at.get_or_insert_with(Instant::now);
        if kind == FailureKind::Final || first_at.elapsed() >= DEADLINE {
            return false;
        }
        self.all += 1;
        self.faults += u32::from(kind == FailureKind::Fault);
        match max_attempts {
            Some(max_attempts) => self.all < max_attempts,
            None => self.faults < MAX_FAULTS,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempts(kind: FailureKind, max_attempts: Option<u32>) -> usize {
        let mut failures = Failures::default();
        let retries = (0..999).take_while(|_| failures.allow_retry(kind, max_attempts));
        1 + retries.count()
    }

    #[test]
    fn only_throttling_is_retried_without_a_count_and_only_until_the_deadline() {
        assert_eq!(attempts(FailureKind::Final, Some(9)), 1);
        assert_eq!(attempts(FailureKind::Fault, None), 5);
        assert_eq!(attempts(FailureKind::Fault, Some(9)), 9);
        assert_eq!(attempts(FailureKind::Throttled, Some(9)), 9);
        assert_eq!(attempts(FailureKind::Throttled, None), 1000);

        for (waited, may_retry) in [(Duration::from_secs(60), true), (DEADLINE, false)] {
            let mut failures = Failures {
                first_at: Some(Instant::now() - waited),
                ..Failures::default()
            };
            assert_eq!(
                failures.allow_retry(FailureKind::Throttled, None),
                may_retry
            );
        }
    }
}
