//! Finds the credentials that Docker would use for a registry.

use std::path::PathBuf;
use std::{env, fmt, fs};

use docker_credential::{CredentialRetrievalError, DockerCredential};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::image::quote::quoted;

/// The name under which Docker stores the credentials for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Clone, Serialize, Deserialize)]
pub enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// A public image can be read all the same, so `why` is shown only if the registry refuses us.
    Missing {
        why: String,
    },
}

/// The credentials for one registry. A command finds them before it becomes a user who could not.
#[derive(Clone, Serialize, Deserialize)]
pub struct RegistryCredentials {
    key: String,
    credentials: Credentials,
}

impl RegistryCredentials {
    /// Finds them for the registry of `[HOST/]NAME[:TAG][@DIGEST]`. This may run a credential helper.
    pub fn for_reference(reference: &str) -> Self {
        // A full parser would bring regular expressions into `snapblk`, whose size is each guest's boot time.
        let registry = match reference.split_once('/') {
            Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
            _ => "docker.io",
        };
        Self {
            key: key_of(registry).into(),
            credentials: Credentials::find(registry),
        }
    }

    /// Returns `None` if they are another registry's.
    pub(super) fn for_registry(&self, registry: &str) -> Option<Credentials> {
        (self.key == key_of(registry)).then(|| self.credentials.clone())
    }
}

/// This leaves the password out.
impl fmt::Debug for RegistryCredentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the credentials for {}", self.key)
    }
}

impl Credentials {
    pub fn find(registry: &str) -> Self {
        let key = key_of(registry);
        let found = match in_environment(key) {
            Some(credential) => Ok(credential),
            None => in_config_file(key),
        };
        match found {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                Self::Password { user, password }
            }
            Ok(DockerCredential::IdentityToken(_)) => Self::Missing {
                why: "Docker has an identity token, and snapblk needs a password".into(),
            },
            Err(error) => Self::Missing {
                why: explain(error),
            },
        }
    }
}

fn key_of(registry: &str) -> &str {
    match registry {
        "docker.io" | "index.docker.io" => DOCKER_HUB_KEY,
        other => other,
    }
}

fn in_environment(key: &str) -> Option<DockerCredential> {
    let config: Value = serde_json::from_str(&env::var("DOCKER_AUTH_CONFIG").ok()?).ok()?;
    look_up(&json!({ "auths": config["auths"] }), key).ok()
}

/// Docker asks just one place, whereas `docker_credential` would try `auths` before `credsStore`.
fn in_config_file(key: &str) -> Result<DockerCredential, CredentialRetrievalError> {
    let config = read_config().ok_or(CredentialRetrievalError::ConfigReadError)?;
    // An empty name under `credHelpers` exempts a registry from `credsStore`.
    let own_helper = config["credHelpers"][key].as_str();
    match own_helper.or(config["credsStore"].as_str()) {
        None | Some("") => look_up(&json!({ "auths": config["auths"] }), key),
        Some(helper) => look_up(&json!({ "credsStore": helper }), key),
    }
}

fn look_up(config: &Value, key: &str) -> Result<DockerCredential, CredentialRetrievalError> {
    docker_credential::get_credential_from_reader(config.to_string().as_bytes(), key)
}

fn read_config() -> Option<Value> {
    let folder = match env::var_os("DOCKER_CONFIG") {
        Some(folder) if !folder.is_empty() => PathBuf::from(folder),
        _ => env::home_dir()?.join(".docker"),
    };
    serde_json::from_slice(&fs::read(folder.join("config.json")).ok()?).ok()
}

fn explain(error: CredentialRetrievalError) -> String {
    match error {
        CredentialRetrievalError::NoCredentialConfigured => "Docker has none for it".into(),
        CredentialRetrievalError::ConfigNotFound | CredentialRetrievalError::ConfigReadError => {
            "Docker's config.json is missing or unreadable".into()
        }
        CredentialRetrievalError::HelperFailure {
            helper,
            stdout,
            stderr,
        } => format!("{helper} said {}", quoted((stdout + &stderr).trim())),
        other => other.to_string(),
    }
}
