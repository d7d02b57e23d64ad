//! Streams an object to S3 in equal parts, several at a time, in bounded memory.

use std::io::Write;
use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart, StorageClass};
use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Result};
use tempfile::NamedTempFile;
use tokio::task::JoinSet;

use super::s3::{READ_TIMEOUT, S3, encrypted, runtime};
use super::s3_error::{explain, status};
use super::{Store, Upload};

const LEAST_PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
/// What the parts in memory may take between them.
const MEMORY_BYTES: u64 = 96 << 20;
/// A larger part waits in a file. Only a layer of over 300 GiB has such parts.
const MAX_PART_IN_MEMORY_BYTES: u64 = MEMORY_BYTES / 3;
/// The read timeout starts with the request, so it must leave time to send each part at this rate. It alone ends
/// an upload from memory that has stalled, since the SDK counts such a body as sent at once.
const LEAST_BYTES_PER_SECOND: u64 = 16 << 10;
/// Up to twelve parts share the link.
const LEAST_PART_BYTES_PER_SECOND: u64 = 8 << 10;

/// Every part but the last has this length: some stores accept nothing else.
fn part_bytes(max_object_bytes: u64) -> u64 {
    max_object_bytes
        .div_ceil(MAX_PARTS)
        .next_multiple_of(1 << 20)
        .max(LEAST_PART_BYTES)
}

enum Part {
    Memory(Vec<u8>),
    Spooled(NamedTempFile),
}

impl Part {
    /// The file must outlive the request, which reads it again for each retry.
    async fn into_body(self) -> Result<(ByteStream, Option<NamedTempFile>)> {
        match self {
            Self::Memory(bytes) => Ok((bytes.into(), None)),
            Self::Spooled(file) => Ok((
                ByteStream::from_path(file.path())
                    .await
                    .map_err(std::io::Error::from)?,
                Some(file),
            )),
        }
    }
}

pub struct Multipart<'a> {
    store: &'a S3,
    key: &'a str,
    part_bytes: u64,
    /// The part that is being filled, and its length.
    filling: Option<(Part, u64)>,
    written_bytes: u64,
    /// Set from the first full part until the object is complete.
    upload_id: Option<String>,
    sending: JoinSet<Result<CompletedPart>>,
    sent: Vec<CompletedPart>,
}

impl<'a> Multipart<'a> {
    pub fn new(store: &'a S3, key: &'a str, max_bytes: u64) -> Self {
        let (part_bytes, sending) = (part_bytes(max_bytes), JoinSet::new());
        Self {
            store,
            key,
            part_bytes,
            filling: None,
            written_bytes: 0,
            upload_id: None,
            sending,
            sent: Vec::new(),
        }
    }

    /// Only layers get it: the other objects are small, and many classes charge for a least size.
    fn storage_class(&self) -> Option<StorageClass> {
        self.store.settings.storage_class.as_deref().map(Into::into)
    }

    fn new_part(&self) -> Result<Part> {
        Ok(if self.part_bytes <= MAX_PART_IN_MEMORY_BYTES {
            Part::Memory(Vec::with_capacity(index(self.part_bytes)))
        } else {
            let file = NamedTempFile::with_prefix_in("part-", self.store.root.run())?;
            // The lock tells `gc` that it is in use.
            file.as_file().lock()?;
            Part::Spooled(file)
        })
    }

    fn send(&mut self, part: Part) -> Result<()> {
        let (S3 { client, bucket, .. }, runtime) = (self.store, runtime());
        let key = self.store.full_key(self.key);
        if self.upload_id.is_none() {
            let create = encrypted!(
                self.store,
                client.create_multipart_upload().bucket(bucket).key(&key)
            );
            let created = runtime.block_on(create.set_storage_class(self.storage_class()).send());
            self.upload_id = created.map_err(|error| explain(&error))?.upload_id;
        }
        let number = i32::try_from(self.sent.len() + self.sending.len() + 1)
            .map_err(std::io::Error::other)?;
        let request = client
            .upload_part()
            .bucket(bucket)
            .key(key)
            .set_upload_id(self.upload_id.clone())
            .part_number(number);
        let patience = patient(self.part_bytes, LEAST_PART_BYTES_PER_SECOND);
        let send = async move {
            let (body, _file) = part.into_body().await?;
            let answer = request
                .body(body)
                .customize()
                .config_override(patience)
                .send()
                .await;
            Ok(CompletedPart::builder()
                .part_number(number)
                .set_e_tag(answer.map_err(|error| explain(&error))?.e_tag)
                .build())
        };
        self.sending.spawn_on(send, runtime.handle());
        self.wait_until(index(MEMORY_BYTES / self.part_bytes.min(MAX_PART_IN_MEMORY_BYTES)) - 1)
    }

