//! Shows untrusted bytes in a message.

const MAX_SHOWN_BYTES: usize = 200;

/// Puts `bytes` in quotes, with control characters escaped, and cuts them short if they are many.
pub fn quoted(bytes: impl AsRef<[u8]>) -> String {
    let bytes = bytes.as_ref();
    if bytes.len() > MAX_SHOWN_BYTES {
        format!("{:?}…", String::from_utf8_lossy(&bytes[..MAX_SHOWN_BYTES]))
    } else {
        format!("{:?}", String::from_utf8_lossy(bytes))
    }
}
