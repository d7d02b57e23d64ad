//! Starts requests with a store's bucket, prefix and encryption filled in.

use aws_sdk_s3::Client;
use aws_sdk_s3::operation::{
    complete_multipart_upload::builders::CompleteMultipartUploadFluentBuilder,
    create_multipart_upload::builders::CreateMultipartUploadFluentBuilder,
    delete_object::builders::DeleteObjectFluentBuilder,
    delete_objects::builders::DeleteObjectsFluentBuilder,
    get_object::builders::GetObjectFluentBuilder,
    list_multipart_uploads::builders::ListMultipartUploadsFluentBuilder,
    list_objects_v2::builders::ListObjectsV2FluentBuilder,
    put_object::builders::PutObjectFluentBuilder, upload_part::builders::UploadPartFluentBuilder,
};
use aws_sdk_s3::types::{ServerSideEncryption, StorageClass};
use snapblk_cache::Result;
use snapblk_cache::host::config::StoreSettings;

use super::body::BodySender;
use super::error::{explain, ignore_missing, status};
use super::hedge::Hedge;
use super::retry;

/// The part of a bucket that lies under a store's prefix. Its methods take keys that are relative to that prefix.
pub struct Bucket {
    client: Client,
    name: String,
    /// Empty, or ending in a slash.
    prefix: String,
    settings: StoreSettings,
    pub hedge: Hedge,
    pub bodies: BodySender,
}

impl Bucket {
    /// `location` is `bucket` or `bucket/prefix`.
    pub fn new(client: Client, location: &str, settings: StoreSettings) -> Self {
        let (name, prefix) = match location.split_once('/') {
            Some((name, prefix)) => (name, format!("{prefix}/")),
            None => (location, String::new()),
        };
        Self {
            client,
            name: name.into(),
            prefix,
            settings,
            hedge: Hedge::default(),
            bodies: BodySender::default(),
        }
    }

    pub fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    /// The inverse of [`Self::full_key`], for a key in an answer.
    pub fn relative_key<'a>(&self, full_key: &'a str) -> Option<&'a str> {
        full_key.strip_prefix(&self.prefix)
    }

    /// The class for layers. The other objects are small, and many classes charge for a minimum size.
    pub fn layer_storage_class(&self) -> Option<StorageClass> {
        self.settings.storage_class.as_deref().map(Into::into)
    }

    fn encryption(&self) -> Option<ServerSideEncryption> {
        self.settings.sse.as_deref().map(Into::into)
    }

    /// Without a Bucket Key, each ranged read of an object is a call to KMS.
    fn uses_bucket_key(&self) -> Option<bool> {
        let uses_kms = self.encryption() == Some(ServerSideEncryption::AwsKms);
        uses_kms.then_some(true)
    }

    pub fn allows_overwrites(&self) -> bool {
        self.settings.allow_overwrites
    }

    /// An object's length, if it exists.
    pub fn length(&self, key: &str) -> Result<Option<u64>> {
        let head = self.client.head_object();
        let head = head.bucket(&self.name).key(self.full_key(key));
        match retry::call(|| self.hedge.run(|| Box::pin(head.clone().send()))) {
            Ok(answer) => Ok(Some(unsigned(answer.content_length).unwrap_or(0))),
            Err(error) if status(&error) == Some(404) => Ok(None),
            Err(error) => Err(explain(&error)),
        }
    }

    pub fn get_object(&self, key: &str) -> GetObjectFluentBuilder {
        self.client
            .get_object()
            .bucket(&self.name)
            .key(self.full_key(key))
    }

    pub fn put_object(&self, key: &str) -> PutObjectFluentBuilder {
        self.client
            .put_object()
            .bucket(&self.name)
            .key(self.full_key(key))
            .set_server_side_encryption(self.encryption())
            .set_ssekms_key_id(self.settings.sse_kms_key_id.clone())
            .set_bucket_key_enabled(self.uses_bucket_key())
    }

    pub fn delete_object(&self, key: &str) -> DeleteObjectFluentBuilder {
        self.client
            .delete_object()
            .bucket(&self.name)
            .key(self.full_key(key))
    }

    /// The caller adds the keys, as [`Self::full_key`] gives them.
    pub fn delete_objects(&self) -> DeleteObjectsFluentBuilder {
        self.client.delete_objects().bucket(&self.name)
    }

    pub fn list_objects(&self, prefix: &str) -> ListObjectsV2FluentBuilder {
        self.client
            .list_objects_v2()
            .bucket(&self.name)
            .prefix(self.full_key(prefix))
    }

    pub fn create_upload(&self, key: &str) -> CreateMultipartUploadFluentBuilder {
        self.client
            .create_multipart_upload()
            .bucket(&self.name)
            .key(self.full_key(key))
            .set_server_side_encryption(self.encryption())
            .set_ssekms_key_id(self.settings.sse_kms_key_id.clone())
            .set_bucket_key_enabled(self.uses_bucket_key())
    }

    /// Starts a request for each attempt at one part. It borrows nothing, so a task can own it.
    pub fn part_requests(
        &self,
        key: &str,
        upload_id: Option<String>,
        number: i32,
    ) -> impl Fn() -> UploadPartFluentBuilder + use<> {
        let client = self.client.clone();
        let bucket = self.name.clone();
        let key = self.full_key(key);
        move || {
            client
                .upload_part()
                .bucket(&bucket)
                .key(&key)
                .set_upload_id(upload_id.clone())
                .part_number(number)
        }
    }

    pub fn complete_upload(&self, key: &str) -> CompleteMultipartUploadFluentBuilder {
        self.client
            .complete_multipart_upload()
            .bucket(&self.name)
            .key(self.full_key(key))
    }

    /// Deletes what an upload has sent, unless that is gone already.
    pub async fn abort_upload(&self, key: &str, upload_id: &str) -> Result<()> {
        let abort = self
            .client
            .abort_multipart_upload()
            .bucket(&self.name)
            .key(self.full_key(key))
            .upload_id(upload_id);
        ignore_missing(retry::send(|| abort.clone().send()).await)
    }

    /// Lists the uploads of the whole bucket, unless the caller adds a prefix.
    pub fn list_uploads(&self) -> ListMultipartUploadsFluentBuilder {
        self.client.list_multipart_uploads().bucket(&self.name)
    }
}

/// A length from an answer, unless it is absent or negative.
pub fn unsigned(length: Option<i64>) -> Option<u64> {
    u64::try_from(length?).ok()
}