    fn wait_until(&mut self, still_sending: usize) -> Result<()> {
        while self.sending.len() > still_sending
            && let Some(part) = runtime().block_on(self.sending.join_next())
        {
            self.sent
                .push(part.map_err(|error| Code::Failed.error(error.to_string()))??);
        }
        Ok(())
    }
}

fn patient(bytes: u64, bytes_per_second: u64) -> aws_sdk_s3::config::Builder {
    let timeout = READ_TIMEOUT + Duration::from_secs(bytes / bytes_per_second);
    aws_sdk_s3::Config::builder()
        .timeout_config(TimeoutConfig::builder().read_timeout(timeout).build())
}

impl Upload for Multipart<'_> {
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (mut part, filled) = self
                .filling
                .take()
                .map_or_else(|| self.new_part().map(|part| (part, 0)), Ok)?;
            let (now, later) = bytes.split_at(bytes.len().min(index(self.part_bytes - filled)));
            match &mut part {
                Part::Memory(buffer) => buffer.extend_from_slice(now),
                Part::Spooled(file) => file.write_all(now)?,
            }
            (bytes, self.written_bytes) = (later, self.written_bytes + now.len() as u64);
            match filled + now.len() as u64 {
                full if full == self.part_bytes => self.send(part)?,
                filled => self.filling = Some((part, filled)),
            }
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        let (S3 { client, bucket, .. }, runtime) = (self.store, runtime());
        let key = self.store.full_key(self.key);
        match self.filling.take() {
            Some((only, _)) if self.upload_id.is_none() => {
                let (body, _file) = runtime.block_on(only.into_body())?;
                let put = self
                    .store
                    .put_object(self.key)
                    .set_storage_class(self.storage_class())
                    .body(body)
                    .customize()
                    .config_override(patient(self.written_bytes, LEAST_BYTES_PER_SECOND));
                return runtime
                    .block_on(put.send())
                    .map(drop)
                    .map_err(|error| explain(&error));
            }
            Some((last, _)) => self.send(last)?,
            None => {}
        }
        self.wait_until(0)?;
        self.sent.sort_by_key(CompletedPart::part_number);
        let parts = CompletedMultipartUpload::builder()
            .set_parts(Some(std::mem::take(&mut self.sent)))
            .build();
        let complete = client
            .complete_multipart_upload()
            .bucket(bucket)
            .key(key)
            .set_upload_id(self.upload_id.clone());
        match runtime.block_on(
            complete
                .multipart_upload(parts)
                .customize()
                .config_override(patient(self.part_bytes, LEAST_PART_BYTES_PER_SECOND))
                .send(),
        ) {
            Ok(_) => {}
            // The first try worked and its answer was lost, so the retry found no upload.
            Err(error)
                if status(&error) == Some(404)
                    && self.store.length(self.key)? == Some(self.written_bytes) => {}
            Err(error) => return Err(explain(&error)),
        }
        self.upload_id = None;
        Ok(())
    }
}

impl Drop for Multipart<'_> {
    fn drop(&mut self) {
        let (S3 { client, bucket, .. }, runtime) = (self.store, runtime());
        if let Some(id) = self.upload_id.take() {
            runtime.block_on(self.sending.shutdown());
            let abort = client
                .abort_multipart_upload()
                .bucket(bucket)
                .key(self.store.full_key(self.key))
                .upload_id(id);
            let _ = runtime.block_on(abort.send());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_what_s3_allows_at_any_size() {
        for bytes in [1, 80 << 30, (80 << 30) + 1, 9 << 40] {
            assert!(
                (5 << 20..=5 << 30).contains(&part_bytes(bytes))
                    && bytes.div_ceil(part_bytes(bytes)) <= MAX_PARTS
            );
        }
    }
}
