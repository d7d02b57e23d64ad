//! Promise 6, in a store: `gc --remote` takes nothing that a name, a push or a restore needs.

use std::fs;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use snapblk_tests::host::{Host, files_in, list, text};
use snapblk_tests::minio::{Minio, host_at};
use snapblk_tests::process::{Process, descendants, signal, wait_until};
use snapblk_tests::proxy::{self, Message};
use snapblk_tests::seaweed::Seaweed;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::*;
use crate::lazy::cold;
use crate::s3::{behind, minio_with};

const NOW: &str = "gc --remote --grace 0";

type Step = (&'static str, &'static str, Box<dyn FnOnce() + Send>);

/// A host whose requests wait for other hosts: each step runs before the next request with its method and path.
fn interrupted(server: SocketAddr, mut steps: Vec<Step>) -> Host {
    steps.reverse();
    let steps = Mutex::new(steps);
    host_at(proxy::start(server, move |request, forward| {
        let mut steps = steps.lock().unwrap();
        steps
            .pop_if(|step| request.is(step.0, step.1))
            .into_iter()
            .for_each(|step| step.2());
        drop(steps);
        Some(forward(request))
    }))
}

/// A host that has `base`, and has pushed it and removed it again, so its object is garbage that it knows of.
fn with_garbage(minio: &Minio, image: &[u8]) -> Host {
    let host = minio.host();
    host.import("base", image);
    host.ok("push base");
    host.ok("rm base --remote");
    host
}

#[test]
fn an_object_goes_only_once_it_has_been_unused_for_the_grace_period() {
    let host = Host::with_disk(&noise(1, MIB));
    host.ok("push base");
    host.serve("disk").connect().write(0, &[1; BLOCK]);
    host.ok("snapshot disk later --push");
    host.fails("rm later nope --remote", NOT_FOUND, "nope");
    assert_eq!(
        host.ok("rm later --remote --dry-run")["removed"][0]["generation"],
        1
    );
    assert_eq!(host.ok(NOW)["deleted_layers"], 0);
    host.ok("rm later --remote");

    let store = |folder: &str| files_in(host.root.join("store").join(folder));
    assert_eq!(
        (
            &host.ok(&format!("{NOW} --dry-run"))["deleted_layers"],
            store("marks").len()
        ),
        (&1.into(), 0)
    );
    (0..2).for_each(|_| assert_eq!(host.ok("gc --remote")["waiting_layers"], 1));
    let long_ago = SystemTime::now() - Duration::from_secs(25 * 3600);
    fs::File::open(&store("marks")[0])
        .unwrap()
        .set_modified(long_ago)
        .unwrap();
    assert_eq!(host.ok("gc --remote")["deleted_layers"], 1);
    assert_eq!(
        ["layers", "marks", "ids", "holds"].map(|folder| store(folder).len()),
        [1, 0, 1, 0]
    );
    assert_eq!(
        host.ok("verify base --remote")["stack"][0]["verdict"],
        "matches"
    );

    // The number is not used again.
    let again = host.ok("push later");
    assert_eq!(
        (&again["generation"], &again["uploaded_layers"]),
        (&2.into(), &1.into())
    );
}

#[test]
fn a_hold_keeps_what_a_disk_still_lacks_until_the_disk_goes_or_the_hold_is_dropped() {
    let image = noise(1, 2 * MIB);
    let (source, host) = cold(&image);
    source.ok("rm base --remote");
    let collected = source.ok(NOW);
    assert_eq!(
        (
            &collected["deleted_layers"],
            text(&collected["holds"][0]["root"])
        ),
        (&0.into(), host.root.to_str().unwrap())
    );
    let hold = text(&collected["holds"][0]["id"]);
    assert_eq!(
        source.ok(&format!("{NOW} --dry-run --drop-hold {hold}"))["deleted_layers"],
        1
    );

    // A snapshot that was not pushed needs it as much as the disk did.
    host.ok("snapshot disk mine");
    host.ok("rm disk");
    assert_eq!(host.ok(NOW)["deleted_layers"], 0);
    host.ok("create disk --from mine");
    assert_same(
        &host
            .serve("disk --prefetch none")
            .connect()
            .read(MIB, BLOCK),
        &image[MIB..][..BLOCK],
    );
    host.ok("rm disk mine");
    wait_until("the hold to go", || source.ok(NOW)["deleted_layers"] == 1);

    let (source, _dead) = cold(&image);
    source.ok("rm base --remote");
    let hold = source.ok(NOW)["holds"][0]["id"].take();
    assert_eq!(
        source.ok(&format!("{NOW} --drop-hold {}", text(&hold)))["deleted_layers"],
        1
    );
}

