//! A new prefix in a bucket, which is emptied afterwards.

use std::ffi::OsString;

use aws_config::BehaviorVersion;
use aws_sdk_s3::Client;
use snapblk_tests::host::Host;

/// The variables through which the SDK finds a store and its keys.
const VARIABLES: [&str; 15] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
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
    pub fn empty(&self) {
        let runtime = tokio::runtime::Runtime::new().expect("there are threads");
        runtime.block_on(async {
            let shared = aws_config::load_defaults(BehaviorVersion::latest()).await;
            let config = aws_sdk_s3::config::Builder::from(&shared)
                .force_path_style(shared.endpoint_url().is_some());
            let client = Client::from_conf(config.build());

            let list = client
                .list_objects_v2()
                .bucket(&self.bucket)
                .prefix(&self.prefix);
            let mut pages = list.into_paginator().send();
            while let Some(page) = pages.next().await {
                for key in page
                    .expect("the prefix can be listed")
                    .contents()
                    .iter()
                    .filter_map(|object| object.key())
                {
                    let deleted = client
                        .delete_object()
                        .bucket(&self.bucket)
                        .key(key)
                        .send()
                        .await;
                    deleted.expect("an object can be deleted");
                }
            }
        });
    }
}
