//! An HTTP proxy on loopback that shows each request to a test, which may spoil it or its answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// A request or an answer.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// The first line and the headers.
    pub head: Vec<String>,
    /// The body, as it is sent.
    pub body: Vec<u8>,
    /// Send only this much of the body, and then nothing until the client hangs up.
    pub stall_after: Option<usize>,
    /// How long to wait between the head and the body.
    pub body_delay: Duration,
}

impl Message {
    /// An S3 error.
    pub fn error(status: u16, code: &str) -> Self {
        Self::explained_error(status, code, "injected")
    }

    /// An S3 error with this message.
    pub fn explained_error(status: u16, code: &str, message: &str) -> Self {
        let body =
            format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>").into_bytes();
        Self {
            head: vec![
                format!("HTTP/1.1 {status} Injected"),
                format!("content-length: {}", body.len()),
            ],
            body,
            ..Self::default()
        }
    }

    /// Whether it is a request with this method, whose path or query has `part` in it.
    pub fn is(&self, method: &str, part: &str) -> bool {
        self.head[0]
            .strip_prefix(method)
            .is_some_and(|rest| rest.contains(part))
    }

    /// The value of a header, whose name is given in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head
            .iter()
            .filter_map(|line| line.split_once(':'))
            .find(|header| header.0.eq_ignore_ascii_case(name))
            .map(|header| header.1.trim())
    }

    /// Replaces a header, or with `None` removes it.
    pub fn set_header(&mut self, name: &str, value: Option<String>) {
        self.head.retain(|line| {
            !line
                .split_once(':')
                .is_some_and(|header| header.0.eq_ignore_ascii_case(name))
        });
        self.head
            .extend(value.map(|value| format!("{name}: {value}")));
    }

    /// Each connection carries one exchange, so an answer ends where its connection does.
    fn read(stream: &TcpStream, is_request: bool) -> io::Result<Self> {
        let (mut reader, mut message) = (BufReader::new(stream), Self::default());
        for line in reader.by_ref().lines() {
            match line? {
                line if line.is_empty() => break,
                line => message.head.push(line),
            }
        }
        let length = message
            .header("content-length")
            .and_then(|length| length.parse().ok())
            .unwrap_or(0);
        let read = reader
            .take(if is_request { length } else { u64::MAX })
            .read_to_end(&mut message.body);
        // A server that refuses a request before it has read the body resets the connection after its answer.
        if message.body.len() as u64 != length {
            read?;
        }
        let is_whole =
            !message.head.is_empty() && (!is_request || message.body.len() as u64 == length);
        if is_whole {
            Ok(message)
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    fn write(mut self, mut stream: &TcpStream) -> io::Result<()> {
        self.set_header("connection", Some("close".into()));
        stream.write_all(format!("{}\r\n\r\n", self.head.join("\r\n")).as_bytes())?;
        thread::sleep(self.body_delay);
        stream.write_all(&self.body[..self.stall_after.unwrap_or(self.body.len())])?;
        self.stall_after
            .map_or(Ok(()), |_| stream.read(&mut [0]).map(drop))
    }
}

/// Passes a request on to the real server, and returns its answer.
pub type Forward<'a> = &'a dyn Fn(&Message) -> Message;

/// Starts a proxy for `server`, which lasts as long as the process. An answer of `None` cuts the connection.
pub fn start(
    server: SocketAddr,
    answer: impl Fn(&Message, Forward<'_>) -> Option<Message> + Send + Sync + 'static,
) -> SocketAddr {
    let (listener, answer) = (
        TcpListener::bind("127.0.0.1:0").expect("a port is free"),
        Arc::new(answer),
    );
    let address = listener.local_addr().expect("it is bound");
    let forward = move |request: &Message| {
        let exchange = TcpStream::connect(server).and_then(|stream| {
            // The server may answer and hang up before it has all of the request.
            let _ = request.clone().write(&stream);
            Message::read(&stream, false)
        });
        exchange.unwrap_or_else(|_| Message::error(502, "BadGateway"))
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let answer = Arc::clone(&answer);
            thread::spawn(move || {
                Message::read(&client, true)
                    .map(|request| answer(&request, &forward).map(|answer| answer.write(&client)))
            });
        }
    });
    address
}
