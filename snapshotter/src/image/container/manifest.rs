//! The JSON documents of an image, in OCI's form or Docker's, and the choice of a platform.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use snapblk_cache::catalog::Image;
use snapblk_cache::{Code, Error, Result};

use super::digest::{Digest, damaged};
use crate::image::node::quoted;
use crate::image::stream::unwrapped;

/// What registries accept for a manifest.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_CHOICES_SHOWN: usize = 32;
/// This host's, by the name that images use.
const ARCHITECTURE: &str = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"aarch64" => "arm64",
    _ => std::env::consts::ARCH,
};

/// An index, which has `manifests`, or a manifest, which has the rest.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

/// How one document names another, or a layer.
#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(PartialEq, Eq, Hash, Deserialize)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
pub struct Config {
    os: String,
    architecture: String,
    config: Option<Settings>,
    pub rootfs: Rootfs,
}

#[derive(Deserialize)]
pub struct Rootfs {
    /// The digest of each layer, decompressed.
    pub diff_ids: Option<Vec<Digest>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

/// The bytes of a document.
pub fn read(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source
        .take(MAX_DOCUMENT_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(unwrapped)?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        Err(damaged("it is longer than 4 MiB"))
    } else {
        Ok(bytes)
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        let why = quoted(error.to_string());
        Code::Corrupt.error(format!(
            "it is not that of a container image ({why}); name an image"
        ))
    })
}

/// The entry of an index that runs on this host. Of several variants, that is the most basic.
pub fn choose(entries: Vec<Descriptor>) -> Result<Descriptor> {
    let (fitting, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(Descriptor::could_run);
    let rank = |entry: &Descriptor| {
        (
            entry.platform.is_none(),
            entry
                .platform
                .as_ref()
                .and_then(|platform| platform.variant.clone()),
        )
    };
    let chosen = fitting.into_iter().min_by_key(rank);
    chosen.ok_or_else(|| wrong_platform(others.into_iter().filter_map(|entry| entry.platform)))
}

/// What there is to choose from, for a message.
pub fn choices(all: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let distinct: BTreeSet<_> = all
        .into_iter()
        .map(|choice| quoted(choice.as_ref()))
        .collect();
    let shown: Vec<_> = distinct.into_iter().take(MAX_CHOICES_SHOWN).collect();
    if shown.is_empty() {
        "none".into()
    } else {
        shown.join(", ")
    }
}

fn wrong_platform(offered: impl IntoIterator<Item = Platform>) -> Error {
    // Attestations pose as images for the platform "unknown".
    let real = offered
        .into_iter()
        .filter(|platform| platform.os != "unknown");
    let offered = choices(real.map(
        |Platform {
             os,
             architecture,
             variant,
         }| {
            [os, architecture]
                .into_iter()
                .chain(variant)
                .collect::<Vec<_>>()
                .join("/")
        },
    ));
    Code::NotFound.error(format!(
        "it has no image for this host's platform, linux/{ARCHITECTURE}; it offers {offered}; \
         build it with --platform linux/{ARCHITECTURE}"
    ))
}

impl Descriptor {
    pub fn could_run(&self) -> bool {
        self.platform.as_ref().is_none_or(Platform::is_ours)
    }
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }
}

impl Config {
    /// What the catalog keeps of an image that runs on this host.
    pub fn into_image(self, source: &str, digest: &Digest) -> Result<Image> {
        let platform = Platform {
            os: self.os,
            architecture: self.architecture,
            variant: None,
        };
        if !platform.is_ours() {
            return Err(wrong_platform([platform]));
        }
        let settings = self.config.unwrap_or_default();
        Ok(Image {
            source: source.into(),
            digest: digest.to_string(),
            env: settings.env.unwrap_or_default(),
            workdir: settings.working_dir.filter(|folder| !folder.is_empty()),
            entrypoint: settings.entrypoint.unwrap_or_default(),
            cmd: settings.cmd.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn image(settings: Value) -> Image {
        let config = json!({ "os": "linux", "architecture": ARCHITECTURE, "config": settings, "rootfs": {} });
        parse::<Config>(config.to_string().as_bytes())
            .unwrap()
            .into_image("oci:x", &Digest::of(b""))
            .unwrap()
    }

    #[test]
    fn the_record_has_what_the_configuration_says_about_running() {
        let bare = Image {
            source: "oci:x".into(),
            digest: Digest::of(b"").to_string(),
            ..Image::default()
        };
        assert_eq!(image(Value::Null), bare);
        assert_eq!(
            image(json!({ "Env": null, "WorkingDir": "", "Entrypoint": null })),
            bare
        );
        let (env, entrypoint, cmd) = (vec!["A=b".into()], vec!["sh".into()], vec!["-i".into()]);
        assert_eq!(
            image(json!({ "Env": env, "WorkingDir": "/w", "Entrypoint": entrypoint, "Cmd": cmd })),
            Image {
                env,
                workdir: Some("/w".into()),
                entrypoint,
                cmd,
                ..bare
            }
        );
    }

    #[test]
    fn the_most_basic_variant_of_our_platform_is_chosen() {
        let entry = |size, os, variant: Option<&str>| {
            let platform = json!({ "os": os, "architecture": ARCHITECTURE, "variant": variant });
            json!({ "digest": Digest::of(b"").to_string(), "size": size, "platform": platform })
        };
        let index = json!([
            entry(1, "windows", None),
            entry(2, "linux", Some("v3")),
            entry(3, "linux", None)
        ]);
        assert_eq!(
            choose(serde_json::from_value(index).unwrap()).unwrap().size,
            3
        );
    }

    #[test]
    fn a_digest_cannot_be_a_path_nor_a_document_endless() {
        assert!(
            parse::<Descriptor>(br#"{"digest": "sha256:../../../secret", "size": 1}"#).is_err()
        );
        assert_eq!(read(std::io::repeat(b' ')).unwrap_err().code, Code::Corrupt);
    }
}
