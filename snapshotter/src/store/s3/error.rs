//! Turns the SDK's errors into messages that name the cause and the remedy.

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use snapblk_cache::{Code, Error};

const KEYS_REMEDY: &str =
    "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role";

/// The HTTP status, if the store answered at all.
pub fn status<E>(error: &SdkError<E, HttpResponse>) -> Option<u16> {
    Some(error.raw_response()?.status().as_u16())
}

/// Explains a failed request. The result is never `not_found`: a caller that hears that may start afresh, although the
/// snapshot may well exist.
pub fn explain<E>(error: &SdkError<E, HttpResponse>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let answer = quote_answer(error);
    let message = match (error.code(), status(error)) {
        (Some("NoSuchBucket"), _) => {
            "the bucket does not exist; create it, or check --store".into()
        }
        (
            Some("InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken"),
            _,
        ) => format!("the store rejects the credentials ({answer}); {KEYS_REMEDY}"),
        (Some("PermanentRedirect" | "AuthorizationHeaderMalformed"), _) | (_, Some(301)) => {
            match bucket_region(error) {
                Some(region) => format!("the bucket is in {region}; set AWS_REGION={region}"),
                None => format!("the bucket is in another region ({answer}); set AWS_REGION"),
            }
        }
        (_, Some(401 | 403)) => {
            format!("the store denies access ({answer}); {KEYS_REMEDY}, and the bucket's policy")
        }
        (_, Some(429 | 503)) => {
            format!("the store is too busy or down ({answer}); try again later")
        }
        (_, Some(507)) => return Code::NoSpace.error(format!("the store is full ({answer})")),
        (_, Some(300..)) => format!("the store answered {answer}"),
        _ => explain_no_answer(error),
    };
    Code::Unavailable.error(message)
}

fn bucket_region<E>(error: &SdkError<E, HttpResponse>) -> Option<&str> {
    error.raw_response()?.headers().get("x-amz-bucket-region")
}

fn quote_answer<E: ProvideErrorMetadata>(error: &SdkError<E, HttpResponse>) -> String {
    if let (Some(code), Some(message)) = (error.code(), error.message()) {
        return format!("{code}: {message}");
    }
    let status = status(error).unwrap_or(0);
    let code = error.code().unwrap_or("with no explanation");
    format!("{status} {code}")
}

fn explain_no_answer(error: &dyn std::error::Error) -> String {
    let causes = causes(error);
    if causes.contains("credential") {
        format!("no AWS credentials were found; {KEYS_REMEDY}")
    } else if is_untrusted_certificate(error) {
        format!(
            "the store's certificate is not trusted ({causes}); add its authority to the system's, or name \
             that in SSL_CERT_FILE, since AWS_CA_BUNDLE is not read"
        )
    } else {
        format!("the store cannot be reached ({causes}); check the network and AWS_ENDPOINT_URL")
    }
}

/// The SDK keeps only the text of the TLS library's error.
pub fn is_untrusted_certificate(error: &dyn std::error::Error) -> bool {
    causes(error).contains("invalid peer certificate")
}

/// Takes the result of a request to delete something, and counts it as done if that thing was gone already.
pub fn ignore_missing<T, E>(result: Result<T, SdkError<E, HttpResponse>>) -> Result<(), Error>
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let Err(error) = result else {
        return Ok(());
    };
    let was_missing = status(&error) == Some(404) && error.code() != Some("NoSuchBucket");
    if was_missing {
        return Ok(());
    }
    Err(explain(&error))
}

/// The whole chain of causes, since the outermost says only "dispatch failure".
pub fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    let messages: Vec<_> = chain.map(ToString::to_string).collect();
    messages.join(": ")
}
