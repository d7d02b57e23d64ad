//! A store in an S3 bucket, or in anything that speaks enough of its protocol.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use aws_config::meta::region::RegionProviderChain;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation};
use aws_sdk_s3::operation::put_object::builders::PutObjectFluentBuilder;
use aws_sdk_s3::primitives::DateTime;
use aws_types::SdkConfig;
use aws_types::service_config::ServiceConfigKey;
use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::host::config::StoreSettings;
use snapblk_cache::host::root::Root;
use snapblk_cache::{Error, Result};
use tokio::runtime::Runtime;

use super::hedge::Hedge;
use super::mirror::Mirror;
use super::multipart::Multipart;
use super::s3_error::{explain, gone, status};
use super::s3_range::RangeBody;
use super::{Body, Created, Listed, Peeked, Store, Unfinished, Upload, keys};

/// How long to wait for the start of an answer. The SDK would wait for ever.
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a request is tried.
pub const ATTEMPTS: u32 = 5;
pub const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LIST_PAGE_KEYS: usize = 1000;
const ENDPOINT_VARIABLES: [&str; 2] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"];

pub struct S3 {
    address: StoreAddress,
    pub client: Client,
    pub bucket: String,
    /// Empty, or ending in a slash.
    prefix: String,
    pub settings: StoreSettings,
    pub root: Root,
    pub hedge: Hedge,
    pub mirror: Option<Mirror>,
}

/// The threads that move every store's bytes, for callers that block.
pub fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder
            .worker_threads(crate::parallel::cpus())
            .enable_all()
            .build()
            .expect("a few threads can be started")
    });
    &RUNTIME
}

/// Adds the store's server-side encryption to a request that makes an object.
macro_rules! encrypted {
    ($store:expr, $request:expr) => {
        $request
            .set_server_side_encryption($store.settings.sse.as_deref().map(Into::into))
            .set_ssekms_key_id($store.settings.sse_kms_key_id.clone())
    };
}
pub(super) use encrypted;

impl S3 {
    /// `location` is `bucket/prefix`. Nothing is sent to the store yet.
    pub fn connect(
        mut address: StoreAddress,
        location: &str,
        settings: StoreSettings,
        root: &Root,
    ) -> Result<Self> {
        let (bucket, prefix) = location
            .split_once('/')
            .map_or((location, String::new()), |(bucket, prefix)| {
                (bucket, format!("{prefix}/"))
            });
        let fill = |known: &mut Option<String>, variables: &[&str], setting: &Option<String>| {
            let mut set = variables.iter().filter_map(|name| variable(name));
            *known = known
                .take()
                .or_else(|| set.next())
                .or_else(|| setting.clone());
        };
        // An address that was used before has a region. If it has no endpoint it is AWS's, whatever ours is now.
        let variables: &[&str] = if address.region.is_some() {
            &[]
        } else {
            &ENDPOINT_VARIABLES
        };
        fill(&mut address.endpoint, variables, &settings.endpoint);
        fill(
            &mut address.region,
            &["AWS_REGION", "AWS_DEFAULT_REGION"],
            &settings.region,
        );
        fill(&mut address.profile, &["AWS_PROFILE"], &settings.profile);
        fill(&mut address.mirror, &[], &settings.mirror);
        let client = runtime().block_on(client(&mut address));
        let mirror = address
            .mirror
            .as_deref()
            .filter(|url| !url.is_empty())
            .map(Mirror::new)
            .transpose()?;
        let (bucket, root, hedge) = (bucket.into(), root.clone(), Hedge::default());
        Ok(Self {
            address,
            client,
            bucket,
            prefix,
            settings,
            root,
            hedge,
            mirror,
        })
    }

    /// A request that writes a whole object.
    pub fn put_object(&self, key: &str) -> PutObjectFluentBuilder {
        encrypted!(
            self,
            self.client
                .put_object()
                .bucket(&self.bucket)
                .key(self.full_key(key))
        )
    }

