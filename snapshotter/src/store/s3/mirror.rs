//! An HTTP range cache in front of S3. It is only ever a shortcut: whatever goes wrong, the store is asked instead.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use aws_sdk_s3::presigning::PresigningConfig;
use bytes::Bytes;
use reqwest::header::{CONTENT_RANGE, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, StatusCode, Url};
use snapblk_cache::{Code, Result};

use super::bucket::Bucket;
use super::error::causes;
use super::range_header;
use super::runtime::block_on;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A cache that is fetching a slice for another host makes us wait, and nginx looks again only every 500 ms.
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// Waiting uses the timeout up, and each byte gives this much back, so a mirror that trickles also times out.
const TIME_PER_BYTE: Duration = Duration::from_micros(1);
/// How long a mirror that has failed is left alone.
const PENALTY: Duration = Duration::from_secs(30);
const SIGNATURE_LIFE: Duration = Duration::from_secs(900);

/// A value, or the reason why the mirror failed. That reason is logged, and never fails a command.
type MirrorResult<T> = std::result::Result<T, String>;

pub struct Mirror {
    url: String,
    client: Client,
    failed_at: Mutex<Option<Instant>>,
}

impl Mirror {
    pub fn new(url: &str) -> Result<Self> {
        let Some(parsed) = Url::parse(url).ok().filter(is_plain_http_url) else {
            return Err(Code::Usage.error("the mirror is not of the form http://HOST:PORT"));
        };
        let mut builder = Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(Policy::none());
        if parsed.scheme() == "http" {
            // Loading the system's certificates takes as long as a round trip.
            builder = builder.tls_certs_only([]);
        }
        let client = builder
            .build()
            .map_err(|error| Code::Failed.error(causes(&error)))?;
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            client,
            failed_at: Mutex::default(),
        })
    }

    /// Whether reads should try the mirror, which they do unless it has failed lately.
    pub fn is_trusted(&self) -> bool {
        self.failed_at().is_none_or(|time| time.elapsed() > PENALTY)
    }

    /// Makes reads bypass the mirror for a while.
    pub fn distrust(&self, why: &str) {
        if self.is_trusted() {
            tracing::warn!(
                "reading from the store for {PENALTY:?}, since the mirror {} failed: {why}",
                self.url
            );
            *self.failed_at() = Some(Instant::now());
        }
    }

    fn failed_at(&self) -> MutexGuard<'_, Option<Instant>> {
        self.failed_at.lock().expect("no holder of the time panics")
    }

    /// Starts to read a range of an object.
    pub fn read(&self, bucket: &Bucket, key: &str, range: &Range<u64>) -> MirrorResult<MirrorBody> {
        let response = with_timeout(READ_TIMEOUT, self.request(bucket, key, range))?;
        let status = response.status();
        if status != StatusCode::PARTIAL_CONTENT || range_start(&response) != Some(range.start) {
            return Err(format!("it answered {status}, and not with the range"));
        }
        Ok(MirrorBody {
            response,
            time_left: READ_TIMEOUT,
        })
    }

    /// Sends the mirror the path and query of a presigned request, which it passes on if it lacks the bytes.
    async fn request(
        &self,
        bucket: &Bucket,
        key: &str,
        range: &Range<u64>,
    ) -> MirrorResult<Response> {
        let life = PresigningConfig::expires_in(SIGNATURE_LIFE).map_err(|error| causes(&error))?;
        let signed = bucket.get_object(key).presigned(life).await;
        let signed = signed.map_err(|error| causes(&error))?;
        // The path follows the third slash of `scheme://host/path?query`.
        let path_and_query = signed.uri().splitn(4, '/').nth(3).unwrap_or_default();

        let request = self
            .client
            .get(format!("{}/{path_and_query}", self.url))
            .header(RANGE, range_header::request(range));
        request.send().await.map_err(describe_without_url)
    }
}

/// A range, as it arrives from the mirror.
pub struct MirrorBody {
    response: Response,
    time_left: Duration,
}

impl MirrorBody {
    pub fn next_chunk(&mut self) -> MirrorResult<Bytes> {
        let started = Instant::now();
        let receive = async { self.response.chunk().await.map_err(describe_without_url) };
        let chunk = with_timeout(self.time_left, receive)?.ok_or("its answer ended early")?;

        let unused = self.time_left.saturating_sub(started.elapsed());
        let earned = TIME_PER_BYTE * u32::try_from(chunk.len()).unwrap_or(0);
        self.time_left = (unused + earned).min(READ_TIMEOUT);
        Ok(chunk)
    }
}

fn is_plain_http_url(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.query().is_none()
}

fn range_start(response: &Response) -> Option<u64> {
    let header = response.headers().get(CONTENT_RANGE)?;
    range_header::start_of(header.to_str().ok()?)
}

/// The URL holds a signature, which must not reach a log.
fn describe_without_url(error: reqwest::Error) -> String {
    causes(&error.without_url())
}

fn with_timeout<T>(
    timeout: Duration,
    work: impl Future<Output = MirrorResult<T>>,
) -> MirrorResult<T> {
    // A timer can only be made inside the runtime.
    match block_on(async { tokio::time::timeout(timeout, work).await }) {
        Ok(result) => result,
        Err(_elapsed) => Err("it is too slow".into()),
    }
}
