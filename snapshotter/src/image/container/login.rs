//! Logging in to a registry, with the credentials that Docker has stored for it.

use docker_credential::{CredentialRetrievalError as Lookup, DockerCredential};
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{RequestBuilder, Response, Url};
use serde::Deserialize;
use snapblk_cache::{Code, Error};

use crate::image::node::quoted;

pub struct Login {
    /// A user and a password, or why there are none. Without them a public image can still be read.
    credentials: Result<(String, String), String>,
    token: Option<String>,
    registry: String,
}

impl Login {
    pub fn new(registry: &str) -> Self {
        Self {
            credentials: stored_credentials(registry),
            token: None,
            registry: registry.into(),
        }
    }

    /// Takes the token from the answer of a token service.
    pub fn with_token(self, answer: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Answer {
            token: Option<String>,
            access_token: Option<String>,
        }
        // A parser's message might hold the token.
        match serde_json::from_slice(answer)
            .ok()
            .and_then(|answer: Answer| answer.token.or(answer.access_token))
        {
            None => Err(self.refused()),
            token => Ok(Self { token, ..self }),
        }
    }

    pub fn sign(&self, request: RequestBuilder) -> RequestBuilder {
        match (&self.token, &self.credentials) {
            (Some(token), _) => request.bearer_auth(token),
            (None, Ok((user, password))) => request.basic_auth(user, Some(password)),
            (None, Err(_)) => request,
        }
    }

    /// The error for a registry that still turns us away.
    pub fn refused(&self) -> Error {
        let (registry, remedy) = (
            &self.registry,
            format!("run \"docker login {}\"", self.registry),
        );
        let account = match &self.credentials {
            Ok((user, _)) => format!("as {}", quoted(user)),
            Err(why) => format!("without credentials ({why})"),
        };
        match self.token {
            // Such registries answer alike for an image that is missing and for one that is private.
            Some(_) => Code::NotFound.error(format!(
                "{registry} has no such image that can be read {account}; check the name, or {remedy}"
            )),
            None => Code::Unavailable.error(format!("the login to {registry} failed {account}; {remedy}")),
        }
    }
}

/// Where a refusal says to get a token for pulling from `repository`, if the registry works with tokens.
pub fn token_url(refusal: &Response, repository: &str) -> Option<Url> {
    let headers = refusal
        .headers()
        .get_all(WWW_AUTHENTICATE)
        .iter()
        .filter_map(|header| header.to_str().ok());
    let ChallengeRef { params, .. } = headers
        .flat_map(|header| ChallengeParser::new(header).flatten())
        .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
    let value = |key| {
        Some(
            params
                .iter()
                .find(|param| param.0.eq_ignore_ascii_case(key))?
                .1
                .to_unescaped(),
        )
    };
    let query = [
        ("scope", Some(format!("repository:{repository}:pull"))),
        ("service", value("service")),
    ];
    Url::parse_with_params(
        &value("realm")?,
        query
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?))),
    )
    .ok()
}

/// A user and a password, or why there are none.
fn stored_credentials(registry: &str) -> Result<(String, String), String> {
    let key = if registry == "docker.io" {
        "https://index.docker.io/v1/"
    } else {
        registry
    };
    Err(match docker_credential::get_credential(key) {
        Ok(DockerCredential::UsernamePassword(user, password)) => return Ok((user, password)),
        Ok(DockerCredential::IdentityToken(_)) => {
            "Docker has an identity token, and snapblk needs a password".into()
        }
        Err(Lookup::NoCredentialConfigured) => "Docker has none for it".into(),
        Err(Lookup::ConfigNotFound | Lookup::ConfigReadError) => {
            "Docker's config.json is missing or unreadable".into()
        }
        Err(Lookup::HelperFailure {
            helper,
            stdout,
            stderr,
        }) => {
            format!("{helper} said {}", quoted((stdout + &stderr).trim()))
        }
        Err(error) => error.to_string(),
    })
}
