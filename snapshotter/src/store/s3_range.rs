//! Reading an S3 object through a connection that may break, stall or send less than was asked.

use std::ops::Range;
use std::time::Duration;

use aws_sdk_s3::error::ProvideErrorMetadata;
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::primitives::ByteStream;
use bytes::{Buf, Bytes};
use snapblk_cache::host::counters::Counter;
use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Result};

use super::mirror::{Mirror, Mirrored};
use super::s3::{ATTEMPTS, S3, back_off, runtime};
use super::s3_error::{causes, explain, status};
use super::{Body, Peeked};

/// How long a body may send nothing before it is asked for again. Each failure in a row doubles that.
const FIRST_SILENCE: Duration = Duration::from_secs(1);

/// The SDK retries a request, but not a body that breaks. This asks again for what is left.
pub struct RangeBody<'a> {
    store: &'a S3,
    key: &'a str,
    /// The bytes that have not arrived yet.
    left: Range<u64>,
    /// The version that the first answer came from.
    etag: Option<String>,
    stream: Option<ByteStream>,
    /// The mirror, for as long as it works, and its answer.
    mirror: Option<(&'a Mirror, Option<Mirrored>)>,
    chunk: Bytes,
    /// For the range of a layer: where it started, and how much of it the mirror has sent.
    counted: Option<(u64, u64)>,
    is_archived: bool,
}

impl<'a> RangeBody<'a> {
    pub fn new(store: &'a S3, key: &'a str, range: Range<u64>) -> Self {
        let mirror = store
            .mirror
            .as_ref()
            .filter(|mirror| mirror.is_trusted())
            .map(|mirror| (mirror, None));
        let counted = Some((range.start, 0));
        Self {
            store,
            key,
            left: range,
            etag: None,
            stream: None,
            mirror,
            chunk: Bytes::new(),
            counted,
            is_archived: false,
        }
    }

    /// A whole object, if it exists. It never comes from the mirror, since it may have changed.
    pub fn whole(store: &'a S3, key: &'a str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let mut body = Self::new(store, key, 0..0);
        (body.mirror, body.counted) = (None, None);
        let Some(answer) = body.request(None)? else {
            return Ok(None);
        };
        let length = answer
            .content_length
            .and_then(|length| u64::try_from(length).ok());
        let length = length
            .filter(|&length| length <= max_bytes)
            .ok_or_else(|| super::too_long(max_bytes))?;
        (body.left, body.stream) = (0..length, Some(answer.body));
        let mut bytes = vec![0; index(length)];
        body.fill(&mut bytes).map(|()| Some(bytes))
    }

    /// A few bytes of an object, from the store itself.
    pub fn peek(store: &'a S3, key: &'a str, range: Range<u64>) -> Result<Peeked> {
        let mut bytes = vec![0; index(range.end - range.start)];
        let mut body = Self::new(store, key, range);
        (body.mirror, body.counted) = (None, None);
        match body.fill(&mut bytes) {
            Ok(()) => Ok(Peeked::Bytes(bytes)),
            Err(fault) if fault.code == Code::Corrupt || body.is_archived => {
                Ok(Peeked::Unreadable(fault))
            }
            Err(error) => Err(error),
        }
    }

    fn request(&mut self, range: Option<String>) -> Result<Option<GetObjectOutput>> {
        let get = self
            .store
            .client
            .get_object()
            .bucket(&self.store.bucket)
            .key(self.store.full_key(self.key));
        let get = get.set_range(range).set_if_match(self.etag.clone());
        match runtime().block_on(self.store.hedge.run(|| Box::pin(get.clone().send()))) {
            Ok(answer) => {
                self.etag.clone_from(&answer.e_tag);
                Ok(Some(answer))
            }
            Err(error) if error.code() == Some("NoSuchKey") => Ok(None),
            Err(error) if error.code() == Some("InvalidObjectState") => {
                self.is_archived = true;
                Err(super::archived())
            }
            Err(error) if status(&error) == Some(416) => Err(super::truncated()),
            Err(error) if status(&error) == Some(412) => {
                Err(Code::Corrupt.error("the object changed while it was read"))
            }
            Err(error) => Err(explain(&error)),
        }
    }

    fn next_from_mirror(&mut self) -> Option<Bytes> {
        let (mirror, answer) = self.mirror.take()?;
        let answer = answer.map_or_else(|| mirror.read(self.store, self.key, &self.left), Ok);
        let next = answer.and_then(|mut answer| Ok((answer.next()?, answer)));
        let (chunk, answer) = next.inspect_err(|why| mirror.distrust(why)).ok()?;
        self.mirror = Some((mirror, Some(answer)));
        self.counted
            .iter_mut()
            .for_each(|counted| counted.1 += chunk.len() as u64);
        Some(chunk)
    }

    /// The next bytes, or why this connection has no more.
    fn next_from_store(&mut self, silence: Duration) -> Result<std::result::Result<Bytes, String>> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                let range = format!("bytes={}-{}", self.left.start, self.left.end - 1);
                let answer = self.request(Some(range))?.ok_or_else(super::missing)?;
                // An answer without a range is the whole object.
                if answer.content_range().map_or(Some(0), start_of) != Some(self.left.start) {
                    return Ok(Err(
                        "it answered with another range than was asked for".into()
                    ));
                }
                self.stream.insert(answer.body)
            }
        };
        Ok(
            match runtime().block_on(async { tokio::time::timeout(silence, stream.next()).await }) {
                Ok(Some(Ok(chunk))) => Ok(chunk),
                Ok(Some(Err(error))) => Err(causes(&error)),
                Ok(None) => Err("its answer ended early".into()),
                Err(_) => Err(format!("it sent nothing for {silence:?}")),
            },
        )
    }
}

/// The first offset in a `Content-Range` header.
pub fn start_of(content_range: &str) -> Option<u64> {
    content_range
        .strip_prefix("bytes ")?
        .split_once('-')?
        .0
        .parse()
        .ok()
}

impl Body for RangeBody<'_> {
    fn fill(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        let mut failures = 0;
        while !bytes.is_empty() {
            if !self.chunk.is_empty() {
                let (now, later) = bytes.split_at_mut(self.chunk.len().min(bytes.len()));
                self.chunk.copy_to_slice(now);
                bytes = later;
                continue;
            }
            if self.left.is_empty() {
                return Err(super::truncated());
            }
            let next = match self.next_from_mirror() {
                Some(chunk) => Ok(chunk),
                None => self.next_from_store(FIRST_SILENCE * (1 << failures))?,
            };
            match next {
                Ok(mut chunk) => {
                    chunk.truncate(index(self.left.end - self.left.start));
                    self.left.start += chunk.len() as u64;
                    (self.chunk, failures) = (chunk, 0);
                }
                Err(why) if failures + 1 == ATTEMPTS => {
                    return Err(Code::Unavailable.error(format!("the store keeps failing: {why}")));
                }
                Err(_) => {
                    self.stream = None;
                    back_off(&mut failures);
                }
            }
        }
        Ok(())
    }
}

impl Drop for RangeBody<'_> {
    fn drop(&mut self) {
        if let Some((start, mirrored_bytes)) = self.counted {
            Counter::DownloadedBytes.add(&self.store.root, self.left.start - start);
            Counter::MirrorBytes.add(&self.store.root, mirrored_bytes);
        }
    }
}
