//! Streams an object to S3 in equal parts, several at a time, in bounded memory.

use std::io::{self, Write};
use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::config::StalledStreamProtectionConfig;
use aws_sdk_s3::operation::upload_part::builders::UploadPartFluentBuilder;
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Result};
use tempfile::NamedTempFile;
use tokio::task::JoinSet;

use super::body::BodySender;
use super::bucket::Bucket;
use super::error::{explain, status};
use super::retry::{self, READ_TIMEOUT};
use super::runtime::{block_on, runtime};
use crate::store::interface::Upload;

const MIN_PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
/// What the parts in memory may take between them.
const MEMORY_BYTES: u64 = 96 << 20;
/// A larger part waits in a file. Only a layer of over 300 GiB has such parts.
const MAX_PART_IN_MEMORY_BYTES: u64 = MEMORY_BYTES / 3;
/// The slowest upload that does not time out. The read timeout starts with the request, so it must leave time to send
/// the body. Only that timeout ends a stalled upload from memory, since the SDK counts such a body as sent at once.
const MIN_BYTES_PER_SECOND: u64 = 16 << 10;
/// The same for one part, of which up to twelve share the link.
const MIN_PART_BYTES_PER_SECOND: u64 = 8 << 10;
/// How long the store may take to join the parts. It sends white space meanwhile.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How long an upload that has failed may take to delete its parts.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);

/// The length of every part but the last. Some stores accept only equal parts.
fn part_bytes(max_object_bytes: u64) -> u64 {
    max_object_bytes
        .div_ceil(MAX_PARTS)
        .next_multiple_of(1 << 20)
        .max(MIN_PART_BYTES)
}

struct Part {
    buffer: Buffer,
    length: u64,
}

enum Buffer {
    Memory(Vec<u8>),
    File(NamedTempFile),
}

impl Part {
    fn new(capacity: u64, root: &Root) -> Result<Self> {
        let buffer = if capacity <= MAX_PART_IN_MEMORY_BYTES {
            Buffer::Memory(Vec::with_capacity(index(capacity)))
        } else {
            let file = NamedTempFile::with_prefix_in("part-", root.run())?;
            // The lock tells `gc` that the file is in use.
            file.as_file().lock()?;
            Buffer::File(file)
        };
        Ok(Self { buffer, length: 0 })
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        match &mut self.buffer {
            Buffer::Memory(memory) => memory.extend_from_slice(bytes),
            Buffer::File(file) => file.write_all(bytes)?,
        }
        self.length += bytes.len() as u64;
        Ok(())
    }

    /// The part as a request's body. The part must outlive the request, which reads a file again for each retry.
    async fn take_body(&mut self) -> Result<ByteStream> {
        match &mut self.buffer {
            Buffer::Memory(memory) => Ok(std::mem::take(memory).into()),
            Buffer::File(file) => {
                let body = ByteStream::from_path(file.path()).await;
                Ok(body.map_err(io::Error::from)?)
            }
        }
    }
}

/// An upload. An object that is shorter than one part is sent with a single PUT.
pub struct Multipart<'a> {
    bucket: &'a Bucket,
    root: &'a Root,
    key: &'a str,
    part_bytes: u64,
    written_bytes: u64,
    /// Set from the first full part until the object is complete.
    upload_id: Option<String>,
    filling: Option<Part>,
    sending: JoinSet<Result<CompletedPart>>,
    sent: Vec<CompletedPart>,
}

impl<'a> Multipart<'a> {
    pub fn new(bucket: &'a Bucket, root: &'a Root, key: &'a str, max_bytes: u64) -> Self {
        Self {
            bucket,
            root,
            key,
            part_bytes: part_bytes(max_bytes),
            written_bytes: 0,
            upload_id: None,
            filling: None,
            sending: JoinSet::new(),
            sent: Vec::new(),
        }
    }

    fn begin(&mut self) -> Result<()> {
        let create = self
            .bucket
            .create_upload(self.key)
            .set_storage_class(self.bucket.layer_storage_class());
        let created = retry::call(|| create.clone().send()).map_err(|error| explain(&error))?;
        self.upload_id = created.upload_id;
        Ok(())
    }

    /// Starts to send a part, and waits until there is memory for the next.
    fn send(&mut self, part: Part) -> Result<()> {
        if self.upload_id.is_none() {
            self.begin()?;
        }
        let earlier_parts = self.sent.len() + self.sending.len();
        let number = i32::try_from(earlier_parts + 1).map_err(io::Error::other)?;
        let request = self
            .bucket
            .part_requests(self.key, self.upload_id.clone(), number);
        let bodies = self.bucket.bodies.clone();
        let send = send_part(request, bodies, number, part, self.part_timeout());
        self.sending.spawn_on(send, runtime().handle());

        let max_parts = MEMORY_BYTES / self.part_bytes.min(MAX_PART_IN_MEMORY_BYTES);
        self.wait_until_sending_at_most(index(max_parts) - 1)
    }

