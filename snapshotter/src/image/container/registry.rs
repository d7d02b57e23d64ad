//! Reads images from a registry.
//!
//! The `oci-client` crate (as of 0.18) speaks the same protocol, but it cannot be made to keep
//! three of our promises, because it builds its HTTP client itself and reads the bodies itself:
//!
//! - It reads manifests, tokens and error bodies into memory whole, with no limit on their length.
//! - It has no setting for redirects. So it follows one from HTTPS to plain HTTP, and it sends the
//!   password to a token service at any `http://` address that it is told.
//! - It takes the address of that service from wherever `/v2/` redirects to, whereas we let only
//!   the registry itself say where its password goes.
//!
//! It also neither retries a request nor resumes a download by itself, so most of this file would
//! remain.

use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, LOCATION, RANGE, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, StatusCode, Url};
use snapblk_cache::{Code, Context, Error, Result};
use tokio::runtime::Runtime;

use super::blobs::{Blob, Blobs};
use super::credentials::{Credentials, RegistryCredentials};
use super::digest::{Digest, damaged};
use super::login::{Login, token_url};
use super::manifest;
use crate::image::stream::wrap_error;

const USER_AGENT: &str = concat!("snapblk/", env!("CARGO_PKG_VERSION"));
/// The kinds of manifest that we read. The last entry admits the rest, such as a token's JSON.
const ACCEPTED_TYPES: [&str; 5] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "*/*;q=0.1",
];
const MAX_REDIRECTS: usize = 10;
const MAX_TOKEN_BYTES: usize = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may stay silent.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The waits between the attempts at one request.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// How long one request waits in all, where the registry says how long to wait.
const MAX_ASKED_WAIT: Duration = Duration::from_secs(120);
/// How often one download may break and be resumed.
const MAX_RESUMES: u32 = 5;

pub struct Registry {
    reference: Reference,
    repository_url: String,
    /// Those that the command has found. Without them, they are looked up at each login.
    credentials: Option<Credentials>,
    client: Client,
    runtime: Runtime,
    /// This is `None` until the registry asks for a login. It is replaced when its token expires.
    login: Mutex<Option<Arc<Login>>>,
}

impl Registry {
    pub fn new(reference: &str, credentials: Option<&RegistryCredentials>) -> Result<Self> {
        let reference: Reference = reference.parse().map_err(|error| {
            Code::Usage.error(format!(
                "{error}; write docker://[HOST/]NAME[:TAG][@DIGEST], in lower case"
            ))
        })?;
        let host = reference.resolve_registry();
        let scheme = if is_loopback(host) { "http" } else { "https" };
        let client = new_client(host)?;
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()?;

        Ok(Self {
            repository_url: format!("{scheme}://{host}/v2/{}", reference.repository()),
            credentials: credentials.and_then(|found| found.for_registry(reference.registry())),
            reference,
            client,
            runtime,
            login: Mutex::default(),
        })
    }

    /// Reads the index or the manifest that the reference names.
    pub fn read_named_manifest(&self) -> Result<Vec<u8>> {
        let reference = &self.reference;
        let pinned_digest = reference.digest().map(Digest::parse).transpose()?;
        let name = reference.digest().or(reference.tag()).unwrap_or("latest");

        let Some(download) = self.download(format!("manifests/{name}"))? else {
            return Err(Code::NotFound.error(format!(
                "{} has no image {} at {name}; check the name and the tag",
                reference.registry(),
                reference.repository()
            )));
        };
        let digest = pinned_digest.or(claimed_digest(&download.response));
        manifest::read_checked(download, digest.as_ref()).context(|| "its manifest")
    }

