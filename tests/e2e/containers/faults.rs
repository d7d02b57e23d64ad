//! Bad input and bad networks: an error that says so, and nothing left behind.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc;

use rustix::process::Signal;
use serde_json::Value;
use snapblk_tests::host::{Host, text};
use snapblk_tests::process::{PATIENCE, Process, descendants, is_alive, signal, wait_until};
use snapblk_tests::proxy::{self, Message};
use snapblk_tests::{MIB, noise};
use tar::EntryType;

use super::images::{Layer, Registry, build};
use super::{assert_nothing_is_left, hello};
use crate::exit::*;

/// Builds the image `app` of two layers, and returns its manifest.
fn two_layers(host: &Host) -> Value {
    let layers = [
        Layer::new().file("noise", noise(1, MIB)).bytes(),
        Layer::new().file("hello", "hi").bytes(),
    ];
    build(host, "app", &layers, &[]);
    serde_json::from_str(&host.shell("skopeo inspect --raw oci:layout:app")).unwrap()
}

#[test]
fn a_damaged_part_of_an_image_is_named() {
    let (host, registry) = (Host::default(), Registry::start(false));
    let manifest = two_layers(&host);
    let source = registry.push(&host, "app", "--preserve-digests --digestfile digest");
    let manifest_digest = host.shell("cat digest");
    let (layer, config) = (
        text(&manifest["layers"][0]["digest"]),
        text(&manifest["config"]["digest"]),
    );
    // Byte 4 of gzip is a time, which only the digest covers.
    for (digest, at) in [
        (layer, 4),
        (layer, MIB / 2),
        (config, 15),
        (&manifest_digest, 100),
    ] {
        let hex = &digest["sha256:".len()..];
        let stored = format!(
            "data/docker/registry/v2/blobs/sha256/{}/{hex}/data",
            &hex[..2]
        );
        let places = [
            ("oci:layout", host.path("layout/blobs/sha256").join(hex)),
            (&source, registry.folder.path().join(stored)),
        ];
        // The registry reads manifests itself, and so would not serve this one.
        for (source, path) in &places[..if digest == manifest_digest { 1 } else { 2 }] {
            let sound = fs::read(path).unwrap();
            let mut changed = sound.clone();
            changed[at] ^= 1;
            for damaged in [&changed, &sound[..at], &[&sound[..], b" "].concat()] {
                fs::write(path, damaged).unwrap();
                host.fails(&format!("import {source} base"), CORRUPT, digest);
            }
            fs::write(path, sound).unwrap();
        }
    }
    host.shell("skopeo --insecure-policy copy -q oci:layout:app docker-archive:saved");
    let mut saved = fs::read(host.path("saved")).unwrap();
    saved[MIB / 2] ^= 1;
    fs::write(host.path("saved"), saved).unwrap();
    host.fails(
        "import docker-archive:saved base",
        CORRUPT,
        ".tar\": it is damaged: its digest is",
    );
    assert_nothing_is_left(&host);
}

#[test]
fn a_registry_that_stumbles_is_asked_again_and_one_that_lies_is_refused() {
    let (host, registry) = (Host::default(), Registry::start(false));
    two_layers(&host);
    registry.push(&host, "app", "");
    let requests = AtomicU32::new(0);
    let flaky = proxy::start(registry.address, move |request, forward| {
        let mut answer = forward(request);
        // Each answer keeps the length that it promised, so a long one breaks several times.
        answer.body.truncate(400_000);
        match requests.fetch_add(1, Relaxed) {
            0 => None,
            1 => Some(Message::error(503, "Busy")),
            _ => Some(answer),
        }
    });
    assert_eq!(
        hello(&host, &format!("docker://{flaky}/team/app:app")),
        "hi"
    );

    for (padding, cause) in [(1, "its digest is"), (5 * MIB, "longer than 4 MiB")] {
        let liar = proxy::start(registry.address, move |request, forward| {
            let mut answer = forward(request);
            answer.body.extend(vec![b' '; padding]);
            answer.set_header("content-length", None);
            Some(answer)
        });
        host.fails(
            &format!("import docker://{liar}/team/app:app base"),
            CORRUPT,
            cause,
        );
    }
    let silent = proxy::start(registry.address, |_, _| None);
    host.fails(
        &format!("import docker://{silent}/team/app:app base"),
        UNAVAILABLE,
        "cannot reach",
    );
    assert_nothing_is_left(&host);
}

#[test]
fn a_busy_registry_is_waited_for_unless_it_asks_for_too_long() {
    let (host, registry) = (Host::default(), Registry::start(false));
    two_layers(&host);
    registry.push(&host, "app", "");
    let busy_for = |seconds: u32| {
        let requests = AtomicU32::new(0);
        let address = proxy::start(registry.address, move |request, forward| {
            if requests.fetch_add(1, Relaxed) >= 3 {
                return Some(forward(request));
            }
            let mut answer = Message::error(429, "TOOMANYREQUESTS");
            answer.set_header("retry-after", Some(seconds.to_string()));
            Some(answer)
        });
        format!("docker://{address}/team/app:app")
    };
    let import = format!("import {} base", busy_for(3600));
    host.fails(&import, UNAVAILABLE, "try again in 1h");
    assert_eq!(hello(&host, &busy_for(1)), "hi");
}

