//! Images store what they have in common once: on the host, and in the store.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use snapblk_tests::host::{Host, files_in, list, number, text};
use snapblk_tests::{MIB, assert_same, noise};

use super::assert_nothing_is_left;
use super::images::{Layer, build};
use super::siblings::{BASE_BYTES, assert_exact, base, build_all, task};
use crate::exit::*;

/// Room for an image's own inodes, folders and tables.
const SLACK: usize = MIB / 2;
/// The smallest disk whose layout others share, so that reading all of it is quick.
const SIZE: &str = "--size 128M";

fn with_layout() -> Host {
    let host = Host::with_outside_store();
    build_all(&host);
    host
}

fn import(host: &Host, builder: &Host, tag: &str) -> Value {
    host.ok(&format!(
        "import oci:{}:{tag} {tag} {SIZE}",
        builder.path("layout").display()
    ))
}

/// How much of an import's data is its own.
fn own_bytes(imported: &Value) -> usize {
    number(&imported["data_bytes"]) - number(&imported["shared_bytes"])
}

fn uploaded_bytes(host: &Host, name: &str) -> usize {
    number(&host.ok(&format!("push {name}"))["uploaded_bytes"])
}

/// Deletes the blob of an image's bottom layer, so that an import fails if it asks for that.
fn delete_base_blob(host: &Host, tag: &str) {
    host.shell(&format!(
            "rm layout/blobs/sha256/$(skopeo inspect --raw oci:layout:{tag} | jq -r '.layers[0].digest[7:]')"
        ),
    );
}

/// Changes some bytes that lie within the files of the base layer, in its data file or in its object.
fn damage(path: &Path) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(b"damage", 5 * MIB as u64).unwrap();
}

fn listings(host: &Host) -> Vec<PathBuf> {
    files_in(host.path("store/imports"))
}

#[test]
fn a_sibling_costs_only_its_own_layer_and_reads_no_shared_blob() {
    let host = with_layout();
    let builder = with_layout();
    assert_eq!(import(&host, &host, "a")["shared_bytes"], 0);
    assert!(uploaded_bytes(&host, "a") > BASE_BYTES);

    delete_base_blob(&host, "b");
    assert!(own_bytes(&import(&host, &host, "b")) < MIB + SLACK);
    assert!(uploaded_bytes(&host, "b") < MIB + SLACK);
    assert!(number(&host.ok("du b")["exclusive_bytes"]) < MIB + SLACK);
    for tag in ["a", "b"] {
        assert_exact(&host, tag, &builder, tag);
    }
}

#[test]
fn an_image_has_the_same_layers_on_any_host_in_any_order_and_is_uploaded_once() {
    let host = with_layout();
    let other = host.neighbour();
    import(&host, &host, "a");
    let first = import(&host, &host, "b");
    let second = import(&other, &host, "b");
    assert_eq!(first["layers"], second["layers"]);

    host.ok("push b");
    assert_eq!(other.ok("push b --as again")["uploaded_layers"], 0);
    // The size of the disk changes only the top layer.
    let larger = host.ok("import oci:layout:b larger --size 20G");
    assert_eq!(list(&larger["layers"])[..2], list(&first["layers"])[..2]);
    assert_exact(&host, "larger", &host, "b");
}

/// Imports of this image by any later release must give these layers, or change the name of the layout.
#[test]
fn the_layout_stays_as_the_listings_in_stores_expect() {
    let host = Host::default();
    build(&host, "a", &[base(1, 0), task(0)], &[]);
    let imported = import(&host, &host, "a");
    let layers: Vec<&str> = list(&imported["layers"]).iter().map(text).collect();
    assert_eq!(
        layers,
        [
            "ffb46cd66d4e46d4d8ed3ba85c2eaafd",
            "3f3e19061bc5640a98d760455a3a0b8c",
            "75324ade41ccc5246c880243cf346f34"
        ]
    );
}

#[test]
fn another_host_takes_shared_layers_from_the_store_even_if_they_have_donors() {
    let host = with_layout();
    let builder = with_layout();
    for tag in ["a", "rebuilt"] {
        import(&host, &host, tag);
    }
    host.ok("push rebuilt");
    delete_base_blob(&host, "rebuilt");

    let other = host.neighbour();
    assert!(own_bytes(&import(&other, &host, "rebuilt")) < SLACK);
    assert_eq!(other.ok("push rebuilt --as again")["uploaded_layers"], 0);
    fs::rename(host.path("store"), host.path("gone")).unwrap();
    assert_exact(&other, "rebuilt", &builder, "rebuilt");
}

