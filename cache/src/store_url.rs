//! One URL for each store, however it is typed.

use std::path::{Path, PathBuf};

use crate::{Code, Result};

/// `s3://bucket/prefix`, or the absolute path of a directory, which may be typed relative to `base`.
pub fn parse(text: &str, base: &Path) -> Result<String> {
    match text.split_once("://") {
        None => of_directory(&base.join(text)),
        Some(("file", path)) => of_directory(&base.join(path)),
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

/// The URL of the store in a directory.
pub fn of_directory(path: &Path) -> Result<String> {
    let path: PathBuf = std::path::absolute(path)?.components().collect();
    let not_text = |path| {
        Code::Usage.error(format!("the store's path {path:?} is not UTF-8; choose another with --store"))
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
            assert_eq!(parse(bad, Path::new("")).unwrap_err().code, Code::Usage, "{bad}");
        }
    }
}
