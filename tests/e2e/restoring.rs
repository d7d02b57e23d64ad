//! Promise 5: a pushed snapshot restores bit for bit on any host, or fails, naming the damaged object.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use snapblk_tests::host::{Host, files_in, list, number, text};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::*;

/// A host that has pushed `base`, the image, and the one object and the manifest that hold it.
fn pushed() -> (Host, Vec<u8>, PathBuf, PathBuf) {
    let (host, image) = (Host::default(), noise(1, 2 * MIB));
    host.import("base", &image);
    host.ok("push base");
    let [object, manifest] =
        ["store/layers", "store/names"].map(|folder| files_in(host.root.join(folder)).remove(0));
    (host, image, object, manifest)
}

#[test]
fn a_push_uploads_only_what_changed_and_a_pull_only_what_is_lacking() {
    let mut model = noise(1, 16 * MIB);
    let host = Host::with_disk(&model);
    let other = host.neighbour();
    host.ok("push base");
    other.ok("pull base");
    let server = host.serve("disk");
    let mut client = server.connect();
    for offset in (0..model.len()).step_by(2 * BLOCK) {
        model[offset..][..BLOCK].copy_from_slice(&noise(offset as u64 + 2, BLOCK));
        client.write(offset, &model[offset..][..BLOCK]);
    }
    let taken = host.ok("snapshot disk scattered --push");
    assert_eq!(
        (
            number(&taken["changed_bytes"]),
            number(&taken["push"]["uploaded_layers"])
        ),
        (8 * MIB, 1)
    );
    assert!(number(&taken["push"]["uploaded_bytes"]) <= 8 * MIB * 102 / 100 + 65536);
    assert_eq!(other.ok("pull scattered")["downloaded_layers"], 1);
    assert_same(&other.export("scattered"), &model);

    assert_eq!(host.ok("push scattered")["uploaded_bytes"], 0);
    assert_eq!(other.ok("pull scattered")["downloaded_bytes"], 0);
    assert_eq!(other.ok("push scattered --as copy")["uploaded_bytes"], 0);
    assert_eq!(
        host.ok("snapshot disk unchanged --push")["push"]["uploaded_layers"],
        0
    );
}

#[test]
fn overwriting_with_zeroes_makes_a_layer_without_payload_that_restores_as_zeroes() {
    let host = Host::default();
    host.ok("create disk --size 64M");
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &noise(1, 64 * MIB));
    host.ok("snapshot disk full --push");
    client.write(0, &vec![0; 64 * MIB]);
    let taken = host.ok("snapshot disk zeroed --push");
    assert_eq!(taken["changed_bytes"], 64 * MIB);
    assert!(number(&taken["push"]["uploaded_bytes"]) < 512);
    assert_same(&host.neighbour().export("zeroed"), &vec![0; 64 * MIB]);
}

#[test]
fn an_object_is_a_valid_zstd_stream_of_its_data_blocks() {
    let (_host, image, object, _) = pushed();
    let output = Command::new("zstd")
        .arg("-dc")
        .stdin(File::open(object).unwrap())
        .output()
        .unwrap();
    assert!(output.status.success());
    assert_same(&output.stdout, &image);
}

