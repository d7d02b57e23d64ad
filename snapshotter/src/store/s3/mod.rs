//! A store in an S3 bucket, or in anything that speaks enough of its protocol.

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

use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::host::config::StoreSettings;
use snapblk_cache::host::root::Root;
use snapblk_cache::{Error, Result};

use self::bucket::Bucket;
use self::error::{explain, ignore_missing, status};
use self::mirror::Mirror;
use self::multipart::Multipart;
use self::range::RangeBody;
use self::retry::{ATTEMPTS, back_off};
use self::runtime::block_on;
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
        let mut retries = 0;
        loop {
            let put = self.bucket.put_object(key).if_none_match("*");
            let Err(error) = block_on(put.body(bytes.to_vec().into()).send()) else {
                return Ok(Created::Yes);
            };
            match status(&error) {
                Some(412) => return Ok(Created::Taken),
                Some(403) => return Ok(Created::Denied(explain(&error))),
                // Another write to the key was under way, and may yet fail.
                Some(409) if retries < ATTEMPTS => {
                    back_off(retries);
                    retries += 1;
                }
                _ => return Err(explain(&error)),
            }
        }
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let put = self.bucket.put_object(key).body(bytes.to_vec().into());
        block_on(put.send()).map_err(|error| explain(&error))?;
        Ok(())
    }

    fn delete(&self, key: &str) -> Result<()> {
        ignore_missing(block_on(self.bucket.delete_object(key).send()))
    }

    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(Multipart::new(
            &self.bucket,
            &self.root,
            key,
            max_bytes,
        )))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
        listing::objects(&self.bucket, prefix, limit)
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        // MinIO takes a prefix for a whole key, so away from AWS the whole bucket's uploads are listed.
        let is_aws = self.address.endpoint.is_none();
        let prefix = is_aws.then(|| self.bucket.full_key(keys::LAYERS));
        listing::unfinished_uploads(&self.bucket, prefix)
    }

    fn abort(&self, upload: &Unfinished) -> Result<()> {
        let abort = self.bucket.abort_upload(&upload.key).upload_id(&upload.id);
        ignore_missing(block_on(abort.send()))
    }

    fn distrust_mirror(&self, damage: &Error) {
        if let Some(mirror) = &self.mirror {
            mirror.distrust(&damage.message);
        }
    }
}
