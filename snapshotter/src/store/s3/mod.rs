//! A store in an S3 bucket, or in anything that speaks enough of its protocol.

mod batch_delete;
mod body;
mod bucket;
mod client;
mod error;
mod hedge;
mod listing;
mod mirror;
mod multipart;
mod range;
mod range_header;
mod retry;
mod runtime;

use std::ops::Range;

use aws_sdk_s3::error::SdkError;
use aws_sdk_s3::operation::put_object::PutObjectError;
use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::host::config::StoreSettings;
use snapblk_cache::host::root::Root;
use snapblk_cache::{Error, Result};

use self::bucket::Bucket;
use self::error::{explain, ignore_missing, status};
use self::mirror::Mirror;
use self::multipart::Multipart;
use self::range::RangeBody;
use self::retry::FailureKind;
use self::runtime::block_on;
use super::errors::no_conditions;
use super::interface::{Body, Created, Listed, Peeked, Store, Unfinished, Upload};
use super::keys;

pub struct S3 {
    address: StoreAddress,
    bucket: Bucket,
    mirror: Option<Mirror>,
    root: Root,
}

impl S3 {
    /// `location` is `bucket/prefix`. Nothing is sent to the store yet.
    pub fn connect(
        mut address: StoreAddress,
        location: &str,
        settings: StoreSettings,
        root: &Root,
    ) -> Result<Self> {
        let client = client::connect(&mut address, &settings);
        let mirror = match address.mirror.as_deref() {
            None | Some("") => None,
            Some(url) => Some(Mirror::new(url)?),
        };
        Ok(Self {
            address,
            bucket: Bucket::new(client, location, settings),
            mirror,
            root: root.clone(),
        })
    }

    /// Writes a small object.
    #[expect(clippy::result_large_err, reason = "the error is the SDK's")]
    fn write(
        &self,
        key: &str,
        bytes: &[u8],
        if_none_match: Option<&str>,
    ) -> std::result::Result<(), SdkError<PutObjectError>> {
        let request = |body, md5| {
            let put = self.bucket.put_object(key);
            let put = put.set_if_none_match(if_none_match.map(String::from));
            put.body(body).set_content_md5(md5).send()
        };
        block_on(self.bucket.bodies.send(bytes.to_vec().into(), request))?;
        Ok(())
    }
}

/// Whether the store has answered that it does not implement `If-None-Match`.
fn lacks_conditions(error: &SdkError<PutObjectError>) -> bool {
    status(error) == Some(501)
}

impl Store for S3 {
    fn address(&self) -> &StoreAddress {
        &self.address
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        // Only layers never change, so only they may come from the mirror.
        range::get_whole(&self.bucket, key, max_bytes)
    }

    fn length(&self, key: &str) -> Result<Option<u64>> {
        self.bucket.length(key)
    }

    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        let mirror = self.mirror.as_ref().filter(|mirror| mirror.is_trusted());
        let body = RangeBody::new(&self.bucket, key, range).with_mirror(mirror);
        Ok(Box::new(body.counted_in(&self.root)))
    }

    fn peek(&self, key: &str, range: Range<u64>) -> Result<Peeked> {
        range::peek(&self.bucket, key, range)
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Created> {
        let mut written = self.write(key, bytes, Some("*"));
        if written.as_ref().is_err_and(lacks_conditions) {
            if !self.bucket.allows_overwrites() {
                return Ok(Created::Denied(no_conditions(&self.address.url)));
            }
            written = self.write(key, bytes, None);
        }
        let Err(error) = written else {
            return Ok(Created::Yes);
        };

        match (status(&error), FailureKind::of(&error)) {
            (Some(412), _) => Ok(Created::Taken),
            // The bucket is missing, which is more than a refusal.
            (Some(404), _) => Err(explain(&error)),
            (Some(400..), FailureKind::Final) => Ok(Created::Denied(explain(&error))),
            _ => Err(explain(&error)),
        }
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.write(key, bytes, None)
            .map_err(|error| explain(&error))
    }

    fn delete(&self, key: &str) -> Result<()> {
        ignore_missing(retry::call(|| self.bucket.delete_object(key).send()))
    }

    fn delete_batch<'k>(&self, keys: &'k [String]) -> Result<Vec<&'k str>> {
        batch_delete::delete(&self.bucket, keys)
    }

    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(Multipart::new(
            &self.bucket,
            &self.root,
            key,
            max_bytes,
        )))
    }

    fn try_upload(&self, key: &str) -> Result<()> {
        Multipart::new(&self.bucket, &self.root, key, 0).send_one_part_and_abort()
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
        let mut listed = Vec::new();
        listing::objects(&self.bucket, prefix, limit, &mut |object| {
            listed.push(object);
            Ok(())
        })?;
        Ok(listed)
    }

    fn sorts_lists(&self) -> Result<bool> {
        let sample = self.list("", listing::PAGE_KEYS)?;
        Ok(sample.is_sorted_by_key(|object| &object.key))
    }

    fn scan(&self, prefix: &str, visit: &mut dyn FnMut(Listed) -> Result<()>) -> Result<()> {
        listing::objects(&self.bucket, prefix, usize::MAX, visit)
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        // MinIO takes a prefix for a whole key, so away from AWS the whole bucket's uploads are listed.
        let is_aws = self.address.endpoint.is_none();
        let prefix = is_aws.then(|| self.bucket.full_key(keys::LAYERS));
        listing::unfinished_uploads(&self.bucket, prefix)
    }

    fn abort(&self, upload: &Unfinished) -> Result<()> {
        block_on(self.bucket.abort_upload(&upload.key, &upload.id))
    }

    fn distrust_mirror(&self, damage: &Error) {
        if let Some(mirror) = &self.mirror {
            mirror.distrust(&damage.message);
        }
    }
}
