//! A range cache in front of the store, and stores with many names.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use snapblk_tests::host::number;
use snapblk_tests::link::Link;
use snapblk_tests::minio::host_at;
use snapblk_tests::nginx::Nginx;
use snapblk_tests::process::free_addresses;
use snapblk_tests::proxy::{self, Message};
use snapblk_tests::{MIB, noise};

use crate::s3::{behind, minio_with};

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn hosts_behind_two_nginx_peers_make_the_origin_serve_each_byte_about_once() {
    let image = noise(1, 6 * MIB);
    let minio = minio_with(&image);
    let origin = Link::like_s3(minio.address);
    let nginx = Nginx::start(origin.address);
    for mirror in &nginx.mirrors {
        let host = host_at(origin.address);
        host.ok(&format!("create disk --from base --mirror {mirror}"));
        assert!(host.serve("disk").connect().holds(&image));
        assert!(number(&host.ok("cache ls")["mirror_bytes"]) > 0);
    }
    let served = origin.down.load(SeqCst) as f64 / image.len() as f64;
    assert!(served <= 1.1, "{served}");
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_dead_slow_refusing_or_corrupt_mirror_falls_back_to_the_store() {
    let image = noise(1, 4 * MIB);
    let minio = minio_with(&image);
    let (store, asked) = (minio.address, Arc::new(AtomicUsize::new(0)));
    let mirror = |spoil: fn(&mut Message)| {
        let asked = Arc::clone(&asked);
        proxy::start(store, move |request, forward| {
            let mut request = request.clone();
            request.set_header("host", Some(store.to_string()));
            let mut answer = forward(&request);
            asked.fetch_add(usize::from(answer.head[0].contains("206")), SeqCst);
            spoil(&mut answer);
            Some(answer)
        })
    };
    let [dead] = free_addresses();
    let mirrors = [
        dead,
        mirror(|_| std::thread::sleep(Duration::from_secs(600))),
        mirror(|answer| answer.stall_after = Some(100)),
        mirror(|answer| *answer = Message::error(502, "BadGateway")),
        mirror(|answer| answer.body.truncate(100)),
        mirror(|answer| answer.body[100] ^= 1),
        mirror(|answer| {
            answer
                .body
                .get_mut(100_000)
                .into_iter()
                .for_each(|byte| *byte ^= 1)
        }),
    ];
    std::thread::scope(|scope| {
        for mirror in mirrors {
            let (host, image) = (minio.host(), &image);
            scope.spawn(move || {
                let output = host
                    .command(&format!("export base image --mirror http://{mirror}"))
                    .output()
                    .unwrap();
                let said = String::from_utf8_lossy(&output.stderr);
                assert!(
                    output.status.success()
                        && said.contains("the mirror")
                        && !said.contains("Signature"),
                    "{said}"
                );
                assert!(std::fs::read(host.path("image")).unwrap() == *image);
            });
        }
    });
    assert!(asked.load(SeqCst) >= 6);
    minio.host().fails(
        "pull base --mirror cache:80",
        crate::exit::USAGE,
        "http://HOST:PORT",
    );
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_lookup_lists_only_a_few_keys_of_its_own_name_and_long_lists_are_paged() {
    let (minio, listed) = (minio_with(&noise(1, MIB)), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&listed);
    let host = behind(&minio, move |request, forward| {
        let answer = forward(request);
        counted.fetch_add(
            String::from_utf8_lossy(&answer.body)
                .matches("<Key>")
                .count()
                * usize::from(request.is("GET", "list-type")),
            SeqCst,
        );
        Some(answer)
    });
    // Tombstones of a name that starts as ours does, and sorts before it. MinIO keeps each as one file.
    host.import("base-2", &noise(2, MIB));
    ["push base-2", "rm base-2 --remote"]
        .iter()
        .for_each(|line| _ = host.ok(line));
    let folder = minio
        .folder
        .path()
        .join("data/snapshots/team/names/base-2@");
    for key in (8000..9100).map(|number| folder.join(format!("999999{number}.json"))) {
        std::fs::create_dir(&key).unwrap();
        std::fs::copy(folder.join("9999999998.json/xl.meta"), key.join("xl.meta")).unwrap();
    }
    listed.store(0, SeqCst);
    host.ok("create disk --from base");
    assert_eq!(listed.swap(0, SeqCst), 1);
    assert_eq!(
        (host.names("--remote"), listed.load(SeqCst)),
        (vec!["base@1".into()], 1102)
    );
}