#[test]
fn a_rebuilt_patched_or_squashed_image_costs_what_has_changed() {
    let host = with_layout();
    import(&host, &host, "a");
    host.ok("push a");
    host.shell("umoci raw unpack --rootless --image layout:a tree; tar -C tree -cf squashed.tar .");
    build(
        &host,
        "squashed",
        &[fs::read(host.path("squashed.tar")).unwrap()],
        &[],
    );

    for (tag, changed_bytes) in [("rebuilt", 0), ("patched", MIB), ("squashed", 0)] {
        let own_bytes = own_bytes(&import(&host, &host, tag));
        assert!(
            (changed_bytes..changed_bytes + SLACK).contains(&own_bytes),
            "{tag}: {own_bytes}"
        );
        assert!(uploaded_bytes(&host, tag) < changed_bytes + SLACK);
        assert_exact(&host, tag, &host, tag);
    }
    assert!(own_bytes(&host.ok("import squashed.tar tar")) < SLACK);
    assert_exact(&host, "tar", &host, "squashed");
}

#[test]
fn a_guest_reads_through_references_and_sees_nothing_else_of_a_donor_or_a_deleted_file() {
    let host = with_layout();
    let private = noise(7, 64 << 10);
    build(
        &host,
        "first",
        &[Layer::new()
            .file("aaa", &private)
            .file("shared", noise(8, 2 * MIB))
            .bytes()],
        &[],
    );
    build(
        &host,
        "second",
        &[Layer::new().file("shared", noise(8, 2 * MIB)).bytes()],
        &[],
    );
    import(&host, &host, "first");
    assert!(own_bytes(&import(&host, &host, "second")) < SLACK);
    import(&host, &host, "a");
    host.ok("push second");

    let has = |image: &[u8], bytes: &[u8]| image.chunks(4096).any(|block| block == &bytes[..4096]);
    let image = host.export("second");
    assert!(has(&image, &noise(8, MIB)) && !has(&image, &private));
    assert!(!has(&host.export("a"), &noise(99, 5000)));

    for reader in [&host, &host.neighbour()] {
        reader.ok("create disk --from second");
        let server = reader.serve("disk");
        let mut client = server.connect();
        // The second pass reads through the mappings.
        assert!(client.holds(&image) && client.holds(&image));
    }
}

#[test]
fn removing_any_image_leaves_the_others_exact_and_removing_all_frees_everything() {
    let host = with_layout();
    let tags = ["a", "b", "rebuilt", "patched"];
    for tag in tags {
        import(&host, &host, tag);
        host.ok(&format!("push {tag}"));
    }
    for (index, removed) in tags.iter().enumerate() {
        host.ok(&format!("rm {removed}"));
        host.ok(&format!("rm {removed} --remote"));
        host.ok("gc --remote --grace 0s");
        let cold = host.neighbour();
        for tag in &tags[index + 1..] {
            host.ok(&format!("verify {tag}"));
            assert_exact(&host, tag, &host, tag);
            assert_exact(&cold, tag, &host, tag);
        }
    }
    assert!(files_in(host.root.join("layers")).is_empty());
    assert!(files_in(host.path("store/layers")).is_empty() && listings(&host).is_empty());
}

#[test]
fn merges_and_eviction_keep_the_donors_of_a_disk() {
    let host = with_layout();
    import(&host, &host, "a");
    let image_layers = import(&host, &host, "rebuilt")["layers"].take();
    let mut model = host.export("rebuilt");
    fs::create_dir(host.path("store")).unwrap();
    host.ok("create box --from rebuilt --persist --keep 1");
    host.ok("rm a rebuilt");
    for life in 1..=36 {
        let block = 20_000 + usize::from(life);
        host.write_block("box", block, life);
        model[block * 4096..][..4096].fill(life);
    }
    let layers = host.ok("inspect box")["layers"].take();
    assert!(list(&layers).starts_with(list(&image_layers)) && list(&layers).len() < 36);

    host.ok("gc --remote --grace 0s");
    host.ok("cache prune --max-bytes 0");
    assert_same(&host.export("box@latest"), &model);
}