    /// Opens something that a manifest or an index names, and that must therefore exist.
    fn open_part(&self, path: String) -> Result<Blob<'_>> {
        match self.download(path)? {
            Some(download) => Ok(Box::new(download)),
            None => Err(damaged("the registry does not have it")),
        }
    }

    fn download(&self, path: String) -> Result<Option<Download<'_>>> {
        let Some(response) = self.get(&path, 0)? else {
            return Ok(None);
        };
        Ok(Some(Download {
            registry: self,
            path,
            response,
            unread: Bytes::new(),
            received_bytes: 0,
            resumes: 0,
        }))
    }

    /// Asks for what is at `path`, from `offset` on, and logs in if it is refused. Returns `None`
    /// if there is nothing at that path.
    fn get(&self, path: &str, offset: u64) -> Result<Option<Response>> {
        let url = Url::parse(&format!("{}/{path}", self.repository_url))
            .map_err(|error| cannot_reach(self.reference.registry(), &error))?;

        let last_login = self.login.lock().expect("no holder panics").clone();
        let mut response = self.send_with_retries(&url, last_login.as_deref(), offset)?;
        if is_refusal_by(&url, &response) {
            let registry = self.reference.registry();
            let credentials = self.credentials.clone();
            let credentials = credentials.unwrap_or_else(|| Credentials::find(registry));
            let login = Login::new(registry, credentials);
            let login = Arc::new(self.log_in(login, &response)?);
            *self.login.lock().expect("no holder panics") = Some(Arc::clone(&login));

            response = self.send_with_retries(&url, Some(&login), offset)?;
            if is_refusal_by(&url, &response) {
                return Err(login.refused());
            }
        }
        if is_refusal(&response) {
            response = self.ask_other_host_again(&response, offset)?;
        }

        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        Ok(Some(response))
    }

    /// Repeats a request that the registry has redirected, with a token for anonymous readers. Only the registry may
    /// say where its password goes.
    fn ask_other_host_again(&self, refusal: &Response, offset: u64) -> Result<Response> {
        let url = refusal.url();
        let login = Login::anonymous(url.host_str().unwrap_or_default());
        if let Ok(login) = self.log_in(login, refusal) {
            let response = self.send_with_retries(url, Some(&login), offset)?;
            if !is_refusal(&response) {
                return Ok(response);
            }
        }
        Err(Code::Unavailable.error(format!(
            "{} redirects to a host that answers {}; try again later",
            self.reference.registry(),
            refusal.status()
        )))
    }

    /// Gets a token for a login, if the refusal asks for one.
    fn log_in(&self, login: Login, refusal: &Response) -> Result<Login> {
        let Some(token_url) = token_url(refusal, self.reference.repository()) else {
            return Ok(login);
        };
        let mut response = self.send_with_retries(&token_url, Some(&login), 0)?;
        if !response.status().is_success() {
            return Err(login.refused());
        }

        let mut answer = Vec::new();
        while answer.len() <= MAX_TOKEN_BYTES
            && let Some(chunk) = self.next_chunk(&mut response)?
        {
            answer.extend(chunk);
        }
        login.with_token(&answer)
    }

    /// Tries until the answer is a success, a refusal, or that there is nothing at `url`.
    fn send_with_retries(&self, url: &Url, login: Option<&Login>, offset: u64) -> Result<Response> {
        let mut delays = RETRY_DELAYS.into_iter();
        let mut wait_left = MAX_ASKED_WAIT;
        loop {
            let sending = self.follow_redirects(url, login, offset);
            let sent = self.runtime.block_on(sending);
            if let Ok(response) = &sent
                && let Some(wait) = asked_wait(response)
            {
                wait_left = wait_left
                    .checked_sub(wait)
                    .ok_or_else(|| self.too_busy(wait))?;
                std::thread::sleep(wait);
                continue;
            }

            // Only the last attempt's failure is reported.
            match (self.check_answer(sent), delays.next()) {
                (Err(_), Some(delay)) => std::thread::sleep(delay),
                (result, _) => return result,
            }
        }
    }

    fn too_busy(&self, wait: Duration) -> Error {
        Code::Unavailable.error(format!(
            "{} limits its requests; log in, or try again in {}",
            self.reference.registry(),
            humantime::format_duration(wait)
        ))
    }

    fn check_answer(&self, sent: reqwest::Result<Response>) -> Result<Response> {
        let response = sent.map_err(|error| self.network_error(error))?;
        match response.status() {
            StatusCode::OK
            | StatusCode::PARTIAL_CONTENT
            | StatusCode::UNAUTHORIZED
            | StatusCode::FORBIDDEN
            | StatusCode::NOT_FOUND => Ok(response),
            status => Err(Code::Unavailable.error(format!(
                "{} answers {status}; try again later",
                self.reference.registry()
            ))),
        }
    }

    /// Sends a request and follows its redirects. Only the host of `first_url` sees the login.
    async fn follow_redirects(
        &self,
        first_url: &Url,
        login: Option<&Login>,
        offset: u64,
    ) -> reqwest::Result<Response> {
        let mut url = first_url.clone();
        let mut redirects = 0;
        loop {
            let is_first_host = url.origin() == first_url.origin();
            let mut request = self.client.get(url);
            request = request.header(ACCEPT, ACCEPTED_TYPES.join(", "));
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            if is_first_host && let Some(login) = login {
                request = login.authorize(request);
            }

            let response = request.send().await?;
            match redirect_target(&response) {
                Some(target) if redirects < MAX_REDIRECTS => url = target,
                _ => return Ok(response),
            }
            redirects += 1;
        }
    }

    /// The next part of a body, or `None` at its end.
    fn next_chunk(&self, response: &mut Response) -> Result<Option<Bytes>> {
        let chunk = self.runtime.block_on(response.chunk());
        chunk.map_err(|error| self.network_error(error))
    }

    fn network_error(&self, error: reqwest::Error) -> Error {
        // The URL of a redirect may be signed, and so it is kept out of messages.
        cannot_reach(self.reference.registry(), &error.without_url())
    }
}

