//! One call to stock Firecracker's API.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use snapblk_cache::ipc::socket;

/// A snapshot is answered only once it is written.
const PATIENCE: Duration = Duration::from_secs(900);
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// Returns the body of the answer. If Firecracker refuses, that is the error's message.
pub fn call(api_socket: &Path, method: &str, path: &str, body: &str) -> io::Result<String> {
    let api = socket::connect(api_socket)?;
    let mut api =
        api.ok_or_else(|| io::Error::new(io::ErrorKind::NotConnected, "nothing listens there"))?;
    api.set_read_timeout(Some(PATIENCE))?;
    api.write_all(
        format!(
            "{method} {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .as_bytes(),
    )?;
    let mut answer = BufReader::new(api.take(MAX_ANSWER_BYTES));
    let head = (&mut answer)
        .lines()
        .take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head: Vec<String> = head.collect::<io::Result<_>>()?;
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    let body = io::read_to_string(answer.take(length.unwrap_or(0)))?;
    match head.first().and_then(|status| status.split(' ').nth(1)) {
        Some("200" | "204") => Ok(body),
        Some(_) => Err(io::Error::other(body)),
        None => Err(io::Error::other("it hung up")),
    }
}