    fn own_key<'a>(&self, full_key: Option<&'a str>) -> Option<&'a str> {
        full_key?.strip_prefix(&self.prefix)
    }

    fn unfinished_under(&self, prefix: Option<String>) -> Result<Vec<Unfinished>> {
        let (mut all, mut after) = (Vec::new(), (None, None));
        loop {
            let list = self
                .client
                .list_multipart_uploads()
                .bucket(&self.bucket)
                .set_prefix(prefix.clone());
            let list = list
                .set_key_marker(after.0.clone())
                .set_upload_id_marker(after.1.clone());
            let page = runtime()
                .block_on(list.send())
                .map_err(|error| explain(&error))?;
            all.extend(page.uploads().iter().filter_map(|upload| {
                let key = self
                    .own_key(upload.key())
                    .filter(|key| keys::parse_layer(key).is_some())?;
                Some(Unfinished {
                    key: key.into(),
                    id: upload.upload_id.clone()?,
                    started: time(upload.initiated),
                })
            }));
            let next = (page.next_key_marker, page.next_upload_id_marker);
            if page.is_truncated != Some(true) || std::mem::replace(&mut after, next) == after {
                return Ok(all);
            }
        }
    }

    pub fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Adds to `address` what a profile or the instance has said.
async fn client(address: &mut StoreAddress) -> Client {
    let mut loader = aws_config::defaults(BehaviorVersion::latest())
        .retry_config(
            RetryConfig::standard()
                .with_max_attempts(ATTEMPTS)
                .with_initial_backoff(FIRST_BACKOFF),
        )
        .timeout_config(
            TimeoutConfig::builder()
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(READ_TIMEOUT)
                .build(),
        );
    let mut profile_region = aws_config::profile::region::Builder::default();
    if let Some(profile) = &address.profile {
        (loader, profile_region) = (
            loader.profile_name(profile),
            profile_region.profile_name(profile),
        );
    }
    let mut region = RegionProviderChain::first_try(address.region.clone().map(Region::new))
        .or_else(profile_region.build());
    match &address.endpoint {
        Some(endpoint) => loader = loader.endpoint_url(endpoint),
        // Only on AWS itself is the instance's region worth asking for.
        None => region = region.or_default_provider(),
    }
    let shared = loader.region(region.or_else("us-east-1")).load().await;
    address.region = shared.region().map(Region::to_string);
    // The SDK reads those variables itself.
    let is_misled = address.endpoint.is_none()
        && ENDPOINT_VARIABLES
            .iter()
            .any(|name| variable(name).is_some());
    address.endpoint = address
        .endpoint
        .take()
        .or_else(|| profile_endpoint(&shared).filter(|_| !is_misled));
    let mut config = aws_sdk_s3::config::Builder::from(&shared)
        .force_path_style(address.endpoint.is_some())
        // Many other implementations reject the SDK's checksum headers. The signature covers what we
        // send, and our own hashes what we receive.
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    if is_misled {
        config.set_endpoint_url(None);
    } else if address
        .endpoint
        .as_ref()
        .is_some_and(|endpoint| endpoint.starts_with("http://"))
    {
        // Loading the system's certificates takes as long as a round trip, and this has no use for them.
        config.set_http_client(Some(aws_smithy_http_client::Builder::new().build_http()));
    }
    Client::from_conf(config.build())
}

/// As the SDK chooses it: a profile's endpoint for S3 beats the one for all services.
fn profile_endpoint(shared: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url");
    let own = shared
        .service_config()
        .and_then(|services| services.load_config(key.build().ok()?));
    own.or_else(|| shared.endpoint_url().map(String::from))
}

impl Store for S3 {
    fn address(&self) -> &StoreAddress {
        &self.address
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        RangeBody::whole(self, key, max_bytes)
    }

