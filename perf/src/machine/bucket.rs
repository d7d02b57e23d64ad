//! A new prefix in a bucket, which is emptied afterwards.

use std::error::Error;
use std::ffi::OsString;

use aws_config::BehaviorVersion;
use aws_config::meta::region::RegionProviderChain;
use aws_sdk_s3::Client;
use aws_sdk_s3::error::DisplayErrorContext;
use snapblk_tests::host::Host;

/// The variables through which the SDK finds a store and its keys.
const VARIABLES: [&str; 16] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_ROLE_ARN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "HOME",
];

pub struct Prefix {
    bucket: String,
    /// It ends with a slash.
    prefix: String,
}

impl Prefix {
    /// A prefix with a random name below `url`, so that nothing of the user's is ever under it.
    pub fn below(url: &str) -> Self {
        let path = url
            .strip_prefix("s3://")
            .expect("--store is s3://BUCKET or s3://BUCKET/PREFIX");
        let path = format!(
            "{}/snapblk-perf-{:016x}/",
            path.trim_end_matches('/'),
            fastrand::u64(..)
        );
        let (bucket, prefix) = path.split_once('/').expect("it has a slash");
        Self {
            bucket: bucket.into(),
            prefix: prefix.into(),
        }
    }

    pub fn url(&self) -> String {
        format!("s3://{}/{}", self.bucket, self.prefix.trim_end_matches('/'))
    }

    /// An empty host that uses it as its store, with the user's own keys.
    pub fn host(&self) -> Host {
        let mut host = Host::default();
        for name in VARIABLES {
            host.environment
                .extend(std::env::var_os(name).map(|value| (name, value)));
        }
        // A test's host never asks for an instance's role, but the user's may have to.
        let name = "AWS_EC2_METADATA_DISABLED";
        host.environment.push((
            name,
            std::env::var_os(name).unwrap_or_else(|| OsString::from("false")),
        ));
        host.environment.push(("SNAPBLK_STORE", self.url().into()));
        host
    }

    /// Deletes every object under it. snapblk itself would leave the store's ID and its tombstones.
    async fn empty(&self) -> Result<(), Box<dyn Error>> {
        let client = connect().await;
        let list = client.list_objects_v2().bucket(&self.bucket);
        let mut pages = list.prefix(&self.prefix).into_paginator().send();

        let mut deleted_any = false;
        let mut has_versions = false;
        while let Some(page) = pages.try_next().await? {
            for key in page.contents().iter().filter_map(|object| object.key()) {
                let delete = client.delete_object().bucket(&self.bucket).key(key);
                has_versions |= delete.send().await?.delete_marker == Some(true);
                deleted_any = true;
            }
        }
        if has_versions {
            return Err("the bucket keeps the old versions of deleted objects".into());
        }
        if !deleted_any {
            return Err("nothing was found there".into());
        }
        Ok(())
    }
}

/// It is emptied even if the benchmark fails.
impl Drop for Prefix {
    fn drop(&mut self) {
        let runtime = tokio::runtime::Runtime::new().expect("there are threads");
        if let Err(error) = runtime.block_on(self.empty()) {
            let why = DisplayErrorContext(&*error);
            eprintln!("Check {}, and empty it yourself: {why}", self.url());
        }
    }
}

/// Finds the endpoint and the region as snapblk does.
async fn connect() -> Client {
    let region = RegionProviderChain::default_provider().or_else("us-east-1");
    let loader = aws_config::defaults(BehaviorVersion::latest()).region(region);
    let shared = loader.load().await;
    let has_endpoint =
        shared.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
    let config = aws_sdk_s3::config::Builder::from(&shared).force_path_style(has_endpoint);
    Client::from_conf(config.build())
}