#[test]
fn a_missing_or_damaged_object_is_named_and_leaves_nothing_behind() {
    let (host, image, object, _) = pushed();
    let (whole, other) = (fs::read(&object).unwrap(), host.neighbour());
    let flipped = |at: usize| Some([&whole[..at], &[!whole[at]], &whole[at + 1..]].concat());
    for (damaged, cause) in [
        (flipped(MIB), "frame 3 does not match"),
        (flipped(whole.len() - 100), "index does not match"),
        (Some(whole[..whole.len() - 1].to_vec()), "truncated"),
        (None, "missing"),
    ] {
        damaged
            .map_or_else(
                || fs::remove_file(&object),
                |bytes| fs::write(&object, bytes),
            )
            .unwrap();
        let error = other.fails("pull base", CORRUPT, object.to_str().unwrap());
        assert!(
            error["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
        assert!(other.names("").is_empty() && files_in(other.root.join("layers")).is_empty());
    }
    // The host that still has the layer mends the store by pushing again.
    assert_eq!(host.ok("push base")["generation"], 2);
    assert_same(&other.export("base"), &image);
}

#[test]
fn a_manifest_that_is_damaged_newer_or_hostile_is_refused_by_name() {
    let (host, _, _, path) = pushed();
    let (good, other): (Value, _) = (
        serde_json::from_slice(&fs::read(&path).unwrap()).unwrap(),
        host.neighbour(),
    );
    let with_huge_index = |number: u32| {
        let (mut layer, id) = (
            good["parts"]["disk"]["layers"][0].clone(),
            format!("{number:032}"),
        );
        layer["key"] = text(&layer["key"]).replace(text(&layer["id"]), &id).into();
        (layer["id"], layer["index_bytes"]) = (id.into(), (500 << 20).into());
        layer
    };
    for (field, value, exit, cause) in [
        ("/version", json!(2), UNSUPPORTED, "version 2"),
        (
            "/requires",
            json!(["encryption"]),
            UNSUPPORTED,
            "\"encryption\"",
        ),
        ("/name", json!("another"), CORRUPT, "manifest of another@1"),
        ("/parts/disk/size_bytes", json!(u64::MAX), CORRUPT, "8 TiB"),
        ("/parts/disk/size_bytes", json!(512), CORRUPT, "larger disk"),
        (
            "/parts/disk/layers/0/key",
            json!("../../etc/passwd"),
            CORRUPT,
            "impossible key",
        ),
        (
            "/parts/disk/layers/0/index_bytes",
            json!(1u64 << 40),
            CORRUPT,
            "impossible key or index",
        ),
        (
            "/parts/disk/layers",
            Vec::from_iter((1..4).map(with_huge_index)).into(),
            CORRUPT,
            "more than 1 GiB",
        ),
        (
            "/parts/disk/layers/0/index_hash",
            json!("0".repeat(64)),
            CORRUPT,
            "not the one",
        ),
        ("/parts", json!(null), CORRUPT, "damaged"),
    ] {
        let mut manifest = good.clone();
        *manifest.pointer_mut(field).unwrap() = value;
        fs::write(&path, manifest.to_string()).unwrap();
        other.fails("pull base", exit, cause);
    }
}

#[test]
fn a_later_releases_manifest_hides_no_other_and_stops_gc_without_being_called_damaged() {
    let (host, _, _, path) = pushed();
    host.ok("push base --as other");
    let newer = fs::read_to_string(&path)
        .unwrap()
        .replace("\"requires\": []", "\"requires\": [\"encryption\"]");
    fs::write(&path, newer).unwrap();
    assert_eq!(host.names("--remote"), ["other@1"]);
    assert_eq!(host.ok("ls --remote")["unsupported"], json!(["base@1"]));
    assert!(
        !text(&host.fails("gc --remote", UNSUPPORTED, "upgrade snapblk")["message"])
            .contains("remove")
    );
}

#[test]
fn a_damaged_manifest_is_named_and_hides_no_other() {
    let (host, _, _, path) = pushed();
    host.ok("push base --as other");
    fs::write(&path, "{").unwrap();
    assert_eq!(host.names("--remote"), ["other@1"]);
    assert_eq!(host.ok("ls --remote")["damaged"], json!(["base@1"]));
}

#[test]
fn a_list_and_a_removal_may_be_longer_than_a_message() {
    const NAMES: usize = 70;
    let (host, _, _, path) = pushed();
    let mut manifest: serde_json::Value =
        serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["labels"] = json!({ "long": "x".repeat(250_000) });
    for number in 0..NAMES {
        let name = format!("long-{number}");
        let folder = host.root.join(format!("store/names/{name}@"));
        manifest["name"] = name.into();
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join(path.file_name().unwrap()), manifest.to_string()).unwrap();
    }
    assert_eq!(host.names("long- --remote").len(), NAMES);
    let removed = host.ok("rm --prefix long- --remote");
    assert_eq!(removed["removed"].as_array().unwrap().len(), NAMES);
}

#[test]
fn a_generation_is_that_of_the_chosen_store_and_latest_asks_it_in_every_command() {
    let (host, images) = (Host::default(), [noise(1, MIB), noise(2, MIB)]);
    for (store, image) in ["lab", "prod"].iter().zip(&images) {
        let maker = Host::default();
        maker.import("base", image);
        maker.ok(&format!("push base --store {}", host.path(store).display()));
    }
    host.ok("pull base --store lab");
    assert_same(&host.export("base@1"), &images[0]);
    host.fails(
        "inspect base@latest --store prod",
        NOT_FOUND,
        "\"base@1\", which is not on this host",
    );
    assert_same(&host.export("base@1 --store prod"), &images[1]);
    for command in ["inspect", "verify", "cache unpin", "push --as copy"] {
        let id = |store| host.ok(&format!("{command} base@latest --store {store}"))["id"].take();
        assert_ne!(id("lab"), id("prod"), "{command}");
    }
    assert_eq!(
        list(&host.ok("rm base@latest base@1 --store prod")["removed"]).len(),
        1
    );
    assert_same(&host.export("base@1"), &images[0]);

    let maker = host.neighbour();
    maker.import("base", &images[1]);
    maker.ok("push base");
    host.fails(
        "inspect base@latest",
        NOT_FOUND,
        "which is not on this host",
    );
}

#[test]
fn a_name_in_the_store_gets_a_new_generation_only_when_asked() {
    let (host, first, ..) = pushed();
    let (other, second) = (host.neighbour(), noise(2, MIB));
    other.import("base", &second);
    assert_eq!(
        other.fails("push base", EXISTS, "--as base")["existing"]["id"],
        host.ok("inspect base")["id"]
    );
    assert_eq!(other.ok("push base --as base")["generation"], 2);
    assert_eq!(other.ok("push base --as base")["generation"], 2);
    assert_eq!(host.ok("push base")["generation"], 1);
    assert_eq!(host.names("--remote"), ["base@1", "base@2"]);

    assert_same(&host.export("base@latest"), &second);
    assert_same(&host.export("base"), &first);
    let third = host.neighbour();
    assert_same(&third.export("base@1"), &first);
    assert_same(&third.export("base"), &first);
    third.ok("pull base");
    assert_same(&third.export("base"), &second);
    third.fails("pull base@3", NOT_FOUND, "base@3");
}

#[test]
fn a_cached_layer_that_is_truncated_or_lost_is_fetched_again_if_it_was_pushed() {
    let (host, image, ..) = pushed();
    host.ok("create disk --from base");
    let layer = host.layers("base").remove(0);
    let truncate = |layer: &std::path::Path| {
        File::options()
            .write(true)
            .open(layer.join("data"))
            .unwrap()
            .set_len(MIB as u64)
            .unwrap()
    };
    truncate(&layer);
    assert_same(&host.serve("disk").connect().read_all(), &image);
    host.wait_until_sealed("base");
    fs::remove_dir_all(&layer).unwrap();
    assert_same(&host.export("base"), &image);

    let unpushed = Host::with_disk(&image);
    truncate(&unpushed.layers("base")[0]);
    unpushed.fails("serve disk", CORRUPT, "truncated");
}
