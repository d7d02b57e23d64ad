//! Reads an S3 object through a connection that may break, stall or send less than was asked for.

use std::ops::Range;
use std::time::Duration;

use aws_sdk_s3::error::ProvideErrorMetadata;
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::primitives::ByteStream;
use bytes::{Buf, Bytes};
use snapblk_cache::host::counters::Counter;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Result};

use super::bucket::{Bucket, unsigned};
use super::error::{causes, status};
use super::mirror::{Mirror, MirrorBody};
use super::range_header;
use super::retry::{self, Failure, FailureKind};
use super::runtime::block_on;
use crate::store::errors::{archived, missing, too_long, truncated};
use crate::store::interface::{Body, Peeked};

/// How long a body may send nothing before it is asked for again. Each failure in a row doubles that.
const FIRST_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDLE_TIMEOUT: Duration = Duration::from_secs(16);

type Attempt<T> = std::result::Result<T, Failure>;

/// Reads a whole object from the store itself, if it exists.
pub fn get_whole(bucket: &Bucket, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
    let mut body = RangeBody::new(bucket, key, 0..0);
    let Some(answer) = retry::attempt(|| body.request(None))? else {
        return Ok(None);
    };
    let length = match unsigned(answer.content_length) {
        Some(length) if length <= max_bytes => length,
        _ => return Err(too_long(max_bytes)),
    };
    body.remaining = 0..length;
    body.stream = Some(answer.body);

    let mut bytes = vec![0; index(length)];
    body.fill(&mut bytes)?;
    Ok(Some(bytes))
}

/// Reads a few bytes of an object from the store itself.
pub fn peek(bucket: &Bucket, key: &str, range: Range<u64>) -> Result<Peeked> {
    let mut bytes = vec![0; index(range.end - range.start)];
    let mut body = RangeBody::new(bucket, key, range);
    match body.fill(&mut bytes) {
        Ok(()) => Ok(Peeked::Bytes(bytes)),
        Err(fault) if fault.code == Code::Corrupt || body.is_archived => {
            Ok(Peeked::Unreadable(fault))
        }
        Err(error) => Err(error),
    }
}

/// A range of an object. If its body breaks, this asks again for what is left.
pub struct RangeBody<'a> {
    bucket: &'a Bucket,
    key: &'a str,
    /// Where the range began.
    start: u64,
    /// The bytes that have not arrived yet.
    remaining: Range<u64>,
    /// The bytes that have arrived, and that the caller has not taken yet.
    chunk: Bytes,

    stream: Option<ByteStream>,
    /// The version of the object that the first answer came from.
    etag: Option<String>,
    is_archived: bool,

    /// The mirror, until it fails.
    mirror: Option<&'a Mirror>,
    mirror_body: Option<MirrorBody>,
    mirrored_bytes: u64,

    /// The root whose download counters include this range.
    counted_in: Option<&'a Root>,
}

impl<'a> RangeBody<'a> {
    pub fn new(bucket: &'a Bucket, key: &'a str, range: Range<u64>) -> Self {
        Self {
            bucket,
            key,
            start: range.start,
            remaining: range,
            chunk: Bytes::new(),
            stream: None,
            etag: None,
            is_archived: false,
            mirror: None,
            mirror_body: None,
            mirrored_bytes: 0,
            counted_in: None,
        }
    }

    /// Reads from the mirror, if there is one, for as long as it works.
    pub fn with_mirror(mut self, mirror: Option<&'a Mirror>) -> Self {
        self.mirror = mirror;
        self
    }

    /// Adds what arrives to the root's download counters.
    pub fn counted_in(mut self, root: &'a Root) -> Self {
        self.counted_in = Some(root);
        self
    }