#[test]
fn an_image_with_very_many_layers_fits_a_stack() {
    let host = Host::default();
    let layer = |number: usize| match number % 3 {
        0 => Layer::new()
            .file(format!("files/{number}"), number.to_string())
            .bytes(),
        1 => Layer::new().file("same", (number % 2).to_string()).bytes(),
        _ => Layer::new().file("files/.wh.3", "").bytes(),
    };
    build(&host, "deep", &Vec::from_iter((0..40).map(layer)), &[]);
    let imported = import(&host, &host, "deep");
    assert!(list(&imported["layers"]).len() <= 21);
    assert_exact(&host, "deep", &host, "deep");
    assert_eq!(
        host.ok(&format!("import oci:layout:deep again {SIZE}"))["layers"],
        imported["layers"]
    );
}

#[test]
fn an_import_that_does_not_share_neither_gives_nor_takes() {
    let host = with_layout();
    let private = host.ok("import oci:layout:a private --no-share");
    host.ok("push private");
    assert_eq!(list(&private["layers"]).len(), 1);
    assert!(listings(&host).is_empty());
    assert_eq!(import(&host, &host, "a")["shared_bytes"], 0);
    assert_eq!(
        host.ok("import oci:layout:a later --no-share")["shared_bytes"],
        0
    );
    assert_exact(&host, "private", &host, "a");
}

#[test]
fn deleted_files_do_not_keep_an_image_from_fitting_its_size() {
    let host = Host::default();
    let large = |seed| {
        Layer::new()
            .file("large", noise(seed, MIB).repeat(70))
            .bytes()
    };
    build(&host, "twice", &[large(1), large(2)], &[]);
    import(&host, &host, "twice");
    assert_exact(&host, "twice", &host, "twice");
    host.ok("rm twice");
    assert_nothing_is_left(&host);
}

#[test]
fn a_store_with_wrong_listings_or_objects_costs_only_the_sharing() {
    let host = with_layout();
    let imported = import(&host, &host, "a");
    host.ok("push a");
    let object_of = |position: usize| {
        files_in(
            host.path("store/layers")
                .join(text(&imported["layers"][position])),
        )
        .remove(0)
    };
    let assert_unshared = || {
        let other = host.neighbour();
        assert_eq!(import(&other, &host, "a")["shared_bytes"], 0);
        assert_exact(&other, "a", &host, "a");
        other
    };

    // A sound object of another layer lies under the bottom layer's ID.
    let sound = fs::read(object_of(0)).unwrap();
    fs::copy(object_of(1), object_of(0)).unwrap();
    let other = assert_unshared();
    let wrong = object_of(0);
    assert_eq!(other.ok("push a --as again")["uploaded_layers"], 1);
    assert_exact(&host.neighbour(), "again", &host, "a");

    fs::write(wrong, sound).unwrap();
    for listing in listings(&host) {
        let mut bytes = fs::read(&listing).unwrap();
        bytes[100] ^= 1;
        fs::write(listing, bytes).unwrap();
    }
    assert_unshared();
}

#[test]
fn a_layer_that_is_damaged_on_the_host_is_not_shared() {
    let host = with_layout();
    import(&host, &host, "a");
    import(&host, &host, "patched");
    // The store has the listing that leads to the layer, too.
    let other = host.neighbour();
    import(&other, &host, "a");
    other.ok("push a");
    damage(&host.layers("a")[0].join("data"));
    import(&host, &host, "rebuilt");
    assert_exact(&host, "rebuilt", &host, "rebuilt");

    host.fails("verify a", CORRUPT, "has changed");
    import(&host, &host, "b");
    assert_exact(&host, "b", &host, "b");
    host.ok("import oci:layout:patched again");
    assert_exact(&host, "again", &host, "patched");
    // Later siblings share the sound layer that took its place.
    assert!(own_bytes(&host.ok(&format!("import oci:layout:a later {SIZE}"))) < MIB + SLACK);
}

#[test]
fn a_bad_frame_in_the_store_or_a_lost_hash_does_not_end_the_sharing() {
    let host = with_layout();
    let base = import(&host, &host, "a")["layers"][0].take();
    host.ok("push a");
    damage(&files_in(host.path("store/layers").join(text(&base))).remove(0));

    let other = host.neighbour();
    assert_eq!(import(&other, &host, "a")["layers"][0], base);
    other.ok("push a --as again");
    assert_exact(&host.neighbour(), "again", &host, "a");

    fs::remove_file(other.layers("a")[0].join("hash")).unwrap();
    assert_eq!(import(&other, &host, "b")["layers"][0], base);
}

