//! One URL for each store, however it is typed.

use std::path::{Path, PathBuf};

use crate::{Code, Result};

/// `s3://bucket/prefix`, or the absolute path of a directory, which may be typed relative to `base`.
pub fn parse(text: &str, base: &Path) -> Result<String> {
    if let Some(likely) = likely_s3_url(text) {
        return Err(Code::Usage.error(format!(
            "the store {text:?} is misspelled; did you mean {likely:?}?"
        )));
    }
    match text.split_once("://") {
        None => of_typed_directory(text, base),
        Some(("file", path)) => of_typed_directory(path, base),
        Some(("s3", location)) => {
            let parts: Vec<&str> = location.split('/').filter(|part| !part.is_empty()).collect();
            if location.starts_with('/') || parts.is_empty() || parts.iter().any(|part| matches!(*part, "." | "..")) {
                return Err(Code::Usage.error(format!("the store {text:?} is not of the form s3://BUCKET/PREFIX")));
            }
            Ok(format!("s3://{}", parts.join("/")))
        }
        Some(_) => Err(Code::Usage.error(format!(
            "the store {text:?} is neither s3://BUCKET/PREFIX nor a directory; an S3 server's address goes in AWS_ENDPOINT_URL"
        ))),
    }
}

/// The right spelling of what is nearly an S3 URL, and would otherwise pass for a directory.
fn likely_s3_url(text: &str) -> Option<String> {
    let (scheme, rest) = text.trim().split_at_checked(2)?;
    let is_url = scheme.eq_ignore_ascii_case("s3")
        && (rest.starts_with([':', ';']) || rest.starts_with("//"));
    let likely = format!("s3://{}", rest.trim_start_matches([':', ';', '/', '\\']));
    (is_url && likely != text).then_some(likely)
}

fn of_typed_directory(text: &str, base: &Path) -> Result<String> {
    check_typed_path(text.as_ref(), "store")?;
    of_directory(&base.join(text))
}

/// Refuses a path that is far more likely a slip than a folder of that name. `what` says what it is the path of.
pub fn check_typed_path(path: &Path, what: &str) -> Result<()> {
    let text = path.to_string_lossy();
    let first_part = text.split('/').next().unwrap_or_default();
    let fault = if text.trim().is_empty() {
        "is empty, perhaps from a variable that is not set; name one, or leave it out".into()
    } else if let Some(rest) = text.strip_prefix('~') {
        let home = std::env::var("HOME").unwrap_or_else(|_| "/home/USER".into());
        format!(
            "starts with a \"~\" that no shell has expanded; did you mean \"{home}{rest}\"? A folder of that very name is \"./{text}\""
        )
    } else if first_part.starts_with('$') {
        "starts with a variable that no shell has expanded; write the path itself".into()
    } else if first_part.ends_with(':') || first_part.starts_with(' ') {
        format!("looks mistyped; if a folder of that name is meant, write \"./{text}/\"")
    } else {
        return Ok(());
    };
    Err(Code::Usage.error(format!("the {what} {text:?} {fault}")))
}

/// The URL of the store in a directory.
pub fn of_directory(path: &Path) -> Result<String> {
    let path: PathBuf = std::path::absolute(path)?.components().collect();
    let not_text = |path| {
        Code::Usage.error(format!(
            "the store's path {path:?} is not UTF-8; choose another with --store"
        ))
    };
    path.into_os_string().into_string().map_err(not_text)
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
