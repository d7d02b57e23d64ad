//! Makes HTTP requests to stock Firecracker's API socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;
use snapblk_cache::ipc::socket;

/// This is long, because Firecracker answers a request for a snapshot only once that is written.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(900);
const MAX_RESPONSE_BYTES: u64 = 1 << 20;

/// Connects to Firecracker's API. A connection is good for any number of calls.
pub fn connect(api_socket: &Path) -> io::Result<UnixStream> {
    let refused = || io::Error::new(io::ErrorKind::NotConnected, "nothing listens there");
    socket::connect(api_socket)?.ok_or_else(refused)
}

/// Returns the body of the response. If Firecracker refuses, its reason is the error's message.
pub fn call(mut api: &UnixStream, method: &str, path: &str, body: &str) -> io::Result<String> {
    api.set_write_timeout(Some(RESPONSE_TIMEOUT))?;
    let length = body.len();
    let request = format!("{method} {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}");
    api.write_all(request.as_bytes())?;

    let response = TimedReader {
        api,
        deadline: Instant::now() + RESPONSE_TIMEOUT,
    };
    read_response(BufReader::new(response.take(MAX_RESPONSE_BYTES)))
}

/// All reads share one deadline, so that an answer which trickles in cannot take for ever.
struct TimedReader<'a> {
    api: &'a UnixStream,
    deadline: Instant,
}

impl Read for TimedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let time_left = self.deadline.saturating_duration_since(Instant::now());
        if time_left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.api.set_read_timeout(Some(time_left))?;
        self.api.read(buffer)
    }
}

/// Has Firecracker read the configuration of a vhost-user drive again, and tell the guest.
///
/// Call it only once the guest's driver has started. Before that, Firecracker aborts.
pub fn update_drive(api: &UnixStream, id: &str) -> io::Result<()> {
    // The ID goes into the request as it is.
    if !id
        .chars()
        .all(|letter| letter.is_alphanumeric() || letter == '_')
    {
        return Err(io::Error::other(
            "a drive's ID has only letters, digits and underscores",
        ));
    }
    let body = format!(r#"{{"drive_id":"{id}"}}"#);
    call(api, "PATCH", &format!("/drives/{id}"), &body)?;
    Ok(())
}

fn read_response(mut response: impl BufRead) -> io::Result<String> {
    let head = read_head(&mut response)?;
    let body = io::read_to_string(response.take(content_length(&head)))?;
    match status_code(&head) {
        Some("200" | "204") => Ok(body),
        Some(_) => Err(io::Error::other(reason_in(&body))),
        None => Err(io::Error::other("it hung up")),
    }
}

/// A jailed Firecracker is not trusted, so no control character of its text reaches a terminal.
fn reason_in(body: &str) -> String {
    let refusal: Value = serde_json::from_str(body).unwrap_or_default();
    let reason = refusal["fault_message"].as_str().unwrap_or(body);
    reason.replace(char::is_control, " ")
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
