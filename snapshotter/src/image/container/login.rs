//! Logs in to a registry with a password, or with none.
//!
//! A registry either takes the password with each request, or sends us to a token service, which
//! trades the password for a token. A token service also gives tokens for public images to those
//! who have no password.

use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{RequestBuilder, Response, Url};
use serde::Deserialize;
use snapblk_cache::{Code, Error, Result};

use super::credentials::Credentials;
use crate::image::quote::quoted;

pub struct Login {
    registry: String,
    credentials: Credentials,
    token: Option<String>,
}

/// The answer of a token service, which may use either name.
#[derive(Deserialize)]
struct TokenAnswer {
    token: Option<String>,
    access_token: Option<String>,
}

impl Login {
    pub fn new(registry: &str, credentials: Credentials) -> Self {
        Self {
            registry: registry.into(),
            credentials,
            token: None,
        }
    }

    /// A login that has no password to give away.
    pub fn anonymous(registry: &str) -> Self {
        Self {
            registry: registry.into(),
            credentials: Credentials::Missing {
                why: "the request was redirected there".into(),
            },
            token: None,
        }
    }

    /// Takes the token from the answer of a token service.
    pub fn with_token(mut self, answer: &[u8]) -> Result<Self> {
        // The parser's message is not shown, because it might quote the token.
        if let Ok(answer) = serde_json::from_slice::<TokenAnswer>(answer) {
            self.token = answer.token.or(answer.access_token);
        }
        if self.token.is_none() {
            return Err(self.refused());
        }
        Ok(self)
    }

    /// Adds the token to a request, or else the password, if there is one.
    pub fn authorize(&self, request: RequestBuilder) -> RequestBuilder {
        if let Some(token) = &self.token {
            return request.bearer_auth(token);
        }
        match &self.credentials {
            Credentials::Password { user, password } => request.basic_auth(user, Some(password)),
            Credentials::Missing { .. } => request,
        }
    }

    /// The error for a registry that refuses us even with this login.
    pub fn refused(&self) -> Error {
        let registry = &self.registry;
        let remedy = format!("run \"docker login {registry}\"");
        let account = match &self.credentials {
            Credentials::Password { user, .. } => format!("as {}", quoted(user)),
            Credentials::Missing { why } => format!("without credentials ({why})"),
        };

        if self.token.is_some() {
            // A registry with tokens answers alike for a missing image and for a private one.
            Code::NotFound.error(format!(
                "{registry} has no such image that can be read {account}; \
                 check the name, or {remedy}"
            ))
        } else {
            Code::Unavailable.error(format!(
                "the login to {registry} failed {account}; {remedy}"
            ))
        }
    }
}

/// The URL at which a refusal tells us to get a token for pulling from `repository`. Returns
/// `None` if the registry does not work with tokens.
pub fn token_url(refusal: &Response, repository: &str) -> Option<Url> {
    let challenge = bearer_challenge(refusal)?;
    // The challenge names the scope, since a proxy or a mirror may have the repository under another name.
    // We never ask for more than one pull.
    let scope = parameter(&challenge, "scope");
    let scope = scope.filter(|scope| scope.ends_with(":pull") && !scope.contains(' '));
    let scope = scope.unwrap_or_else(|| format!("repository:{repository}:pull"));
    let mut query = vec![("scope", scope)];
    if let Some(service) = parameter(&challenge, "service") {
        query.push(("service", service));
    }
    Url::parse_with_params(&parameter(&challenge, "realm")?, query).ok()
}

fn bearer_challenge(refusal: &Response) -> Option<ChallengeRef<'_>> {
    for header in refusal.headers().get_all(WWW_AUTHENTICATE) {
        let Ok(header) = header.to_str() else {
            continue;
        };
        for challenge in ChallengeParser::new(header).flatten() {
            if challenge.scheme.eq_ignore_ascii_case("bearer") {
                return Some(challenge);
            }
        }
    }
    None
}

fn parameter(challenge: &ChallengeRef<'_>, wanted: &str) -> Option<String> {
    let mut parameters = challenge.params.iter();
    let (_, value) = parameters.find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
    Some(value.to_unescaped())
}
