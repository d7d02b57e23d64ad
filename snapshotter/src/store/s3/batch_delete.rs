//! Deletes many objects with one request.

use std::collections::HashSet;
use std::io;

use aws_sdk_s3::config::http::HttpRequest;
use aws_sdk_s3::types::{Delete, ObjectIdentifier};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use md5::{Digest, Md5};
use snapblk_cache::Result;

use super::bucket::Bucket;
use super::error::explain;
use super::retry;

/// Returns the keys that the answer does not list as deleted.
pub fn delete<'k>(bucket: &Bucket, keys: &'k [String]) -> Result<Vec<&'k str>> {
    let mut batch = Delete::builder();
    for key in keys {
        let object = ObjectIdentifier::builder().key(bucket.full_key(key));
        batch = batch.objects(object.build().map_err(io::Error::other)?);
    }
    let request = bucket
        .delete_objects()
        .delete(batch.build().map_err(io::Error::other)?);

    let send = || request.clone().customize().mutate_request(add_md5).send();
    let answer = retry::call(send).map_err(|error| explain(&error))?;

    let deleted: HashSet<&str> = answer
        .deleted()
        .iter()
        .filter_map(|object| bucket.relative_key(object.key()?))
        .collect();
    let keys = keys.iter().map(String::as_str);
    Ok(keys.filter(|key| !deleted.contains(key)).collect())
}

/// This request must have a checksum. The SDK sends a CRC32, and many stores know only MD5.
fn add_md5(request: &mut HttpRequest) {
    let body = request.body().bytes().unwrap_or_default();
    let md5 = BASE64_STANDARD.encode(Md5::digest(body));
    request.headers_mut().insert("content-md5", md5);
}
