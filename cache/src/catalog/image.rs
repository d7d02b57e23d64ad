//! What a container image says about running it.

use serde::{Deserialize, Serialize};

/// The container image that a snapshot was imported from. Disks and later snapshots inherit it.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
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
    /// Its `USER`, which is empty if it has none. This is `None` if the first release wrote the record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Its `STOPSIGNAL`, as the image spells it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
}

/// The first release drops the fields that it does not know whenever it pushes or pulls a record. One
/// without them is still the same record, so they are not compared.
impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        let Self {
            source,
            digest,
            env,
            workdir,
            entrypoint,
            cmd,
            user: _,
            stop_signal: _,
        } = self;
        *source == other.source
            && *digest == other.digest
            && *env == other.env
            && *workdir == other.workdir
            && *entrypoint == other.entrypoint
            && *cmd == other.cmd
    }
}