    fn wait_until_sending_at_most(&mut self, parts: usize) -> Result<()> {
        while self.sending.len() > parts
            && let Some(joined) = block_on(self.sending.join_next())
        {
            let sent = joined.map_err(|error| Code::Failed.error(error.to_string()))?;
            self.sent.push(sent?);
        }
        Ok(())
    }

    fn put_whole(&self, mut only_part: Part) -> Result<()> {
        let body = block_on(only_part.take_body())?;
        let request = |body, md5| {
            self.bucket
                .put_object(self.key)
                .set_storage_class(self.bucket.layer_storage_class())
                .body(body)
                .set_content_md5(md5)
                .customize()
                .config_override(timeout_for(self.written_bytes, MIN_BYTES_PER_SECOND))
                .send()
        };
        block_on(self.bucket.bodies.send(body, request)).map_err(|error| explain(&error))?;
        Ok(())
    }

    fn complete(&mut self) -> Result<()> {
        self.sent.sort_by_key(CompletedPart::part_number);
        let parts = CompletedMultipartUpload::builder()
            .set_parts(Some(std::mem::take(&mut self.sent)))
            .build();
        let complete = self
            .bucket
            .complete_upload(self.key)
            .set_upload_id(self.upload_id.clone())
            .multipart_upload(parts);
        let request = || {
            let request = complete.clone().customize();
            request.config_override(completion_config()).send()
        };

        if let Err(error) = retry::call(request) {
            // If the first try worked and its answer was lost, the retry finds no upload.
            let is_complete = status(&error) == Some(404)
                && self.bucket.length(self.key)? == Some(self.written_bytes);
            if !is_complete {
                return Err(explain(&error));
            }
        }
        self.upload_id = None;
        Ok(())
    }

    /// Tries the requests of a large upload, except for the one that would make the object.
    pub fn send_one_part_and_abort(mut self) -> Result<()> {
        let mut part = Part::new(1, self.root)?;
        part.append(&[0])?;
        self.send(part)?;
        self.wait_until_sending_at_most(0)?;

        let id = self
            .upload_id
            .take()
            .expect("sending a part starts the upload");
        block_on(self.bucket.abort_upload(self.key, &id))
    }

    fn part_timeout(&self) -> aws_sdk_s3::config::Builder {
        timeout_for(self.part_bytes, MIN_PART_BYTES_PER_SECOND)
    }
}

async fn send_part(
    new_request: impl Fn() -> UploadPartFluentBuilder,
    bodies: BodySender,
    number: i32,
    mut part: Part,
    timeout: aws_sdk_s3::config::Builder,
) -> Result<CompletedPart> {
    let request = |body, md5| {
        let request = new_request().body(body).set_content_md5(md5);
        request.customize().config_override(timeout.clone()).send()
    };
    let body = part.take_body().await?;
    let answer = bodies.send(body, request).await;
    let answer = answer.map_err(|error| explain(&error))?;
    Ok(CompletedPart::builder()
        .part_number(number)
        .set_e_tag(answer.e_tag)
        .build())
}

/// A read timeout that leaves time to send this many bytes at this rate.
fn timeout_for(bytes: u64, bytes_per_second: u64) -> aws_sdk_s3::config::Builder {
    let timeout = READ_TIMEOUT + Duration::from_secs(bytes / bytes_per_second);
    let timeouts = TimeoutConfig::builder().read_timeout(timeout).build();
    aws_sdk_s3::Config::builder().timeout_config(timeouts)
}

/// The SDK would take the store's silence while it joins the parts for a stalled connection.
fn completion_config() -> aws_sdk_s3::config::Builder {
    let timeouts = TimeoutConfig::builder()
        .read_timeout(COMPLETION_TIMEOUT)
        .operation_attempt_timeout(COMPLETION_TIMEOUT)
        .build();
    aws_sdk_s3::Config::builder()
        .timeout_config(timeouts)
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
}

impl Upload for Multipart<'_> {
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let mut part = match self.filling.take() {
                Some(part) => part,
                None => Part::new(self.part_bytes, self.root)?,
            };
            let room = index(self.part_bytes - part.length);
            let (now, later) = bytes.split_at(bytes.len().min(room));
            part.append(now)?;
            self.written_bytes += now.len() as u64;
            bytes = later;

            if part.length == self.part_bytes {
                self.send(part)?;
            } else {
                self.filling = Some(part);
            }
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        if let Some(last_part) = self.filling.take() {
            if self.upload_id.is_none() {
                return self.put_whole(last_part);
            }
            self.send(last_part)?;
        }
        self.wait_until_sending_at_most(0)?;
        self.complete()
    }
}

impl Drop for Multipart<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.upload_id.take() {
            block_on(self.sending.shutdown());
            let aborting = self.bucket.abort_upload(self.key, &id);
            // If this fails, `gc --remote` aborts the upload later.
            let _ = block_on(async { tokio::time::timeout(ABORT_TIMEOUT, aborting).await });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_what_s3_allows_at_any_size() {
        for bytes in [1, 80 << 30, (80 << 30) + 1, 9 << 40] {
            assert!((5 << 20..=5 << 30).contains(&part_bytes(bytes)));
            assert!(bytes.div_ceil(part_bytes(bytes)) <= MAX_PARTS);
        }
    }
}
