//! A store in an S3 bucket, or in anything that speaks enough of its protocol.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation};
use snapblk_cache::Result;
use snapblk_cache::catalog::StoreAddress;
use tokio::runtime::Runtime;

use super::multipart::Multipart;
use super::s3_error::{explain, status};
use super::s3_range::RangeBody;
use super::{Body, Store, Upload};

/// How long to wait for the start of an answer, or for more of it. The SDK would wait for ever.
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a request is tried.
pub const ATTEMPTS: u32 = 5;
pub const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LIST_PAGE_KEYS: usize = 1000;

pub struct S3 {
    address: StoreAddress,
    pub runtime: Runtime,
    pub client: Client,
    pub bucket: String,
    /// Empty, or ending in a slash.
    prefix: String,
    /// Where parts that are too large for memory wait.
    pub spool: PathBuf,
}

impl S3 {
    /// `location` is `bucket/prefix`. Nothing is sent to the store yet.
    pub fn connect(address: &StoreAddress, location: &str, spool: PathBuf) -> Result<Self> {
        let (bucket, prefix) = location
            .split_once('/')
            .map_or((location, String::new()), |(bucket, prefix)| (bucket, format!("{prefix}/")));
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(crate::parallel::cpus())
            .enable_all()
            .build()?;
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mut address = address.clone();
        address.endpoint = address
            .endpoint
            .or_else(|| variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL")));
        address.profile = address.profile.or_else(|| variable("AWS_PROFILE"));
        let client = runtime.block_on(client(&address));
        address.region = client.config().region().map(Region::to_string);
        Ok(Self { address, runtime, client, bucket: bucket.into(), prefix, spool })
    }

    pub fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}

async fn client(address: &StoreAddress) -> Client {
    let mut loader = aws_config::defaults(BehaviorVersion::latest())
        .retry_config(RetryConfig::standard().with_max_attempts(ATTEMPTS).with_initial_backoff(FIRST_BACKOFF))
        .timeout_config(
            TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT).build(),
        );
    let mut profile_region = aws_config::profile::region::Builder::default();
    if let Some(profile) = &address.profile {
        (loader, profile_region) = (loader.profile_name(profile), profile_region.profile_name(profile));
    }
    let mut region = RegionProviderChain::first_try(address.region.clone().map(Region::new))
        .or_else(EnvironmentVariableRegionProvider::new())
        .or_else(profile_region.build());
    match &address.endpoint {
        Some(endpoint) => loader = loader.endpoint_url(endpoint),
        // Only on AWS itself is the instance's region worth asking for.
        None => region = region.or_default_provider(),
    }
    let shared = loader.region(region.or_else("us-east-1")).load().await;
    let mut config = aws_sdk_s3::config::Builder::from(&shared)
        .force_path_style(shared.endpoint_url().is_some())
        // Many other implementations reject the SDK's checksum headers. The signature covers what we
        // send, and our own hashes what we receive.
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    if shared.endpoint_url().is_some_and(|endpoint| endpoint.starts_with("http://")) {
        // Loading the system's certificates takes as long as a round trip, and this has no use for them.
        config.set_http_client(Some(aws_smithy_http_client::Builder::new().build_http()));
    }
    Client::from_conf(config.build())
}

impl Store for S3 {
    fn address(&self) -> &StoreAddress {
        &self.address
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        RangeBody::whole(self, key, max_bytes)
    }

    fn length(&self, key: &str) -> Result<Option<u64>> {
        match self
            .runtime
            .block_on(self.client.head_object().bucket(&self.bucket).key(self.full_key(key)).send())
        {
            Ok(head) => Ok(head.content_length.and_then(|length| length.try_into().ok())),
            Err(error) if status(&error) == Some(404) => Ok(None),
            Err(error) => Err(explain(&error)),
        }
    }

    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        Ok(Box::new(RangeBody::new(self, key, range)))
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<bool> {
        let mut attempt = 0;
        loop {
            let put =
                self.client.put_object().bucket(&self.bucket).key(self.full_key(key)).if_none_match("*");
            match self.runtime.block_on(put.body(bytes.to_vec().into()).send()) {
                Ok(_) => return Ok(true),
                Err(error) if status(&error) == Some(412) => return Ok(false),
                // Another write to the key was under way, and may yet fail.
                Err(error) if status(&error) == Some(409) && attempt < ATTEMPTS => back_off(&mut attempt),
                Err(error) => return Err(explain(&error)),
            }
        }
    }

    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(Multipart::new(self, key, max_bytes)))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<String>> {
        let request = self.client.list_objects_v2().bucket(&self.bucket).prefix(self.full_key(prefix));
        let mut pages =
            request.set_max_keys(limit.min(LIST_PAGE_KEYS).try_into().ok()).into_paginator().send();
        let mut keys = Vec::new();
        while keys.len() < limit
            && let Some(page) = self.runtime.block_on(pages.next())
        {
            let objects = page.map_err(|error| explain(&error))?.contents.unwrap_or_default();
            keys.extend(
                objects
                    .iter()
                    .filter_map(|object| object.key()?.strip_prefix(&self.prefix))
                    .map(String::from),
            );
        }
        keys.truncate(limit);
        Ok(keys)
    }
}

/// Sleeps for a random time that doubles with each attempt.
pub fn back_off(attempt: &mut u32) {
    std::thread::sleep((FIRST_BACKOFF * (1 << *attempt)).mul_f64(fastrand::f64()));
    *attempt += 1;
}
