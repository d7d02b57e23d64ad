//! Logging in to a registry, with the credentials that Docker has stored for it.

use std::time::Duration;

use docker_credential::{CredentialRetrievalError as Lookup, DockerCredential};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use snapblk_cache::{Code, Error, Result};

use super::registry::{USER_AGENT, is_loopback, unreachable};
use crate::import::node::quoted;

const DEADLINE: Duration = Duration::from_secs(20);

pub struct Login {
    /// What requests carry.
    pub auth: RegistryAuth,
    /// Who we are to the registry, or why nobody.
    account: String,
    registry: String,
}

impl Login {
    /// Gets a token, if the registry works with tokens. Unusable credentials still allow a public image.
    pub async fn new(reference: &Reference) -> Result<Self> {
        let registry = reference.registry();
        let (auth, account) = match stored_credentials(registry) {
            Ok((user, password)) => {
                (RegistryAuth::Basic(user.clone(), password), format!("as {}", quoted(user)))
            }
            Err(why) => (RegistryAuth::Anonymous, format!("without credentials ({why})")),
        };
        let login = Self { auth, account, registry: registry.into() };
        let client = Client::try_from(config(registry)).map_err(|error| unreachable(registry, &error))?;
        let token =
            tokio::time::timeout(DEADLINE, client.auth(reference, &login.auth, RegistryOperation::Pull));
        match token.await.map_err(|error| unreachable(registry, &error))? {
            Ok(Some(token)) => Ok(Self { auth: RegistryAuth::Bearer(token), ..login }),
            Ok(None) => Ok(login),
            Err(OciDistributionError::AuthenticationFailure(_)) => Err(login.refused()),
            // Its message may hold the token.
            Err(OciDistributionError::RegistryTokenDecodeError(_)) => Err(login.refused()),
            Err(error) => Err(unreachable(registry, &error)),
        }
    }

    /// The error for a registry that still turns us away.
    pub fn refused(&self) -> Error {
        let Self { auth, account, registry } = self;
        let remedy = format!("run \"docker login {registry}\"");
        match auth {
            // Such registries answer alike for an image that is missing and for one that is private.
            RegistryAuth::Bearer(_) => Code::NotFound.error(format!(
                "{registry} has no such image that can be read {account}; check the name, or {remedy}"
            )),
            _ => Code::Unavailable.error(format!("the login to {registry} failed {account}; {remedy}")),
        }
    }
}

fn config(registry: &str) -> ClientConfig {
    let config = ClientConfig { user_agent: USER_AGENT, ..ClientConfig::default() };
    if !is_loopback(registry) {
        return config;
    }
    // The client takes exceptions only for a proxy that it is told of.
    let http_proxy = ["http_proxy", "HTTP_PROXY"].iter().find_map(|name| std::env::var(name).ok());
    let (http_proxy, no_proxy) =
        (http_proxy.filter(|url| !url.is_empty()), Some("localhost,127.0.0.0/8".into()));
    ClientConfig { protocol: ClientProtocol::Http, http_proxy, no_proxy, ..config }
}

/// A user and a password, or why there are none.
fn stored_credentials(registry: &str) -> std::result::Result<(String, String), String> {
    let key = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    Err(match docker_credential::get_credential(key) {
        Ok(DockerCredential::UsernamePassword(user, password)) => return Ok((user, password)),
        Ok(DockerCredential::IdentityToken(_)) => {
            "Docker has an identity token, and snapblk needs a password".into()
        }
        Err(Lookup::NoCredentialConfigured) => "Docker has none for it".into(),
        Err(Lookup::ConfigNotFound | Lookup::ConfigReadError) => {
            "Docker's config.json is missing or unreadable".into()
        }
        Err(Lookup::HelperFailure { helper, stdout, stderr }) => {
            format!("{helper} said {}", quoted((stdout + &stderr).trim()))
        }
        Err(error) => error.to_string(),
    })
}
