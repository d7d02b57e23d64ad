//! The container images that hosts import, which have layers and files in common.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use snapblk_tests::{MIB, noise};

/// `a` and `b` have the same base. That of `rebuilt` has other times, and lacks a file that fills whole frames.
pub const TAGS: [&str; 3] = ["a", "b", "rebuilt"];

/// The smallest disk whose layers can be shared.
pub const SIZE_BYTES: u64 = 128 << 20;

/// Writes an OCI layout that has all the images.
pub fn write_layout(folder: &Path) {
    fs::create_dir_all(folder.join("blobs/sha256")).unwrap();
    let shared = ("shared", noise(1, MIB));
    let base = tar(1, &[("extra", noise(2, MIB / 2)), shared.clone()]);
    let rebuilt_base = tar(2, &[shared]);
    let task = |seed| tar(1, &[("task", noise(seed, 100))]);
    let images = [
        [base.clone(), task(3)],
        [base, task(4)],
        [rebuilt_base, task(3)],
    ];

    let mut manifests = Vec::new();
    for (tag, layers) in TAGS.into_iter().zip(images) {
        let layers = layers.map(|layer| add_blob(folder, &layer));
        let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" },
        "rootfs": { "diff_ids": layers.each_ref().map(|layer| &layer["digest"]) },
        });
        let manifest =
            json!({ "config": add_blob(folder, config.to_string().as_bytes()), "layers": layers });
        let mut entry = add_blob(folder, manifest.to_string().as_bytes());
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
        manifests.push(entry);
    }
    fs::write(
        folder.join("index.json"),
        json!({ "manifests": manifests }).to_string(),
    )
    .unwrap();
}

fn tar(time: u64, files: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(time);
        builder.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Returns its descriptor.
fn add_blob(folder: &Path, bytes: &[u8]) -> Value {
    let hex: String = Sha256::digest(bytes)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    fs::write(folder.join("blobs/sha256").join(&hex), bytes).unwrap();
    json!({ "digest": format!("sha256:{hex}"), "size": bytes.len() })
}
