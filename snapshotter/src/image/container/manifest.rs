//! The JSON documents of an image, in OCI's form or Docker's.
//!
//! Platforms, digests and references come from `oci-spec`. Its types for whole
//! documents (as of 0.10) refuse some that we read. They take no `null` for a list of manifests,
//! layers or `diff_ids`, although that is how Go writes a list that was never filled. They also
//! fail on a missing or odd field that we have no use for, such as a descriptor's `mediaType` or a
//! configuration's `Labels`. So the structs here name only the fields that an import needs.

use std::collections::BTreeMap;
use std::io::Read;

use oci_spec::image::{ANNOTATION_REF_NAME, Arch, Os, Platform};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use snapblk_cache::catalog::Image;
use snapblk_cache::{Code, Result};

use super::digest::{Digest, damaged};
use super::platform;
use crate::image::quote::quoted;
use crate::image::stream::unwrap_error;

/// Registries accept manifests up to this length.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

/// Either an index, which has `manifests`, or a manifest, which has the other fields.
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
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

/// How well an index's entry suits this host, if it runs here at all. The best is the least.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fit {
    /// It is for our architecture, in its basic form.
    Basic,
    /// It is for a variant of our architecture, such as `v3`. Lower variants ask less of the CPU.
    Variant(String),
    /// It does not say what it is for.
    Unstated,
}

impl Descriptor {
    /// The tag of an entry in the index of an OCI layout.
    pub fn tag(&self) -> Option<&str> {
        let tag = self.annotations.as_ref()?.get(ANNOTATION_REF_NAME)?;
        Some(tag)
    }

    /// Returns `None` for an entry that is for another platform.
    pub fn fit(&self) -> Option<Fit> {
        let Some(platform) = &self.platform else {
            return Some(Fit::Unstated);
        };
        if !platform::is_ours(platform.os(), platform.architecture()) {
            return None;
        }
        match platform.variant() {
            Some(variant) => Some(Fit::Variant(variant.clone())),
            None => Some(Fit::Basic),
        }
    }
}

/// Chooses the entry of an index that suits this host best.
pub fn choose(entries: Vec<Descriptor>) -> Result<Descriptor> {
    let mut runnable = Vec::new();
    let mut other_platforms = Vec::new();
    for entry in entries {
        if entry.fit().is_some() {
            runnable.push(entry);
        } else {
            other_platforms.extend(entry.platform);
        }
    }
    let best = runnable.into_iter().min_by_key(Descriptor::fit);
    best.ok_or_else(|| platform::not_offered(other_platforms))
}

/// An image's configuration.
#[derive(Deserialize)]
pub struct Config {
    os: Os,
    architecture: Arch,
    config: Option<RunSettings>,
    rootfs: Rootfs,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RunSettings {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    user: Option<String>,
    stop_signal: Option<String>,
}

impl Config {
    /// The digest that each layer has once it is decompressed.
    pub fn diff_ids(&self) -> Vec<Digest> {
        self.rootfs.diff_ids.clone().unwrap_or_default()
    }

    /// What the catalog keeps of the image. Fails if the image is for another platform.
    pub fn into_image(self, source: &str, digest: &Digest) -> Result<Image> {
        if !platform::is_ours(&self.os, &self.architecture) {
            let mut offered = Platform::default();
            offered.set_os(self.os);
            offered.set_architecture(self.architecture);
            return Err(platform::not_offered([offered]));
        }

        let settings = self.config.unwrap_or_default();
        Ok(Image {
            source: source.into(),
            digest: digest.to_string(),
            env: settings.env.unwrap_or_default(),
            workdir: settings.working_dir.filter(|folder| !folder.is_empty()),
            entrypoint: settings.entrypoint.unwrap_or_default(),
            cmd: settings.cmd.unwrap_or_default(),
            user: Some(settings.user.unwrap_or_default()),
            stop_signal: settings.stop_signal.filter(|signal| !signal.is_empty()),
        })
    }
}

/// Reads the bytes of a document, up to the limit.
pub fn read(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut limited = source.take(MAX_DOCUMENT_BYTES + 1);
    limited.read_to_end(&mut bytes).map_err(unwrap_error)?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err(damaged("it is longer than 4 MiB"));
    }
    Ok(bytes)
}

/// Like [`read`], but also checks the bytes against their digest, if that is known.
pub fn read_checked(source: impl Read, digest: Option<&Digest>) -> Result<Vec<u8>> {
    let bytes = read(source)?;
    if let Some(digest) = digest {
        digest.check(&Digest::of(&bytes))?;
    }
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        let why = quoted(error.to_string());
        Code::Corrupt.error(format!(
            "it is not that of a container image ({why}); name an image"
        ))
    })
}

pub fn read_and_parse<T: DeserializeOwned>(source: impl Read) -> Result<T> {
    parse(&read(source)?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn image(settings: Value) -> Image {
        let config = json!({ "os": "linux", "architecture": Arch::default(), "config": settings, "rootfs": {} });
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
            let platform = json!({ "os": os, "architecture": Arch::default(), "variant": variant });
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
