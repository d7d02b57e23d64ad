//! Works out a store's endpoint, region and credentials, and builds the SDK's client for them.

use aws_config::meta::region::RegionProviderChain;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation};
use aws_types::SdkConfig;
use aws_types::service_config::ServiceConfigKey;
use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::host::config::StoreSettings;

use super::retry::{CONNECT_TIMEOUT, READ_TIMEOUT};
use super::runtime::block_on;

const ENDPOINT_VARIABLES: [&str; 2] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"];
const REGION_VARIABLES: [&str; 2] = ["AWS_REGION", "AWS_DEFAULT_REGION"];
const PROFILE_VARIABLES: [&str; 1] = ["AWS_PROFILE"];
const FALLBACK_REGION: &str = "us-east-1";

/// Builds a client, and fills in what `address` leaves open: from the environment, then from the settings, and then
/// from the AWS profile or the instance.
pub fn connect(address: &mut StoreAddress, settings: &StoreSettings) -> Client {
    fill_in(address, settings);

    let shared = block_on(load_shared_config(address));
    address.region = shared.region().map(Region::to_string);

    // The SDK reads these variables itself. If we have not taken one by now, it is for some other store.
    let has_foreign_endpoint =
        address.endpoint.is_none() && first_variable(&ENDPOINT_VARIABLES).is_some();
    if address.endpoint.is_none() && !has_foreign_endpoint {
        address.endpoint = profile_endpoint(&shared);
    }

    let mut config = aws_sdk_s3::config::Builder::from(&shared)
        .retry_config(RetryConfig::disabled())
        .force_path_style(address.endpoint.is_some())
        // Many other implementations reject the SDK's checksum headers. The signature covers what we
        // send, and our own hashes cover what we receive.
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    if has_foreign_endpoint {
        config.set_endpoint_url(None);
    }
    if let Some(endpoint) = &address.endpoint
        && endpoint.starts_with("http://")
    {
        // Loading the system's certificates takes as long as a round trip, and plain HTTP has no use for them.
        config.set_http_client(Some(aws_smithy_http_client::Builder::new().build_http()));
    }
    Client::from_conf(config.build())
}

fn fill_in(address: &mut StoreAddress, settings: &StoreSettings) {
    // An address that was used before has a region. If it has no endpoint it is on AWS, whatever the environment now says.
    let was_used_before = address.region.is_some();
    let endpoint_variables: &[&str] = if was_used_before {
        &[]
    } else {
        &ENDPOINT_VARIABLES
    };
    fill_field(
        &mut address.endpoint,
        endpoint_variables,
        &settings.endpoint,
    );
    fill_field(&mut address.region, &REGION_VARIABLES, &settings.region);
    fill_field(&mut address.profile, &PROFILE_VARIABLES, &settings.profile);
    fill_field(&mut address.mirror, &[], &settings.mirror);
}

fn fill_field(field: &mut Option<String>, variables: &[&str], setting: &Option<String>) {
    if field.is_none() {
        *field = first_variable(variables).or_else(|| setting.clone());
    }
}

/// The value of the first of these environment variables that is set and not empty.
fn first_variable(names: &[&str]) -> Option<String> {
    let mut values = names.iter().filter_map(|name| std::env::var(name).ok());
    values.find(|value| !value.is_empty())
}

async fn load_shared_config(address: &StoreAddress) -> SdkConfig {
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
        .build();
    let mut loader = aws_config::defaults(BehaviorVersion::latest())
        // This is for getting credentials. Without it the SDK reads the user's settings, and panics on some valid ones.
        .retry_config(RetryConfig::standard())
        .timeout_config(timeouts)
        .region(region_sources(address));
    if let Some(profile) = &address.profile {
        loader = loader.profile_name(profile);
    }
    if let Some(endpoint) = &address.endpoint {
        loader = loader.endpoint_url(endpoint);
    }
    loader.load().await
}

fn region_sources(address: &StoreAddress) -> RegionProviderChain {
    let mut from_profile = aws_config::profile::region::Builder::default();
    if let Some(profile) = &address.profile {
        from_profile = from_profile.profile_name(profile);
    }
    let given = address.region.clone().map(Region::new);
    let mut sources = RegionProviderChain::first_try(given).or_else(from_profile.build());
    // Only on AWS itself is the instance's region worth asking for.
    if address.endpoint.is_none() {
        sources = sources.or_default_provider();
    }
    sources.or_else(FALLBACK_REGION)
}

/// The profile's endpoint, as the SDK chooses it: the one for S3 overrides the one for all services.
fn profile_endpoint(shared: &SdkConfig) -> Option<String> {
    let for_all_services = shared.endpoint_url().map(String::from);
    profile_endpoint_for_s3(shared).or(for_all_services)
}

fn profile_endpoint_for_s3(shared: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build();
    shared.service_config()?.load_config(key.ok()?)
}
