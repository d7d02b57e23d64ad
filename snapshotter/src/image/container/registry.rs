//! Images in a registry.

use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, StatusCode, Url};
use snapblk_cache::{Code, Context, Error, Result};
use tokio::runtime::Runtime;

use super::digest::{Digest, damaged};
use super::login::{Login, token_url};
use super::{Blobs, manifest};
use crate::image::stream::carried;

const USER_AGENT: &str = concat!("snapblk/", env!("CARGO_PKG_VERSION"));
/// The manifests that we read, and at the end, anything else: a token is plain JSON.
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
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// The waits between the attempts at one request.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// How often one download may break and be taken up again.
const MAX_RESUMES: u32 = 5;

pub struct Registry {
    reference: Reference,
    /// Of the repository.
    url: String,
    client: Client,
    runtime: Runtime,
    /// Made only once the registry asks for one, and again when its token has expired.
    login: Mutex<Option<Arc<Login>>>,
}

impl Registry {
    pub fn new(reference: &str) -> Result<Self> {
        let reference: Reference = reference.parse().map_err(|error| {
            Code::Usage.error(format!(
                "{error}; write docker://[HOST/]NAME[:TAG][@DIGEST], in lower case"
            ))
        })?;
        let host = reference.resolve_registry();
        let client = Client::builder()
            .user_agent(USER_AGENT)
            // Its own way sends the login on, from the second hop at another host.
            .redirect(Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(SILENCE_TIMEOUT);
        let (scheme, client) = if is_loopback(host) {
            ("http", client.no_proxy())
        } else {
            ("https", client.https_only(true))
        };
        Ok(Self {
            url: format!("{scheme}://{host}/v2/{}", reference.repository()),
            client: client.build().map_err(|error| unreachable(host, &error))?,
            runtime: tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()?,
            login: Mutex::default(),
            reference,
        })
    }

    /// The index or the manifest that the reference names.
    pub fn named_manifest(&self) -> Result<Vec<u8>> {
        let pinned = self
            .reference
            .digest()
            .map(|digest| Digest::try_from(digest.to_owned()))
            .transpose()?;
        let name = self
            .reference
            .digest()
            .or(self.reference.tag())
            .unwrap_or("latest");
        let download = self.download(format!("manifests/{name}"))?.ok_or_else(|| {
            let (registry, repository) = (self.reference.registry(), self.reference.repository());
            Code::NotFound.error(format!(
                "{registry} has no image {repository} at {name}; check the name and the tag"
            ))
        })?;
        let header = download.response.headers().get("docker-content-digest");
        let claimed =
            header.and_then(|value| Digest::try_from(value.to_str().ok()?.to_owned()).ok());
        let checked = |bytes: Vec<u8>| match pinned.or(claimed) {
            Some(digest) => digest.check(&Digest::of(&bytes)).map(|()| bytes),
            None => Ok(bytes),
        };
        manifest::read(download)
            .and_then(checked)
            .context(|| "its manifest")
    }

    fn part(&self, path: String) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(
            self.download(path)?
                .ok_or_else(|| damaged("the registry does not have it"))?,
        ))
    }

    fn download(&self, path: String) -> Result<Option<Download<'_>>> {
        let Some(response) = self.get(&path, 0)? else {
            return Ok(None);
        };
        Ok(Some(Download {
            registry: self,
            path,
            response,
            chunk: Bytes::new(),
            received_bytes: 0,
            resumes: 0,
        }))
    }

    /// Asks for what is at `path`, from `offset` on. `None` if there is nothing.
    fn get(&self, path: &str, offset: u64) -> Result<Option<Response>> {
        let url = Url::parse(&format!("{}/{path}", self.url))
            .map_err(|error| self.unreachable(&error))?;
        let (mut login, mut is_fresh) =
            (self.login.lock().expect("no holder panics").clone(), false);
        loop {
            let response = self.ask(&url, login.as_deref(), offset)?;
            match (response.status(), &login) {
                (StatusCode::NOT_FOUND, _) => return Ok(None),
                (status, _) if status.is_success() => return Ok(Some(response)),
                (_, Some(login)) if is_fresh => return Err(login.refused()),
                // Only the registry may say where its password goes, and not a host that it has redirected to.
                _ if response.url().origin() != url.origin() => {
                    let (host, status) = (self.reference.registry(), response.status());
                    return Err(Code::Unavailable.error(format!(
                        "{host} redirects to a host that answers {status}; try again later"
                    )));
                }
                _ => (login, is_fresh) = (Some(Arc::new(self.log_in(&response)?)), true),
            }
            self.login
                .lock()
                .expect("no holder panics")
                .clone_from(&login);
        }
    }

    fn log_in(&self, refusal: &Response) -> Result<Login> {
        let login = Login::new(self.reference.registry());
        let Some(url) = token_url(refusal, self.reference.repository()) else {
            return Ok(login);
        };
        let (mut response, mut answer) = (self.ask(&url, Some(&login), 0)?, Vec::new());
        while response.status().is_success()
            && answer.len() <= MAX_TOKEN_BYTES
            && let Some(chunk) = self
                .runtime
                .block_on(response.chunk())
                .map_err(|error| self.unreachable(&error.without_url()))?
        {
            answer.extend(chunk);
        }
        login.with_token(&answer)
    }

    /// Tries until the answer is a success, a refusal, or that there is nothing.
    fn ask(&self, url: &Url, login: Option<&Login>, offset: u64) -> Result<Response> {
        let (host, mut pauses) = (self.reference.registry(), PAUSES.iter());
        loop {
            let failure = match self.runtime.block_on(self.follow(url, login, offset)) {
                // A redirect's URL may be signed, and so is kept out of messages.
                Err(error) => self.unreachable(&error.without_url()),
                Ok(response) => match response.status().as_u16() {
                    200 | 206 | 401 | 403 | 404 => return Ok(response),
                    _ => Code::Unavailable.error(format!(
                        "{host} answers {}; try again later",
                        response.status()
                    )),
                },
            };
            std::thread::sleep(*pauses.next().ok_or(failure)?);
        }
    }

    /// Follows redirects, and shows the login only to the host that was asked first.
    async fn follow(
        &self,
        first: &Url,
        login: Option<&Login>,
        offset: u64,
    ) -> reqwest::Result<Response> {
        let (mut url, mut redirects) = (first.clone(), 0..MAX_REDIRECTS);
        loop {
            let login = login.filter(|_| url.origin() == first.origin());
            let request = self
                .client
                .get(url)
                .header(ACCEPT, ACCEPTED_TYPES.join(", "));
            let request = if offset > 0 {
                request.header(RANGE, format!("bytes={offset}-"))
            } else {
                request
            };
            let response = login
                .into_iter()
                .fold(request, |request, login| login.sign(request))
                .send()
                .await?;
            let location = response
                .headers()
                .get(LOCATION)
                .filter(|_| response.status().is_redirection());
            match location.and_then(|location| response.url().join(location.to_str().ok()?).ok()) {
                Some(next) if redirects.next().is_some() => url = next,
                _ => return Ok(response),
            }
        }
    }

    fn unreachable(&self, error: &dyn std::error::Error) -> Error {
        unreachable(self.reference.registry(), error)
    }
}

