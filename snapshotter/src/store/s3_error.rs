//! Turns the SDK's errors into messages that name the cause and the remedy.

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use snapblk_cache::{Code, Error};

const KEYS_REMEDY: &str =
    "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role";

pub fn status<E>(error: &SdkError<E, HttpResponse>) -> Option<u16> {
    error
        .raw_response()
        .map(|response| response.status().as_u16())
}

/// None of these is "not found": a caller that hears that may start afresh, and the snapshot may well exist.
pub fn explain<E>(error: &SdkError<E, HttpResponse>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let said = || match (error.code(), error.message()) {
        (Some(code), Some(message)) => format!("{code}: {message}"),
        (code, _) => format!(
            "{} {}",
            status(error).unwrap_or(0),
            code.unwrap_or("with no explanation")
        ),
    };
    let message = match (error.code(), status(error)) {
        (Some("NoSuchBucket"), _) => {
            "the bucket does not exist; create it, or check --store".into()
        }
        (
            Some("InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken"),
            _,
        ) => {
            format!(
                "the store rejects the credentials ({}); {KEYS_REMEDY}",
                said()
            )
        }
        (Some("PermanentRedirect" | "AuthorizationHeaderMalformed"), _) => {
            format!(
                "the bucket is in another region ({}); set AWS_REGION",
                said()
            )
        }
        (_, Some(401 | 403)) => {
            format!(
                "the store denies access ({}); {KEYS_REMEDY}, and the bucket's policy",
                said()
            )
        }
        (_, Some(507)) => return Code::NoSpace.error(format!("the store is full ({})", said())),
        (_, Some(300..)) => format!("the store answered {}", said()),
        _ => match causes(error) {
            causes if causes.contains("credential") => {
                format!("no AWS credentials were found; {KEYS_REMEDY}")
            }
            causes => {
                format!(
                    "the store cannot be reached ({causes}); check the network and AWS_ENDPOINT_URL"
                )
            }
        },
    };
    Code::Unavailable.error(message)
}

/// The result of a request to delete something, which may have been gone already.
pub fn gone<T, E>(result: Result<T, SdkError<E, HttpResponse>>) -> Result<(), Error>
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    match result {
        Err(error) if status(&error) != Some(404) || error.code() == Some("NoSuchBucket") => {
            Err(explain(&error))
        }
        _ => Ok(()),
    }
}

/// The chain of causes, since the outermost says only "dispatch failure".
pub fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}