#[test]
fn frames_that_an_earlier_download_has_left_under_a_derived_id_are_not_believed() {
    let host = with_layout();
    let base = import(&host, &host, "a")["layers"][0].take();
    host.ok("push a");

    let other = host.neighbour();
    other.ok("create disk --from a");
    let server = other.serve("disk --prefetch none");
    server.connect().read(5 * MIB, MIB);
    server.stop();
    let folder = other.root.join("layers").join(text(&base));
    damage(&folder.join("data"));
    // A process that has the layer open keeps the removal from deleting it.
    let reader = fs::File::open(&folder).unwrap();
    reader.lock_shared().unwrap();
    other.ok("rm disk a");

    import(&other, &host, "b");
    assert_exact(&other, "b", &host, "b");
}

#[test]
fn a_layer_is_no_donor_for_files_that_only_look_the_same() {
    let host = Host::default();
    for (tag, middle) in [("first", 0), ("second", 1)] {
        let mut large = noise(1, 4 * MIB);
        large[2 * MIB] = middle;
        let layer = Layer::new()
            .file("large", large)
            .file("small", "the same")
            .bytes();
        build(&host, tag, &[layer], &[]);
        assert_eq!(import(&host, &host, tag)["shared_bytes"], 0);
    }
}

#[test]
fn a_manifest_without_a_donor_or_with_undeclared_references_is_corrupt() {
    let host = with_layout();
    import(&host, &host, "a");
    import(&host, &host, "rebuilt");
    host.ok("push rebuilt");
    let path = files_in(host.path("store/names")).remove(0);
    let sound: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(sound["requires"][0], "references");

    let mut without_donor = sound.clone();
    let disk = &mut without_donor["parts"]["disk"];
    disk["layers"].as_array_mut().unwrap().remove(0);
    for field in ["donors", "image", "inherited"] {
        disk["shared_layers"][field] = (number(&disk["shared_layers"][field]) - 1).into();
    }
    let mut undeclared = sound;
    undeclared["parts"]["disk"]["shared_layers"]["donors"] = Value::Null;

    for (manifest, cause) in [
        (without_donor, "not in its stack"),
        (undeclared, "references"),
    ] {
        fs::write(&path, manifest.to_string()).unwrap();
        for line in ["pull rebuilt", "create disk --from rebuilt"] {
            host.neighbour().fails(line, CORRUPT, cause);
        }
    }

    // It makes no difference that the host has every layer already.
    let other = host.neighbour();
    for tag in ["a", "rebuilt"] {
        other.ok(&format!(
            "import oci:{}:{tag} own-{tag} {SIZE}",
            host.path("layout").display()
        ));
    }
    for line in ["pull rebuilt", "create disk --from rebuilt"] {
        other.fails(line, CORRUPT, "references");
    }
}

#[test]
fn imports_that_run_at_once_end_up_with_one_base() {
    let host = with_layout();
    std::thread::scope(|scope| {
        for tag in ["a", "b"] {
            let host = &host;
            scope.spawn(move || import(host, host, tag));
        }
    });
    assert!(number(&host.ok("du")["total_bytes"]) < BASE_BYTES + 4 * MIB + 2 * SLACK);
    assert_exact(&host, "a", &host, "a");
    assert_exact(&host, "b", &host, "b");
}

#[test]
fn from_imports_a_local_image_once_and_again_when_it_has_changed() {
    let host = Host::default();
    build(
        &host,
        "app",
        &[Layer::new().file("hello", "one").bytes()],
        &[],
    );
    host.shell("skopeo --insecure-policy copy -q oci:layout:app docker-archive:saved.tar:app:1");
    let parent = |disk: &str, source: &str| {
        host.ok(&format!("create {disk} --from {source}"))["parent"].take()
    };

    let first = parent("one", "oci:layout:app");
    assert_eq!(parent("two", "oci:./layout:app"), first);
    assert_eq!(
        parent("three", "docker-archive:saved.tar"),
        parent("four", "docker-archive:saved.tar")
    );

    host.shell("umoci config --image layout:app --config.cmd=other");
    assert_ne!(parent("five", "oci:layout:app"), first);
    host.fails("create six --from oci:nowhere", NOT_FOUND, "nowhere");
}
