//! The HTTP headers that ask for a range of an object, and say which range was sent.

use std::ops::Range;

/// The `Range` header for a range that is not empty.
pub fn request(range: &Range<u64>) -> String {
    format!("bytes={}-{}", range.start, range.end - 1)
}

/// The first offset in a `Content-Range` header.
pub fn start_of(content_range: &str) -> Option<u64> {
    let (start, _rest) = content_range.strip_prefix("bytes ")?.split_once('-')?;
    start.parse().ok()
}
