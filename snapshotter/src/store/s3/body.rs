//! Sends the requests that have a body, with its MD5 if the bucket demands that.
//!
//! A bucket with a default Object Lock does. Any other is spared the cost, which would slow a push down.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::primitives::{ByteStream, ByteStreamError, SdkBody};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use md5::{Digest, Md5};

use super::error::status;
use super::retry;

/// Its clones share what they have learnt of the bucket.
#[derive(Clone, Default)]
pub struct BodySender {
    needs_md5: Arc<AtomicBool>,
}

impl BodySender {
    /// Calls `request` for each attempt, with the body and the value of its `Content-MD5` header.
    pub async fn send<T, E, F>(
        &self,
        body: ByteStream,
        request: impl Fn(ByteStream, Option<String>) -> F,
    ) -> F::Output
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
        F: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
    {
        let body = body.into_inner();
        if !self.needs_md5.load(Ordering::Relaxed) {
            match retry::send(|| request(stream_of(&body), None)).await {
                Err(error) if demands_md5(&error) => self.needs_md5.store(true, Ordering::Relaxed),
                result => return result,
            }
        }

        let md5 = md5_of(stream_of(&body)).await;
        let md5 = md5.map_err(SdkError::construction_failure)?;
        retry::send(|| request(stream_of(&body), Some(md5.clone()))).await
    }
}

fn stream_of(body: &SdkBody) -> ByteStream {
    let copy = body.try_clone().expect("it is in memory or in a file");
    ByteStream::new(copy)
}

async fn md5_of(mut stream: ByteStream) -> Result<String, ByteStreamError> {
    let mut hasher = Md5::new();
    while let Some(chunk) = stream.try_next().await? {
        hasher.update(chunk);
    }
    Ok(BASE64_STANDARD.encode(hasher.finalize()))
}

/// The error's code is only `InvalidRequest` on AWS, so its message has to tell.
fn demands_md5<E: ProvideErrorMetadata>(error: &SdkError<E, HttpResponse>) -> bool {
    let message = error.message().unwrap_or_default().to_lowercase();
    status(error) == Some(400) && message.contains("content-md5")
}