#[test]
fn layers_are_fetched_side_by_side_and_a_kill_meanwhile_leaves_nothing() {
    let (host, registry) = (Host::default(), Registry::start(false));
    let config = text(&two_layers(&host)["config"]["digest"]).to_owned();
    registry.push(&host, "app", "");
    let (asked, layers) = mpsc::channel();
    let stalling = proxy::start(registry.address, move |request, forward| {
        if request.is("GET", "/blobs/") && !request.is("GET", &config) {
            let (release, released) = mpsc::channel::<()>();
            asked.send(release).ok()?;
            released.recv().ok();
        }
        Some(forward(request))
    });
    for kills_snapshotter in [false, true] {
        let mut import = Process::spawn(
            &mut host.command(&format!("import docker://{stalling}/team/app:app base")),
        );
        let held = [(); 2].map(|()| layers.recv_timeout(PATIENCE / 3).unwrap());
        let snapshotter = descendants(import.id())[0];
        import.signal(Signal::INT);
        import.wait();
        if kills_snapshotter {
            signal(snapshotter, Signal::KILL);
        }
        drop(held);
        wait_until("the snapshotter to exit", || !is_alive(snapshotter));
        assert_nothing_is_left(&host);
    }
}

#[test]
fn a_tar_that_is_cut_short_anywhere_is_refused() {
    let host = Host::default();
    let tar = Layer::new()
        .file("a", noise(1, 5000))
        .file("b", noise(2, 5000))
        .bytes();
    // In a PAX header, before its entry, in the data, between entries, and before the end marker.
    for length in [520, 1024, 3000, 6656, tar.len() - 1024] {
        fs::write(host.path("tar"), &tar[..length]).unwrap();
        host.fails("import tar base", CORRUPT, "cut short");
    }
    fs::write(
        host.path("tar"),
        Layer::new().file("a", noise(1, MIB)).bytes(),
    )
    .unwrap();
    for compressor in ["gzip", "zstd"] {
        host.shell(&format!("{compressor} <tar | head -c -2 >cut"));
        host.fails(
            "import cut base",
            CORRUPT,
            &format!("{compressor} stream is damaged or cut short"),
        );
    }
    assert_nothing_is_left(&host);
}

#[test]
fn what_ext4_or_the_size_cannot_hold_is_refused_by_name() {
    let host = Host::default();
    let mut many = Layer::new();
    for number in 0..33_000 {
        many.file(number.to_string(), "");
    }
    let large = Layer::new().file("a", noise(1, 5 * MIB)).bytes();
    let xattr = |bytes| {
        Layer::new()
            .pax(&[("SCHILY.xattr.user.a", &vec![1; bytes])])
            .file("heavy", "")
            .bytes()
    };
    let sparse = [("GNU.sparse.realsize", &b"10"[..])];
    for (tar, options, exit, cause) in [
        (
            large.clone(),
            "--size 8M",
            USAGE,
            "do not fit in --size 8388608",
        ),
        (large, "--size 512", USAGE, "do not fit"),
        (many.bytes(), "--size 64M", USAGE, "33002 files"),
        (
            xattr(5000),
            "",
            UNSUPPORTED,
            r#""heavy", which has more than 4 KiB"#,
        ),
        (xattr(2 * MIB), "", CORRUPT, "more than 1 MiB"),
        (
            Layer::new().file("n".repeat(256), "").bytes(),
            "",
            CORRUPT,
            "longer than 255 bytes",
        ),
        (
            Layer::new()
                .link(EntryType::Symlink, "s", "t".repeat(4096))
                .bytes(),
            "",
            CORRUPT,
            "4095",
        ),
        (
            Layer::new()
                .pax(&sparse)
                .file("s", format!("{:\0<600}", "1\n5\n6\n"))
                .bytes(),
            "",
            CORRUPT,
            "map",
        ),
    ] {
        fs::write(host.path("tar"), tar).unwrap();
        host.fails(&format!("import tar base {options}"), exit, cause);
    }
    assert_nothing_is_left(&host);
}

#[test]
fn no_entry_reaches_the_host() {
    let host = Host::default();
    fs::create_dir(host.path("outside")).unwrap();
    fs::write(host.path("outside/secret"), "secret").unwrap();
    let outside = host.path("outside").display().to_string();
    let mut layer = Layer::new();
    layer
        .file(format!("{outside}/absolute"), "")
        .file(format!("../../../../../../{outside}/dots"), "");
    layer
        .link(EntryType::Symlink, "out", &outside)
        .file("out/through", "")
        .file("out/.wh.secret", "");
    layer
        .link(EntryType::Symlink, "up", "../../..")
        .file("up/hello", "inside");
    build(&host, "escapes", &[layer.bytes()], &[]);
    assert_eq!(hello(&host, "oci:layout:escapes"), "inside");
    let inside = super::debugfs(&host.path("check.img"), &format!("ls -p {outside}"));
    assert!(
        ["/absolute/", "/dots/", "/through/"]
            .iter()
            .all(|name| inside.contains(name)),
        "{inside}"
    );
    assert_eq!(host.shell("ls -A outside"), "secret\n");

    let link = Layer::new()
        .link(EntryType::Link, "stolen", format!("{outside}/secret"))
        .bytes();
    fs::write(host.path("tar"), link).unwrap();
    host.fails("import tar base", CORRUPT, "no file in the image");
}
