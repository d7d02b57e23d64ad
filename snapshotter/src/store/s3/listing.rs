//! Lists a bucket's objects and its unfinished uploads, page by page.

use std::time::SystemTime;

use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::{MultipartUpload, Object};
use snapblk_cache::{Code, Result};

use super::bucket::{Bucket, unsigned};
use super::error::explain;
use super::retry;
use crate::store::interface::{Listed, Unfinished};
use crate::store::keys;

pub const PAGE_KEYS: usize = 1000;

/// Visits the first `limit` objects whose keys start with `prefix`.
pub fn objects(
    bucket: &Bucket,
    prefix: &str,
    limit: usize,
    visit: &mut dyn FnMut(Listed) -> Result<()>,
) -> Result<()> {
    let page_keys = i32::try_from(limit.min(PAGE_KEYS)).ok();
    let request = bucket.list_objects(prefix).set_max_keys(page_keys);

    let mut wanted = limit;
    let mut token = None;
    while wanted > 0 {
        let request = request.clone().set_continuation_token(token.clone());
        let page = retry::call(|| request.clone().send()).map_err(|error| explain(&error))?;
        let objects = page.contents().iter();
        for object in objects
            .filter_map(|object| describe_object(bucket, object))
            .take(wanted)
        {
            wanted -= 1;
            visit(object)?;
        }

        let next_token = page.next_continuation_token.filter(|next| !next.is_empty());
        if next_token.is_none() {
            break;
        }
        if next_token == token {
            return Err(
                Code::Unavailable.error("the store keeps sending the same page of its list")
            );
        }
        token = next_token;
    }
    Ok(())
}

fn describe_object(bucket: &Bucket, object: &Object) -> Option<Listed> {
    Some(Listed {
        key: bucket.relative_key(object.key()?)?.into(),
        bytes: unsigned(object.size).unwrap_or(0),
        modified: system_time(object.last_modified),
    })
}

/// Where a list of uploads continues.
#[derive(Default, PartialEq)]
struct Marker {
    key: Option<String>,
    upload_id: Option<String>,
}

/// The store's unfinished uploads of layers. The bucket is asked only for those under `full_prefix`, if there is one.
pub fn unfinished_uploads(bucket: &Bucket, full_prefix: Option<String>) -> Result<Vec<Unfinished>> {
    let mut uploads = Vec::new();
    let mut marker = Marker::default();
    loop {
        let request = bucket
            .list_uploads()
            .set_prefix(full_prefix.clone())
            .set_key_marker(marker.key.clone())
            .set_upload_id_marker(marker.upload_id.clone());
        let page = retry::call(|| request.clone().send()).map_err(|error| explain(&error))?;
        for upload in page.uploads() {
            uploads.extend(describe_upload(bucket, upload));
        }

        let next = Marker {
            key: page.next_key_marker,
            upload_id: page.next_upload_id_marker,
        };
        // A store that repeats its marker would keep us here for ever.
        if page.is_truncated != Some(true) || next == marker {
            return Ok(uploads);
        }
        marker = next;
    }
}

/// Describes an upload, if it is for one of this store's layers.
fn describe_upload(bucket: &Bucket, upload: &MultipartUpload) -> Option<Unfinished> {
    let key = bucket.relative_key(upload.key()?)?;
    keys::parse_layer(key)?;
    Some(Unfinished {
        key: key.into(),
        id: upload.upload_id.clone()?,
        started: system_time(upload.initiated),
    })
}

/// An object whose age the store does not give counts as new, so that `gc` keeps it.
fn system_time(time: Option<DateTime>) -> SystemTime {
    time.and_then(|time| time.try_into().ok())
        .unwrap_or_else(SystemTime::now)
}