    /// Returns the next bytes, and reconnects if it must.
    fn next_chunk(&mut self) -> Result<Bytes> {
        if let Some(mirror) = self.mirror {
            match self.receive_from_mirror(mirror) {
                Ok(chunk) => return Ok(chunk),
                Err(why) => {
                    mirror.distrust(&why);
                    self.mirror = None;
                }
            }
        }

        let mut idle_timeout = FIRST_IDLE_TIMEOUT;
        retry::attempt(|| {
            let received = self.receive_from_store(idle_timeout);
            if received.is_err() {
                self.stream = None;
                idle_timeout = (idle_timeout * 2).min(MAX_IDLE_TIMEOUT);
            }
            received
        })
    }

    fn receive_from_mirror(&mut self, mirror: &Mirror) -> std::result::Result<Bytes, String> {
        let mut body = match self.mirror_body.take() {
            Some(body) => body,
            None => mirror.read(self.bucket, self.key, &self.remaining)?,
        };
        let chunk = body.next_chunk()?;
        self.mirror_body = Some(body);
        self.mirrored_bytes += chunk.len() as u64;
        Ok(chunk)
    }

    fn receive_from_store(&mut self, idle_timeout: Duration) -> Attempt<Bytes> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                let range = range_header::request(&self.remaining);
                let answer = self.request(Some(range))?.ok_or_else(missing)?;
                if range_start(&answer) != Some(self.remaining.start) {
                    return Err(broken("it answered with another range than was asked for"));
                }
                self.stream.insert(answer.body)
            }
        };
        let next = block_on(async { tokio::time::timeout(idle_timeout, stream.next()).await });
        match next {
            Ok(Some(Ok(chunk))) => Ok(chunk),
            Ok(Some(Err(error))) => Err(broken(&causes(&error))),
            Ok(None) => Err(broken("its answer ended early")),
            Err(_elapsed) => Err(broken(&format!("it sent nothing for {idle_timeout:?}"))),
        }
    }

    /// Sends one GET. Returns `None` if the object does not exist.
    fn request(&mut self, range: Option<String>) -> Attempt<Option<GetObjectOutput>> {
        let get = self
            .bucket
            .get_object(self.key)
            .set_range(range)
            .set_if_match(self.etag.clone());
        match block_on(self.bucket.hedge.run(|| Box::pin(get.clone().send()))) {
            Ok(answer) => {
                self.etag.clone_from(&answer.e_tag);
                Ok(Some(answer))
            }
            Err(error) if error.code() == Some("NoSuchKey") => Ok(None),
            Err(error) if error.code() == Some("InvalidObjectState") => {
                self.is_archived = true;
                Err(archived().into())
            }
            Err(error) if status(&error) == Some(416) => Err(truncated().into()),
            Err(error) if status(&error) == Some(412) => {
                let changed = Code::Corrupt.error("the object changed while it was read");
                Err(changed.into())
            }
            Err(error) => Err(Failure::from(&error)),
        }
    }
}

/// The connection is of no more use, and a new one may work.
fn broken(why: &str) -> Failure {
    Failure {
        error: Code::Unavailable.error(format!("the store keeps failing: {why}")),
        kind: FailureKind::Fault,
    }
}

fn range_start(answer: &GetObjectOutput) -> Option<u64> {
    match answer.content_range() {
        Some(header) => range_header::start_of(header),
        // An answer without a range is the whole object.
        None => Some(0),
    }
}

impl Body for RangeBody<'_> {
    fn fill(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.chunk.is_empty() {
                if self.remaining.is_empty() {
                    return Err(truncated());
                }
                self.chunk = self.next_chunk()?;
                self.chunk
                    .truncate(index(self.remaining.end - self.remaining.start));
                self.remaining.start += self.chunk.len() as u64;
            }
            let (now, later) = bytes.split_at_mut(self.chunk.len().min(bytes.len()));
            self.chunk.copy_to_slice(now);
            bytes = later;
        }
        Ok(())
    }
}

impl Drop for RangeBody<'_> {
    fn drop(&mut self) {
        if let Some(root) = self.counted_in {
            Counter::DownloadedBytes.add(root, self.remaining.start - self.start);
            Counter::MirrorBytes.add(root, self.mirrored_bytes);
        }
    }
}