    fn length(&self, key: &str) -> Result<Option<u64>> {
        let head = self
            .client
            .head_object()
            .bucket(&self.bucket)
            .key(self.full_key(key));
        match runtime().block_on(self.hedge.run(|| Box::pin(head.clone().send()))) {
            Ok(head) => Ok(Some(
                head.content_length
                    .and_then(|length| length.try_into().ok())
                    .unwrap_or(0),
            )),
            Err(error) if status(&error) == Some(404) => Ok(None),
            Err(error) => Err(explain(&error)),
        }
    }

    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        Ok(Box::new(RangeBody::new(self, key, range)))
    }

    fn peek(&self, key: &str, range: Range<u64>) -> Result<Peeked> {
        RangeBody::peek(self, key, range)
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Created> {
        let mut attempt = 0;
        loop {
            let put = self
                .put_object(key)
                .if_none_match("*")
                .body(bytes.to_vec().into());
            let Err(error) = runtime().block_on(put.send()) else {
                return Ok(Created::Yes);
            };
            match status(&error) {
                Some(412) => return Ok(Created::Taken),
                Some(403) => return Ok(Created::Denied(explain(&error))),
                // Another write to the key was under way, and may yet fail.
                Some(409) if attempt < ATTEMPTS => back_off(&mut attempt),
                _ => return Err(explain(&error)),
            }
        }
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let put = self.put_object(key).body(bytes.to_vec().into());
        runtime()
            .block_on(put.send())
            .map(drop)
            .map_err(|error| explain(&error))
    }

    fn delete(&self, key: &str) -> Result<()> {
        let delete = self
            .client
            .delete_object()
            .bucket(&self.bucket)
            .key(self.full_key(key));
        gone(runtime().block_on(delete.send()))
    }

    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(Multipart::new(self, key, max_bytes)))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
        let request = self
            .client
            .list_objects_v2()
            .bucket(&self.bucket)
            .prefix(self.full_key(prefix));
        let mut pages = request
            .set_max_keys(limit.min(LIST_PAGE_KEYS).try_into().ok())
            .into_paginator()
            .send();
        let mut listed = Vec::new();
        while listed.len() < limit
            && let Some(page) = runtime().block_on(pages.next())
        {
            listed.extend(
                page.map_err(|error| explain(&error))?
                    .contents()
                    .iter()
                    .filter_map(|object| {
                        let bytes = object
                            .size
                            .and_then(|size| size.try_into().ok())
                            .unwrap_or(0);
                        Some(Listed {
                            key: self.own_key(object.key())?.into(),
                            bytes,
                            modified: time(object.last_modified),
                        })
                    }),
            );
        }
        listed.truncate(limit);
        Ok(listed)
    }

    /// MinIO takes a prefix for a whole key, so away from AWS the whole bucket's uploads are listed.
    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        self.unfinished_under(
            self.address
                .endpoint
                .is_none()
                .then(|| self.full_key(keys::LAYERS)),
        )
    }

    fn abort(&self, upload: &Unfinished) -> Result<()> {
        let abort = self
            .client
            .abort_multipart_upload()
            .bucket(&self.bucket)
            .key(self.full_key(&upload.key));
        gone(runtime().block_on(abort.upload_id(&upload.id).send()))
    }

    fn distrust_mirror(&self, damage: &Error) {
        self.mirror
            .iter()
            .for_each(|mirror| mirror.distrust(&damage.message));
    }
}

/// An object whose age the store does not give counts as new, which keeps it.
fn time(time: Option<DateTime>) -> SystemTime {
    time.and_then(|time| time.try_into().ok())
        .unwrap_or_else(SystemTime::now)
}

/// Sleeps for a random time that doubles with each attempt.
pub fn back_off(attempt: &mut u32) {
    std::thread::sleep((FIRST_BACKOFF * (1 << *attempt)).mul_f64(fastrand::f64()));
    *attempt += 1;
}
