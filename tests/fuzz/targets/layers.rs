//! Container images that share their lower layers, and the listings through which they do so.

#![no_main]

use std::fs::{self, File};
use std::path::Path;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use snapblk_cache::Code;
use snapblk_cache::host::process::path_for_others;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::format;
use snapblk_cache::model::id::LayerId;
use snapblk_fuzz::archive::memory_file;
use snapblk_fuzz::container::small_layers;
use snapblk_fuzz::{e2fsprogs, spoil, with_noise};
use snapblk_snapshotter::fuzzing::{Unpacked, import};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    run(&mut Unstructured::new(&with_noise(input))).expect("input that runs out reads as zeroes");
});

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let edit_count = input.int_in_range(0..=3)?;
    let edits = input.bytes((4 * edit_count).min(input.len()))?;
    let layers = small_layers(input)?;
    let lower_count = input.int_in_range(1..=layers.len())?;

    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let lower = write_image(&folder.path().join("lower"), &layers[..lower_count]);
    let whole = write_image(&folder.path().join("whole"), &layers);
    let root = Root::open(&folder.path().join("root")).unwrap();
    let lower_layers = match import(&root, &lower, "lower", &memory_file()) {
        Ok(layers) => layers,
        // ext4 cannot hold every tar.
        Err(error) if error.code == Code::Unsupported => return Ok(()),
        Err(error) => panic!("{error:?}"),
    };

    let image = memory_file();
    if !edits.is_empty() {
        for id in lower_layers {
            spoil_listings(&root, id, edits);
        }
        // A listing can describe other files than the image has. It can only not make the import panic.
        let _ = import(&root, &whole, "whole", &image);
        return Ok(());
    }

    let fresh_root = Root::open(&folder.path().join("fresh")).unwrap();
    let alone = import(&fresh_root, &whole, "whole", &memory_file()).ok();
    let shared = import(&root, &whole, "whole", &image).ok();
    assert_eq!(shared, alone, "an import is not repeatable");
    if shared.is_some() {
        e2fsprogs::check_consistency(&image);
        e2fsprogs::check_contents(&image, &Unpacked::from_layers(layers).unwrap().list());
    }
    Ok(())
}

/// Changes what lies inside the compression, so that its checksum holds.
fn spoil_listings(root: &Root, id: LayerId, edits: &[u8]) {
    let layer = Layer::open(root, id).unwrap();
    for key in layer.listing_keys().unwrap() {
        let stored = layer.read_listing(key).unwrap();
        let mut plain = zstd::decode_all(&stored[format::PREAMBLE_BYTES..]).unwrap();
        spoil(&mut plain, edits);
        let mut spoiled = format::LISTING.preamble().to_vec();
        spoiled.extend(zstd::bulk::compress(&plain, 1).unwrap());
        layer.write_listing(key, &spoiled).unwrap();
    }
}

/// Writes an OCI layout with one image, and returns the source that names it.
fn write_image(folder: &Path, layers: &[File]) -> String {
    fs::create_dir_all(folder.join("blobs/sha256")).unwrap();
    let add_layer = |layer| add_blob(folder, &fs::read(path_for_others(layer)).unwrap());
    let layers: Vec<Value> = layers.iter().map(add_layer).collect();
    let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" },
        "rootfs": { "diff_ids": Vec::from_iter(layers.iter().map(|layer| &layer["digest"])) },
    });
    let manifest =
        json!({ "config": add_blob(folder, config.to_string().as_bytes()), "layers": layers });
    let index = json!({ "manifests": [add_blob(folder, manifest.to_string().as_bytes())] });
    fs::write(folder.join("index.json"), index.to_string()).unwrap();
    format!("oci:{}", folder.display())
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
