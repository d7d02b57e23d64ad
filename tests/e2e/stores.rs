//! Stores that are not the one they seem, that hold other people's files, or that lose, hide or misorder objects.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::json;
use snapblk_tests::host::{Host, files_in, list, text};
use snapblk_tests::minio::{self, KMS_KEY, Minio, host_at};
use snapblk_tests::proxy::{self, Message};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::*;
use crate::s3::behind;
use crate::watching;

const ADOPT: &str = "snapblk recover --adopt-store";

/// Leaves the persistent disk `box` at generation 2, with a write that is still to be pushed.
fn owe_a_third_generation(host: &Host) {
    host.ok("create box --size 1M --persist");
    host.write_block("box", 0, 1);
    host.write_block("box", 1, 2);
    let server = host.serve("box");
    let mut client = server.connect();
    client.write(2 * BLOCK, &[3; BLOCK]);
    drop(server);
}

fn assert_has_all_three(host: &Host, name: &str) {
    assert_same(
        &host.export(name)[..3 * BLOCK],
        &[[1; BLOCK], [2; BLOCK], [3; BLOCK]].concat(),
    );
}

fn with_directory_store() -> Host {
    let host = Host::with_outside_store();
    fs::create_dir(host.path("store")).unwrap();
    host
}

fn path_of(request: &Message) -> String {
    request.head[0].split([' ', '?']).nth(1).unwrap().into()
}

#[test]
fn an_empty_mount_point_is_not_the_store_and_a_push_stays_owed() {
    let host = with_directory_store();
    owe_a_third_generation(&host);
    fs::rename(host.path("store"), host.path("away")).unwrap();
    fs::create_dir(host.path("store")).unwrap();
    for line in [
        "push --owed",
        "push box",
        "pull box",
        "ls --remote",
        "gc --remote",
        "create new --size 1M --persist",
    ] {
        host.fails(line, UNAVAILABLE, ADOPT);
    }
    assert_eq!(watching::check(&host, "store").1, "failed");
    assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 0);
    assert_eq!(host.ok("inspect box")["persistence"]["state"], "owed");

    fs::remove_dir(host.path("store")).unwrap();
    fs::rename(host.path("away"), host.path("store")).unwrap();
    assert_eq!(host.ok("push --owed")["pushes"][0]["generation"], 3);
    assert_has_all_three(&host.neighbour(), "box");
}

/// Leaves the snapshot `far` only in the store, and then puts an empty folder in the store's place.
fn evict_and_unmount(host: &Host, data: &[u8]) {
    host.import("far", data);
    host.ok("push far");
    assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 1);
    fs::rename(host.path("store"), host.path("away")).unwrap();
    fs::create_dir(host.path("store")).unwrap();
}

fn remount(host: &Host) {
    fs::remove_dir_all(host.path("store")).unwrap();
    fs::rename(host.path("away"), host.path("store")).unwrap();
}

#[test]
fn an_evicted_layer_is_unavailable_and_not_corrupt_while_its_store_is_unmounted() {
    let host = with_directory_store();
    let data = noise(1, MIB);
    evict_and_unmount(&host, &data);
    for line in ["export far out.img", "cache pin far", "flatten far flat"] {
        host.fails(line, UNAVAILABLE, ADOPT);
    }

    remount(&host);
    assert_same(&host.export("far"), &data);
}