#[test]
fn gc_stops_at_a_manifest_or_a_hold_that_it_cannot_read() {
    let (source, _host) = cold(&noise(1, MIB));
    let [manifest, hold] =
        ["names", "holds"].map(|folder| files_in(source.root.join("store").join(folder)).remove(0));
    let whole = fs::read_to_string(&manifest).unwrap();
    for (damaged, exit) in [
        (String::new(), CORRUPT),
        (
            whole.replace("\"version\": 1", "\"version\": 2"),
            UNSUPPORTED,
        ),
    ] {
        fs::write(&manifest, damaged).unwrap();
        source.fails(NOW, exit, manifest.to_str().unwrap());
    }
    fs::write(&manifest, "{").unwrap();
    source.ok("rm base --remote");
    fs::write(&hold, "{").unwrap();
    source.fails(NOW, CORRUPT, "--drop-hold");
    assert_eq!(files_in(source.root.join("store/layers")).len(), 1);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_push_does_not_use_an_object_that_gc_is_about_to_delete() {
    let (minio, image) = (Minio::start(), noise(1, MIB));
    let pusher = with_garbage(&minio, &image);
    let push = move || assert_eq!(pusher.ok("push base")["uploaded_layers"], 1);
    assert_eq!(
        interrupted(minio.address, vec![("POST", "?delete", Box::new(push))]).ok(NOW)["deleted_layers"],
        1
    );
    assert_same(&minio.host().export("base"), &image);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn gc_spares_what_a_push_has_uploaded_and_not_yet_named() {
    let (minio, image) = (Minio::start(), noise(1, MIB));
    let collector = minio.host();
    let pusher = interrupted(
        minio.address,
        vec![("PUT", "/names/", Box::new(move || _ = collector.ok(NOW)))],
    );
    pusher.import("base", &image);
    pusher.ok("push base");
    assert_same(&minio.host().export("base"), &image);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_restore_whose_hold_comes_after_the_removal_makes_no_disk() {
    let minio = minio_with(&noise(1, MIB));
    let remover = minio.host();
    let host = interrupted(
        minio.address,
        vec![(
            "PUT",
            "/holds/",
            Box::new(move || _ = remover.ok("rm base --remote")),
        )],
    );
    host.fails("create disk --from base", NOT_FOUND, "base");
    assert!(host.names("").is_empty() && list(&host.ok(NOW)["holds"]).is_empty());
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn gc_sees_a_restore_whose_name_came_and_went_while_it_looked() {
    let (minio, image) = (Minio::start(), noise(1, MIB));
    let (pusher, restorer) = (
        with_garbage(&minio, &image),
        std::sync::Arc::new(minio.host()),
    );
    let host = restorer.clone();
    let steps: Vec<Step> = vec![
        (
            "PUT",
            "/marks/",
            Box::new(move || assert_eq!(pusher.ok("push base")["uploaded_layers"], 0)),
        ),
        (
            "GET",
            "names",
            Box::new(move || {
                _ = [
                    host.ok("create disk --from base"),
                    host.ok("rm base --remote"),
                ]
            }),
        ),
    ];
    assert_eq!(
        interrupted(minio.address, steps).ok(NOW)["deleted_layers"],
        0
    );
    assert!(restorer.serve("disk").connect().holds(&image));
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_host_that_may_only_read_restores_without_a_hold() {
    let image = noise(1, MIB);
    let minio = minio_with(&image);
    let host = behind(&minio, |request, forward| {
        Some(if request.is("GET", "") {
            forward(request)
        } else {
            Message::error(403, "AccessDenied")
        })
    });
    host.ok("create disk --from base");
    assert!(host.serve("disk").connect().holds(&image));
    host.fails("push base --as other", UNAVAILABLE, "denies access");
}

/// A push that is killed leaves an upload and a hold. Its own host's gc drops the one and then aborts the other.
fn a_killed_push_is_collected(server: SocketAddr) {
    static SENT: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());
    let host = host_at(proxy::start(server, move |request, forward| {
        if request.is("POST", "uploadId=") {
            SENT.lock().unwrap().push(server);
            std::thread::sleep(Duration::from_secs(600));
        }
        Some(forward(request))
    }));
    host.import("large", &noise(1, 10 * MIB));
    let mut push = Process::spawn(&mut host.command("push large"));
    wait_until("the parts to be sent", || {
        SENT.lock().unwrap().contains(&server)
    });
    descendants(push.id())
        .into_iter()
        .for_each(|pid| signal(pid, Signal::KILL));
    push.wait();
    let collected = host_at(server).ok(NOW);
    assert_eq!(
        (
            &collected["aborted_uploads"],
            list(&collected["holds"]).len()
        ),
        (&0.into(), 1)
    );
    assert_eq!(
        [NOW; 2].map(|line| host.ok(line)["aborted_uploads"].take()),
        [1, 0]
    );
}

/// Each host pushes, restores, removes and pushes again, while two others collect with no grace at all.
fn everything_races(new_host: impl Fn() -> Host + Sync) {
    let (image, done) = (noise(1, MIB), AtomicBool::new(false));
    let source = new_host();
    source.import("base", &image);
    source.ok("push base");
    let users = [1, 2].map(|n: u8| {
        let writer = new_host();
        writer.ok("pull base");
        writer.ok("create disk --from base");
        (writer, image.clone(), n)
    });
    source.ok("rm base --remote");
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let collector = new_host();
                while !done.load(SeqCst) {
                    collector.ok(NOW);
                }
            });
        }
        let users = users.map(|(writer, mut model, n)| {
            let new_host = &new_host;
            scope.spawn(move || {
                for round in 0..4 {
                    writer
                        .serve("disk")
                        .connect()
                        .write(round * BLOCK, &[n; BLOCK]);
                    model[round * BLOCK..][..BLOCK].fill(n);
                    writer.ok(&format!("push disk --as user-{n}"));
                    let reader = new_host();
                    reader.ok(&format!("create disk --from user-{n}"));
                    writer.ok(&format!("rm user-{n} --remote"));
                    reader.ok(NOW);
                    assert!(reader.serve("disk").connect().holds(&model));
                    wait_until("its hold to go", || {
                        let holds = reader.ok(NOW)["holds"].take();
                        list(&holds)
                            .iter()
                            .all(|hold| hold["root"] != reader.root.to_str().unwrap())
                    });
                }
            })
        });
        let results = users.map(|user| user.join());
        done.store(true, SeqCst);
        results.into_iter().for_each(Result::unwrap);
    });
    source.ok(NOW);
    assert_eq!(source.ok(&format!("{NOW} --dry-run"))["deleted_layers"], 0);
}

#[test]
fn pushes_restores_removals_and_collections_race_in_a_directory() {
    let first = Host::default();
    fs::create_dir_all(first.root.join("store")).unwrap();
    everything_races(|| first.neighbour());
    assert!(files_in(first.root.join("store/layers")).is_empty());
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn minio_keeps_the_promises() {
    let minio = Minio::start();
    everything_races(|| minio.host());
    a_killed_push_is_collected(minio.address);
}

#[test]
#[cfg_attr(
    not(has_seaweed),
    ignore = "SeaweedFS is not on PATH, and micromamba could not get it"
)]
fn seaweedfs_keeps_the_promises() {
    let seaweed = Seaweed::start();
    everything_races(|| host_at(seaweed.address));
    a_killed_push_is_collected(seaweed.address);
    crate::s3::a_snapshot_is_restored_elsewhere(seaweed.address);
    crate::persistence::two_writers_lose_nothing(|| host_at(seaweed.address));
}