impl Blobs for Registry {
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.part(format!("blobs/{digest}"))
    }

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.part(format!("manifests/{digest}"))
    }
}

/// A body that is taken up again where it breaks.
struct Download<'a> {
    registry: &'a Registry,
    path: String,
    response: Response,
    /// Received, and not yet read.
    chunk: Bytes,
    received_bytes: u64,
    resumes: u32,
}

impl Download<'_> {
    fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            let broken = match self.registry.runtime.block_on(self.response.chunk()) {
                Ok(chunk) => return Ok(chunk),
                Err(error) => self.registry.unreachable(&error.without_url()),
            };
            self.resumes += 1;
            if self.resumes > MAX_RESUMES {
                return Err(broken);
            }
            let goes_on = |rest: &Response| {
                self.received_bytes == 0 || rest.status() == StatusCode::PARTIAL_CONTENT
            };
            self.response = self
                .registry
                .get(&self.path, self.received_bytes)?
                .filter(goes_on)
                .ok_or(broken)?;
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.next_chunk().map_err(carried)? else {
                return Ok(0);
            };
            self.received_bytes += chunk.len() as u64;
            self.chunk = chunk;
        }
        (&self.chunk.split_to(buffer.len().min(self.chunk.len()))[..]).read(buffer)
    }
}

/// Whether `HOST[:PORT]` is this machine, which is spoken to in plain HTTP.
fn is_loopback(registry: &str) -> bool {
    let host = registry.split_once(':').map_or(registry, |(host, _)| host);
    host == "localhost"
        || host
            .parse::<Ipv4Addr>()
            .is_ok_and(|address| address.is_loopback())
}

/// The last of an HTTP client's causes is the one that says something.
fn unreachable(registry: &str, error: &dyn std::error::Error) -> Error {
    let cause = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error);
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
