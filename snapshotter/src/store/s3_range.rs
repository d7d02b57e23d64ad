//! Reading an S3 object through a connection that may break, stall or send less than was asked.

use std::ops::Range;

use aws_sdk_s3::error::ProvideErrorMetadata;
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::primitives::ByteStream;
use bytes::{Buf, Bytes};
use snapblk_cache::block::index;
use snapblk_cache::{Code, Result};

use super::Body;
use super::s3::{ATTEMPTS, READ_TIMEOUT, S3, back_off};
use super::s3_error::{causes, explain, status};

/// The SDK retries a request, but not a body that breaks. This asks again for what is left.
pub struct RangeBody<'a> {
    store: &'a S3,
    key: &'a str,
    /// The bytes that have not arrived yet.
    left: Range<u64>,
    /// The version that the first answer came from.
    etag: Option<String>,
    stream: Option<ByteStream>,
    chunk: Bytes,
}

impl<'a> RangeBody<'a> {
    pub fn new(store: &'a S3, key: &'a str, range: Range<u64>) -> Self {
        Self { store, key, left: range, etag: None, stream: None, chunk: Bytes::new() }
    }

    /// A whole object, if it exists.
    pub fn whole(store: &'a S3, key: &'a str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let mut body = Self::new(store, key, 0..0);
        let Some(answer) = body.request(None)? else { return Ok(None) };
        let length = answer.content_length.and_then(|length| u64::try_from(length).ok());
        let length =
            length.filter(|&length| length <= max_bytes).ok_or_else(|| super::too_long(max_bytes))?;
        (body.left, body.stream) = (0..length, Some(answer.body));
        let mut bytes = vec![0; index(length)];
        body.fill(&mut bytes).map(|()| Some(bytes))
    }

    fn request(&mut self, range: Option<String>) -> Result<Option<GetObjectOutput>> {
        let get =
            self.store.client.get_object().bucket(&self.store.bucket).key(self.store.full_key(self.key));
        match self.store.runtime.block_on(get.set_range(range).set_if_match(self.etag.clone()).send()) {
            Ok(answer) => {
                self.etag.clone_from(&answer.e_tag);
                Ok(Some(answer))
            }
            Err(error) if error.code() == Some("NoSuchKey") => Ok(None),
            Err(error) if status(&error) == Some(416) => Err(super::truncated()),
            Err(error) if status(&error) == Some(412) => {
                Err(Code::Corrupt.error("the object changed while it was read"))
            }
            Err(error) => Err(explain(&error)),
        }
    }

    /// The next bytes, or why this connection has no more.
    fn next_chunk(&mut self) -> Result<std::result::Result<Bytes, String>> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                let range = format!("bytes={}-{}", self.left.start, self.left.end - 1);
                let answer = self.request(Some(range))?.ok_or_else(super::missing)?;
                // An answer without a range is the whole object.
                let start = answer
                    .content_range()
                    .map_or(Some(0), |range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
                if start != Some(self.left.start) {
                    return Ok(Err("it answered with another range than was asked for".into()));
                }
                self.stream.insert(answer.body)
            }
        };
        Ok(
            match self
                .store
                .runtime
                .block_on(async { tokio::time::timeout(READ_TIMEOUT, stream.next()).await })
            {
                Ok(Some(Ok(chunk))) => Ok(chunk),
                Ok(Some(Err(error))) => Err(causes(&error)),
                Ok(None) => Err("its answer ended early".into()),
                Err(_) => Err(format!("it sent nothing for {READ_TIMEOUT:?}")),
            },
        )
    }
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
            match self.next_chunk()? {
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