impl Blobs for Registry {
    fn open_blob(&self, digest: &Digest) -> Result<Blob<'_>> {
        self.open_part(format!("blobs/{digest}"))
    }

    fn open_manifest(&self, digest: &Digest) -> Result<Blob<'_>> {
        self.open_part(format!("manifests/{digest}"))
    }
}

/// The body of an answer. If the connection breaks, it asks again for the rest.
struct Download<'a> {
    registry: &'a Registry,
    path: String,
    response: Response,
    /// What has been received and not yet read.
    unread: Bytes,
    received_bytes: u64,
    resumes: u32,
}

impl Download<'_> {
    fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.registry.next_chunk(&mut self.response) {
                Ok(chunk) => return Ok(chunk),
                Err(cause) => self.resume(cause)?,
            }
        }
    }

    /// Asks for the rest of the body. If that is not to be had, fails with the cause of the break.
    fn resume(&mut self, cause: Error) -> Result<()> {
        self.resumes += 1;
        if self.resumes > MAX_RESUMES {
            return Err(cause);
        }
        let Some(response) = self.registry.get(&self.path, self.received_bytes)? else {
            return Err(cause);
        };
        // A server that ignores the range starts again from the beginning.
        if self.received_bytes > 0 && response.status() != StatusCode::PARTIAL_CONTENT {
            return Err(cause);
        }
        self.response = response;
        Ok(())
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(chunk) = self.next_chunk().map_err(wrap_error)? else {
                return Ok(0);
            };
            self.received_bytes += chunk.len() as u64;
            self.unread = chunk;
        }

        let count = buffer.len().min(self.unread.len());
        let part = self.unread.split_to(count);
        buffer[..count].copy_from_slice(&part);
        Ok(count)
    }
}

fn new_client(host: &str) -> Result<Client> {
    let mut builder = Client::builder()
        .user_agent(USER_AGENT)
        // We follow redirects ourselves, because reqwest sends the login again from the second
        // hop at another host.
        .redirect(Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT);
    if is_loopback(host) {
        builder = builder.no_proxy();
    } else {
        builder = builder.https_only(true);
    }
    builder.build().map_err(|error| cannot_reach(host, &error))
}

/// Whether `HOST[:PORT]` is this machine, which we speak to in plain HTTP.
fn is_loopback(registry: &str) -> bool {
    let (host, _port) = registry.split_once(':').unwrap_or((registry, ""));
    match host.parse::<Ipv4Addr>() {
        Ok(address) => address.is_loopback(),
        Err(_) => host == "localhost",
    }
}

fn is_refusal(response: &Response) -> bool {
    matches!(
        response.status(),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN
    )
}

/// Whether the host of `url` has refused, and not one that it has redirected to.
fn is_refusal_by(url: &Url, response: &Response) -> bool {
    is_refusal(response) && response.url().origin() == url.origin()
}

/// How long a busy registry asks us to wait, if it gives that in seconds.
fn asked_wait(response: &Response) -> Option<Duration> {
    let is_busy = matches!(
        response.status(),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
    );
    let header = response.headers().get(RETRY_AFTER).filter(|_| is_busy)?;
    let seconds: u64 = header.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds.max(1)))
}

fn redirect_target(response: &Response) -> Option<Url> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    response.url().join(location).ok()
}

/// The digest that the registry says a manifest has.
fn claimed_digest(response: &Response) -> Option<Digest> {
    let header = response.headers().get("docker-content-digest")?;
    Digest::parse(header.to_str().ok()?).ok()
}

fn cannot_reach(registry: &str, error: &dyn std::error::Error) -> Error {
    // Of an HTTP client's chain of errors, only the innermost says what went wrong.
    let mut cause = error;
    while let Some(inner) = cause.source() {
        cause = inner;
    }
    Code::Unavailable.error(format!(
        "cannot reach {registry}: {cause}; check its address, and the network"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_spoken_to_without_tls() {
        assert!(
            ["localhost", "localhost:5000", "127.0.0.1:5000", "127.9.9.9"]
                .into_iter()
                .all(is_loopback)
        );
        assert!(
            !["localhost.example", "127.0.0.1.example:80", "192.0.2.1"]
                .into_iter()
                .any(is_loopback)
        );
    }
}
