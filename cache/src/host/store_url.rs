//! Gives each store one URL, however it is typed.

use std::path::{Path, PathBuf};

use crate::{Code, Result};

/// Returns `s3://bucket/prefix`, or the absolute path of a directory. A directory may be typed
/// relative to `base`.
pub fn parse(text: &str, base: &Path) -> Result<String> {
    if let Some(corrected) = correct_s3_url(text) {
        let message = format!("the store {text:?} is misspelled; did you mean {corrected:?}?");
        return Err(Code::Usage.error(message));
    }
    match text.split_once("://") {
        None => of_typed_directory(text, base),
        Some(("file", path)) => of_typed_directory(path, base),
        Some(("s3", location)) => of_s3_location(location),
        Some(_) => Err(Code::Usage.error(format!(
            "the store {text:?} is neither s3://BUCKET/PREFIX nor a directory; \
             an S3 server's address goes in AWS_ENDPOINT_URL"
        ))),
    }
}

/// The right spelling of a mistyped S3 URL, which would otherwise be taken for a directory.
fn correct_s3_url(text: &str) -> Option<String> {
    let (scheme, rest) = text.trim().split_at_checked("s3".len())?;
    let has_separator = rest.starts_with([':', ';']) || rest.starts_with("//");
    if !scheme.eq_ignore_ascii_case("s3") || !has_separator {
        return None;
    }

    let location = rest.trim_start_matches([':', ';', '/', '\\']);
    let corrected = format!("s3://{location}");
    if corrected == text {
        None
    } else {
        Some(corrected)
    }
}

/// The URL for `BUCKET/PREFIX`, without doubled or trailing slashes.
fn of_s3_location(location: &str) -> Result<String> {
    let parts: Vec<&str> = location
        .split('/')
        .filter(|part| !part.is_empty())
        .collect();
    let lacks_bucket = location.starts_with('/') || parts.is_empty();
    let has_dot_part = parts.contains(&".") || parts.contains(&"..");
    if lacks_bucket || has_dot_part {
        let text = format!("s3://{location}");
        let message = format!("the store {text:?} is not of the form s3://BUCKET/PREFIX");
        return Err(Code::Usage.error(message));
    }
    Ok(format!("s3://{}", parts.join("/")))
}

fn of_typed_directory(text: &str, base: &Path) -> Result<String> {
    check_typed_path(Path::new(text), "store")?;
    of_directory(&base.join(text))
}

/// The URL of the store in a directory.
pub fn of_directory(path: &Path) -> Result<String> {
    // Collecting the components drops each `.` and any trailing slash.
    let path: PathBuf = std::path::absolute(path)?.components().collect();
    match path.to_str() {
        Some(url) => Ok(url.to_owned()),
        None => Err(Code::Usage.error(format!(
            "the store's path {path:?} is not UTF-8; choose another with --store"
        ))),
    }
}

/// Refuses a path that is far more likely a mistake than a folder of that name. `what` says what
/// the path is for, such as `store`.
pub fn check_typed_path(path: &Path, what: &str) -> Result<()> {
    let text = path.to_string_lossy();
    let refuse = |why: &str| Err(Code::Usage.error(format!("the {what} {text:?} {why}")));

    if text.trim().is_empty() {
        return refuse(
            "is empty, perhaps from a variable that is not set; name one, or leave it out",
        );
    }
    if let Some(rest) = text.strip_prefix('~') {
        let home = std::env::var("HOME").unwrap_or_else(|_| "/home/USER".into());
        return refuse(&format!(
            "starts with a \"~\" that no shell has expanded; did you mean \"{home}{rest}\"? \
             A folder of that very name is \"./{text}\""
        ));
    }
    if text.starts_with('$') {
        return refuse("starts with a variable that no shell has expanded; write the path itself");
    }
    let first_part = text.split('/').next().unwrap_or_default();
    if first_part.ends_with(':') || first_part.starts_with(' ') {
        return refuse(&format!(
            "looks mistyped; if a folder of that name is meant, write \"./{text}/\""
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_store_has_one_url_however_it_is_typed() {
        for (typed, url) in [
            ("s3://b", "s3://b"),
            ("s3://b/", "s3://b"),
            ("s3://b//x/y/", "s3://b/x/y"),
            ("/a/./b/", "/a/b"),
            ("file:///a", "/a"),
        ] {
            assert_eq!(parse(typed, Path::new("")).unwrap(), url);
        }
        for bad in ["s3://", "s3:///b", "s3://b/../c", "http://127.0.0.1:9000/b"] {
            assert_eq!(
                parse(bad, Path::new("")).unwrap_err().code,
                Code::Usage,
                "{bad}"
            );
        }
    }

    #[test]
    fn a_slip_never_passes_for_a_directory_and_gets_its_likely_spelling() {
        for typed in [
            "s3:/b/team",
            "s3:b/team",
            "s3//b/team",
            "S3://b/team",
            "s3:///b/team",
            " s3://b/team",
        ] {
            assert!(
                parse(typed, Path::new("/"))
                    .unwrap_err()
                    .message
                    .ends_with("\"s3://b/team\"?"),
                "{typed}"
            );
        }
        for typed in [
            "~/snapshots",
            "file://~/x",
            "$HOME/x",
            "${STORE}",
            "gs:/b",
            " /mnt/store",
            " ",
        ] {
            assert_eq!(
                parse(typed, Path::new("/")).unwrap_err().code,
                Code::Usage,
                "{typed}"
            );
        }
        for (typed, url) in [
            ("./s3:/b", "/s3:/b"),
            ("./~/x", "/~/x"),
            ("s3-copy", "/s3-copy"),
            ("s3/b", "/s3/b"),
        ] {
            assert_eq!(parse(typed, Path::new("/")).unwrap(), url);
        }
    }
}