#[test]
fn a_snapshot_that_an_adopted_store_lacks_is_reported_as_lost_until_the_old_store_returns() {
    let host = with_directory_store();
    let data = noise(1, MIB);
    evict_and_unmount(&host, &data);
    let preview = host.ok("recover --adopt-store --dry-run");
    assert_eq!(preview["uncertain"][0]["name"], "far");

    let adopted = host.ok("recover --adopt-store");
    assert_eq!(adopted["uncertain"][0]["name"], "far");
    host.fails("verify far", CORRUPT, "no store is known to have");
    let (_, status, detail) = watching::check(&host, "catalog");
    assert_eq!(status, "failed");
    assert!(detail.contains("\"far\""), "{detail}");

    remount(&host);
    assert!(list(&host.ok("recover --adopt-store")["uncertain"]).is_empty());
    host.ok("verify far");
    assert_eq!(watching::check(&host, "catalog").1, "ok");
    assert_same(&host.export("far"), &data);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn the_same_url_at_another_endpoint_is_another_store_until_it_is_adopted() {
    let (old, new) = (Minio::start(), Minio::start());
    let mut host = old.host();
    owe_a_third_generation(&host);
    let stranger = new.host();
    stranger.import("theirs", &noise(1, MIB));
    stranger.ok("push theirs");
    host.environment.clone_from(&stranger.environment);
    host.fails("push --owed", UNAVAILABLE, ADOPT);

    let rehearsed = host.ok("recover --adopt-store --dry-run");
    host.fails("push --owed", UNAVAILABLE, ADOPT);
    assert_eq!(
        host.ok("recover --adopt-store")["adopted"],
        rehearsed["adopted"]
    );
    assert_eq!(list(&rehearsed["adopted"]["unpushed"]).len(), 2);
    assert_eq!(host.names("--unpushed"), host.names(""));
    assert_eq!(host.ok("push --owed")["pushes"][0]["generation"], 1);
    assert_has_all_three(&stranger, "box");
}

#[test]
fn an_adopted_store_counts_for_what_it_is_seen_to_have() {
    let host = with_directory_store();
    for (seed, name) in (1..).zip(["kept", "lost"]) {
        host.import(name, &noise(seed, MIB));
        host.ok(&format!("push {name}"));
    }
    // A copy of the store that missed something.
    fs::remove_file(host.path("store/store.json")).unwrap();
    fs::remove_dir_all(
        host.path("store/layers")
            .join(host.layers("lost")[0].file_name().unwrap()),
    )
    .unwrap();
    host.fails("push kept", UNAVAILABLE, ADOPT);
    assert_eq!(
        host.ok("recover --adopt-store")["adopted"]["verified"][0]["name"],
        "kept"
    );
    assert_eq!(host.names("--unpushed"), ["lost"]);
    host.ok("push lost");
    assert_same(&host.neighbour().export("lost"), &noise(2, MIB));
}

#[test]
fn a_store_or_a_root_that_is_mistyped_is_refused_with_its_likely_spelling() {
    let mut host = Host::with_disk(&noise(1, MIB));
    let before = files_in(host.path(""));
    host.fails(
        "push base --store s3:/bucket/team",
        USAGE,
        "\"s3://bucket/team\"",
    );
    host.fails(
        "push base --store ~/snapshots",
        USAGE,
        host.path("snapshots").to_str().unwrap(),
    );
    host.fails(
        "ls --root ~/root",
        USAGE,
        host.path("root").to_str().unwrap(),
    );
    for line in ["--root= ls", "ls --root=", "push base --store="] {
        host.fails(line, USAGE, "is empty");
    }
    assert_eq!(files_in(host.path("")), before);
    host.environment.push(("SNAPBLK_STORE", "".into()));
    host.ok("push base");
}

#[test]
fn gc_reports_other_peoples_files_and_deletes_none() {
    let host = with_directory_store();
    host.import("base", &noise(1, MIB));
    host.ok("push base");
    let id = "0".repeat(32);
    let foreign = [
        "layers/notes",
        "marks/exam.pdf",
        "ids/team/web@1",
        &format!("hints/{id}.txt"),
    ];
    let elsewhere = ["photos/.upload-a1b2c3", "README"];
    for key in foreign.iter().chain(&elsewhere) {
        let path = host.path("store").join(key);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        File::create(path)
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
    }
    let before = files_in(host.path("store"));
    assert_eq!(host.ok("gc --remote --grace 0s")["foreign"], json!(foreign));
    assert_eq!(files_in(host.path("store")), before);
}

#[test]
fn gc_says_when_an_expiry_turns_a_name_back() {
    let host = Host::with_disk(&noise(1, MIB));
    host.ok("push base --as line");
    host.ok("snapshot disk brief --ttl 1ms");
    host.ok("push brief --as line");
    host.ok("push brief");
    let expected = json!([{ "name": "line", "from_generation": 2, "to_generation": 1 }]);
    assert_eq!(host.ok("gc --remote --dry-run")["turned_back"], expected);
    assert_eq!(host.ok("gc --remote")["turned_back"], expected);
}

#[test]
fn a_repair_covers_every_snapshot_that_uses_the_layer() {
    let host = with_directory_store();
    host.add_disk(&noise(1, MIB));
    host.ok("push base");
    let object = files_in(host.path("store/layers")).remove(0);
    host.ok("resize disk 2M");
    host.write_block("disk", 0, 1);
    host.ok("snapshot disk child --push");
    for (damaged, pushed, other) in [("base", "base", "child"), ("child", "child", "base@1")] {
        File::options()
            .write(true)
            .open(&object)
            .unwrap()
            .write_all_at(b"damage", 9000)
            .unwrap();
        host.neighbour().fails(
            &format!("verify {damaged} --remote"),
            CORRUPT,
            "a push from any host",
        );
        host.ok(&format!("push {pushed}"));
        host.neighbour().ok(&format!("verify {other} --remote"));
    }
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn damage_that_cannot_be_marked_is_reported_and_still_repaired_by_the_host_that_found_it() {
    let minio = Minio::start();
    let is_damaging = Arc::new(AtomicBool::new(true));
    let damages = Arc::clone(&is_damaging);
    let host = behind(&minio, move |request, forward| {
        let mut answer = forward(request);
        if request.is("GET", ".vhs") && answer.body.len() > 9000 && damages.load(SeqCst) {
            answer.body[9000] ^= 1;
        }
        Some(if request.is("PUT", "/marks/") {
            Message::error(403, "AccessDenied")
        } else {
            answer
        })
    });
    host.import("base", &noise(1, MIB));
    host.ok("push base");
    host.fails("verify base --remote", CORRUPT, "could not be marked");
    is_damaging.store(false, SeqCst);
    assert_eq!(host.names("--unpushed"), ["base"]);
    assert_eq!(host.ok("push base")["uploaded_layers"], 1);
    assert!(host.names("--unpushed").is_empty());
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn an_archived_object_is_no_copy_and_a_push_writes_it_again() {
    let minio = Minio::start();
    // The objects that were written since the lifecycle rule last ran.
    let readable = Arc::new(Mutex::new(HashSet::new()));
    let recent = Arc::clone(&readable);
    let address = proxy::start(minio.address, move |request, forward| {
        let mut recent = recent.lock().unwrap();
        if request.is("PUT", ".vhs") {
            recent.insert(path_of(request));
        }
        let is_archived = request.is("GET", ".vhs") && !recent.contains(&path_of(request));
        drop(recent);
        Some(if is_archived {
            Message::error(403, "InvalidObjectState")
        } else {
            forward(request)
        })
    });
    let host = host_at(address);
    host.add_disk(&noise(1, MIB));
    host.ok("push base");
    readable.lock().unwrap().clear();
    host_at(address).fails("pull base", UNAVAILABLE, "storage class");

    host.write_block("disk", 0, 1);
    assert_eq!(
        host.ok("snapshot disk child --push")["push"]["uploaded_layers"],
        2
    );
    assert_same(&host_at(address).export("base"), &noise(1, MIB));

    host.ok("rm disk");
    readable.lock().unwrap().clear();
    let pruned = host.ok("cache prune --max-bytes 0");
    assert_eq!(pruned["evicted_layers"], 0);
    assert!(text(&pruned["unconfirmed"][0]["reason"]).contains("storage class"));
}

/// Answers a list as a store does that keeps its keys in another order.
fn misordered(
    request: &Message,
    forward: proxy::Forward<'_>,
    reorder: fn(&mut Vec<&str>),
) -> Message {
    let Some((before, rest)) = request.head[0].split_once("max-keys=") else {
        return forward(request);
    };
    let digits = rest.find(|letter: char| !letter.is_ascii_digit()).unwrap();
    let mut whole = request.clone();
    whole.head[0] = format!("{before}max-keys=1000{}", &rest[digits..]);
    // The bucket lets anyone list it, since the change has spoiled the signature.
    whole.set_header("authorization", None);
    let mut answer = forward(&whole);
    let body = String::from_utf8(answer.body).unwrap();
    let (Some(start), Some(end)) = (body.find("<Contents>"), body.rfind("</Contents>")) else {
        return Message {
            body: body.into(),
            ..answer
        };
    };
    let end = end + "</Contents>".len();
    let mut objects = Vec::from_iter(body[start..end].split_inclusive("</Contents>"));
    reorder(&mut objects);
    objects.truncate(rest[..digits].parse().unwrap());
    answer.body = format!("{}{}{}", &body[..start], objects.concat(), &body[end..]).into();
    answer.set_header("content-length", Some(answer.body.len().to_string()));
    answer
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_store_whose_lists_are_not_sorted_still_gives_and_keeps_the_newest_generation() {
    let orders: [fn(&mut Vec<&str>); 2] = [
        |objects| objects.reverse(),
        |objects| objects.rotate_left(1),
    ];
    for reorder in orders {
        let minio = Minio::start();
        let direct = minio.host();
        let statement = json!({ "Effect": "Allow", "Principal": "*", "Action": "s3:ListBucket", "Resource": "arn:aws:s3:::snapshots" });
        let policy = json!({ "Version": "2012-10-17", "Statement": [statement] }).to_string();
        minio::curl(
            &direct,
            &[
                "-X",
                "PUT",
                "-d",
                &policy,
                &format!("http://{}/snapshots?policy=", minio.address),
            ],
        );
        let address = proxy::start(minio.address, move |request, forward| {
            Some(misordered(request, forward, reorder))
        });

        let host = host_at(address);
        host.ok("create box --size 1M --persist");
        (1..=6).for_each(|fill| host.write_block("box", 0, fill));
        assert_eq!(host_at(address).ok("pull box")["generation"], 6);
        host.write_block("box --keep 1", 0, 7);
        assert_eq!(direct.names("--remote"), ["box@7"]);
        assert_eq!(host_at(address).export("box")[0], 7);
        assert_eq!(watching::check(&host, "list_order").1, "warning");
        assert_eq!(watching::check(&direct, "list_order").1, "ok");
        host.fails(
            "gc --remote --prune-tombstones",
            UNSUPPORTED,
            "does not sort",
        );
    }
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_store_below_one_that_is_encrypted_is_encrypted_too() {
    let minio = Minio::start();
    let host = behind(&minio, |request, forward| {
        let is_plain =
            request.is("PUT", "") && request.header("x-amz-server-side-encryption").is_none();
        Some(if is_plain {
            Message::error(400, "NotEncrypted")
        } else {
            forward(request)
        })
    });
    host.import("base", &noise(1, MIB));
    let settings = format!(
        "[stores.safe]\nurl = 's3://snapshots/p'\nsse = 'aws:kms'\nsse_kms_key_id = '{KMS_KEY}'"
    );
    fs::write(host.root.join("snapblk.toml"), settings).unwrap();
    host.ok("push base --store s3://snapshots/p/tenant");
    host.fails(
        "push base --store s3://snapshots/plain",
        UNAVAILABLE,
        "NotEncrypted",
    );
}
