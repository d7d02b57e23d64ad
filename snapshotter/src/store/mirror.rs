//! An HTTP range cache in front of S3. It is only ever a shortcut: whatever goes wrong, the store is asked.

use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aws_sdk_s3::presigning::PresigningConfig;
use bytes::Bytes;
use reqwest::header::{CONTENT_RANGE, RANGE};
use reqwest::{Client, Response, Url};
use snapblk_cache::{Code, Result};

use super::s3::{S3, runtime};
use super::s3_error::causes;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A cache that is fetching a slice for another host makes us wait, and nginx looks again only every 500 ms.
const PATIENCE: Duration = Duration::from_secs(3);
/// Each byte earns this much more, so a mirror that trickles counts as slow too.
const PATIENCE_PER_BYTE: Duration = Duration::from_nanos(1000);
/// How long a mirror that has failed is left alone.
const PENALTY: Duration = Duration::from_secs(30);
const SIGNATURE_LIFE: Duration = Duration::from_secs(900);

pub struct Mirror {
    url: String,
    client: Client,
    failed_at: Mutex<Option<Instant>>,
}

/// A range, as it arrives from the mirror.
pub struct Mirrored {
    answer: Response,
    patience: Duration,
}

impl Mirror {
    pub fn new(url: &str) -> Result<Self> {
        let parsed = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let parsed = parsed.filter(|url| url.username().is_empty() && url.query().is_none());
        let parsed = parsed
            .ok_or_else(|| Code::Usage.error("the mirror is not of the form http://HOST:PORT"))?;
        let mut client = Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        if parsed.scheme() == "http" {
            // Loading the system's certificates takes as long as a round trip.
            client = client.tls_certs_only([]);
        }
        let client = client
            .build()
            .map_err(|error| Code::Failed.error(causes(&error)))?;
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            client,
            failed_at: Mutex::default(),
        })
    }

    pub fn is_trusted(&self) -> bool {
        self.failed_at
            .lock()
            .is_ok_and(|failed| failed.is_none_or(|at| at.elapsed() > PENALTY))
    }

    pub fn distrust(&self, why: &str) {
        if self.is_trusted() {
            tracing::warn!(
                "reading from the store for {PENALTY:?}, since the mirror {} failed: {why}",
                self.url
            );
            let _ = self
                .failed_at
                .lock()
                .map(|mut failed| *failed = Some(Instant::now()));
        }
    }

    /// Sends the mirror the path and query of a presigned request, which it passes on if it lacks the bytes.
    pub fn read(
        &self,
        store: &S3,
        key: &str,
        range: &Range<u64>,
    ) -> std::result::Result<Mirrored, String> {
        let read = async {
            let life =
                PresigningConfig::expires_in(SIGNATURE_LIFE).map_err(|error| causes(&error))?;
            let get = store
                .client
                .get_object()
                .bucket(&store.bucket)
                .key(store.full_key(key));
            let signed = get.presigned(life).await.map_err(|error| causes(&error))?;
            let path = signed.uri().splitn(4, '/').nth(3).unwrap_or_default();
            let request = self.client.get(format!("{}/{path}", self.url));
            let request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            // The URL holds a signature, which must not reach a log.
            let answer = request
                .send()
                .await
                .map_err(|error| causes(&error.without_url()))?;
            let start = answer
                .headers()
                .get(CONTENT_RANGE)
                .and_then(|range| range.to_str().ok());
            if answer.status() != 206
                || start.and_then(super::s3_range::start_of) != Some(range.start)
            {
                return Err(format!(
                    "it answered {}, and not with the range",
                    answer.status()
                ));
            }
            Ok(Mirrored {
                answer,
                patience: PATIENCE,
            })
        };
        within(PATIENCE, read)
    }
}

impl Mirrored {
    pub fn next(&mut self) -> std::result::Result<Bytes, String> {
        let started = Instant::now();
        let next = async {
            self.answer
                .chunk()
                .await
                .map_err(|error| causes(&error.without_url()))
        };
        let chunk = within(self.patience, next)?.ok_or("its answer ended early")?;
        let earned = PATIENCE_PER_BYTE * u32::try_from(chunk.len()).unwrap_or(0);
        self.patience = (self.patience.saturating_sub(started.elapsed()) + earned).min(PATIENCE);
        Ok(chunk)
    }
}

fn within<T>(
    patience: Duration,
    work: impl Future<Output = std::result::Result<T, String>>,
) -> std::result::Result<T, String> {
    runtime().block_on(async {
        tokio::time::timeout(patience, work)
            .await
            .map_err(|_| "it is too slow")?
    })
}
