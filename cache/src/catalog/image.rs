//! What a container image says about running it.

use serde::{Deserialize, Serialize};

/// The container image that a snapshot was imported from. Disks and later snapshots inherit it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// The source as `import` was given it, such as `docker://debian:12`.
    pub source: String,
    /// The digest of the image's manifest for this platform. If the source has no manifest, it is
    /// the digest of the image's configuration.
    pub digest: String,
    /// The environment, with each variable as `NAME=VALUE`.
    pub env: Vec<String>,
    /// The folder that commands start in.
    pub workdir: Option<String>,
    /// The entry point: the arguments that go before `cmd`.
    pub entrypoint: Vec<String>,
    /// The default command, or the entry point's default arguments.
    pub cmd: Vec<String>,
}
