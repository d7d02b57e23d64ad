//! Makes one HTTP request to stock Firecracker's API socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use snapblk_cache::ipc::socket;

/// This is long, because Firecracker answers a request for a snapshot only once that is written.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(900);
const MAX_RESPONSE_BYTES: u64 = 1 << 20;

/// Returns the body of the response. If Firecracker refuses, that body is the error's message.
pub fn call(api_socket: &Path, method: &str, path: &str, body: &str) -> io::Result<String> {
    let Some(mut api) = socket::connect(api_socket)? else {
        let message = "nothing listens there";
        return Err(io::Error::new(io::ErrorKind::NotConnected, message));
    };
    api.set_read_timeout(Some(RESPONSE_TIMEOUT))?;

    let length = body.len();
    let request = format!("{method} {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}");
    api.write_all(request.as_bytes())?;

    read_response(BufReader::new(api.take(MAX_RESPONSE_BYTES)))
}

fn read_response(mut response: impl BufRead) -> io::Result<String> {
    let head = read_head(&mut response)?;
    let body = io::read_to_string(response.take(content_length(&head)))?;
    match status_code(&head) {
        Some("200" | "204") => Ok(body),
        Some(_) => Err(io::Error::other(body)),
        None => Err(io::Error::other("it hung up")),
    }
}

/// Reads the status line and the headers, up to the empty line that ends them.
fn read_head(response: &mut impl BufRead) -> io::Result<Vec<String>> {
    let mut head = Vec::new();
    for line in response.lines() {
        let line = line?;
        if line.is_empty() {
            break;
        }
        head.push(line);
    }
    Ok(head)
}

fn content_length(head: &[String]) -> u64 {
    for line in head {
        if let Some(value) = line.strip_prefix("Content-Length: ")
            && let Ok(length) = value.parse()
        {
            return length;
        }
    }
    0
}

/// The second word of a status line such as `HTTP/1.1 204`.
fn status_code(head: &[String]) -> Option<&str> {
    head.first()?.split(' ').nth(1)
}
