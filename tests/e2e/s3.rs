//! A real MinIO as the store, and a proxy that makes it as strict or as unreliable as others are.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::Signal;
use snapblk_tests::host::{Host, files_in, number};
use snapblk_tests::minio::{Minio, host_at};
use snapblk_tests::process::{Process, tool, wait_until};
use snapblk_tests::proxy::{self, Forward, Message};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::*;

pub fn behind(
    minio: &Minio,
    answer: impl Fn(&Message, Forward<'_>) -> Option<Message> + Send + Sync + 'static,
) -> Host {
    host_at(proxy::start(minio.address, answer))
}

/// A server that has the snapshot `base`, with these bytes.
pub fn minio_with(image: &[u8]) -> Minio {
    let minio = Minio::start();
    let host = minio.host();
    host.import("base", image);
    host.ok("push base");
    minio
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_live_snapshot_is_restored_on_another_host() {
    a_snapshot_is_restored_elsewhere(Minio::start().address);
}

pub fn a_snapshot_is_restored_elsewhere(server: std::net::SocketAddr) {
    let (first, second, mut model) = (host_at(server), host_at(server), noise(1, 20 * MIB));
    first.add_disk(&model);
    let server = first.serve("disk");
    let mut client = server.connect();
    client.write(MIB + 512, &[7; BLOCK]);
    model[MIB + 512..][..BLOCK].fill(7);
    let id = first.ok("snapshot disk team/later --push")["id"].take();

    assert_eq!(second.names("team/ --remote"), ["team/later@1"]);
    assert_eq!(
        second.ok(&format!("create disk --from {}", id.as_str().unwrap()))["parent"],
        id
    );
    assert_same(&second.serve("disk").connect().read_all(), &model);
    assert_eq!(first.ok("push team/later")["uploaded_bytes"], 0);
    second.import("team/later", &noise(2, MIB));
    second.fails("push team/later", EXISTS, "s3://snapshots/team");
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_wrong_bucket_wrong_keys_or_no_server_each_say_so() {
    let minio = minio_with(&noise(1, MIB));
    let mut host = minio.host();
    host.import("mine", &noise(2, MIB));
    host.fails("pull nope", NOT_FOUND, "\"nope\"");
    let closed = proxy::start(minio.address, |_, _| None);
    for (variable, value, cause) in [
        (
            "SNAPBLK_STORE",
            "s3://wrong-bucket".into(),
            "bucket does not exist",
        ),
        (
            "AWS_ACCESS_KEY_ID",
            "wrong".into(),
            "rejects the credentials (InvalidAccessKeyId",
        ),
        (
            "AWS_SECRET_ACCESS_KEY",
            "wrong-secret".into(),
            "rejects the credentials (SignatureDoesNotMatch",
        ),
        ("AWS_ACCESS_KEY_ID", String::new(), "no AWS credentials"),
        (
            "AWS_ENDPOINT_URL",
            format!("http://{closed}"),
            "cannot be reached",
        ),
    ] {
        host.environment.push((variable, value.into()));
        for line in ["push mine", "pull base", "pull base@1", "ls --remote"] {
            assert!(
                !host
                    .fails(line, UNAVAILABLE, cause)
                    .to_string()
                    .contains("wrong-secret")
            );
        }
        host.environment.pop();
    }
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_missing_or_damaged_object_is_named() {
    let minio = minio_with(&noise(1, 4 * MIB));
    let damaging = behind(&minio, |request, forward| {
        let mut answer = forward(request);
        answer
            .body
            .get_mut(500_000)
            .into_iter()
            .for_each(|byte| *byte ^= 1);
        answer
            .body
            .get_mut(200_000)
            .into_iter()
            .for_each(|byte| *byte ^= 1);
        Some(answer)
    });
    damaging.fails("pull base", CORRUPT, ".vhs: frame");
    std::fs::remove_dir_all(minio.folder.path().join("data/snapshots/team/layers")).unwrap();
    let host = minio.host();
    host.fails("pull base", CORRUPT, "s3://snapshots/team/layers/");
    assert!(host.names("").is_empty() && damaging.names("").is_empty());
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_store_that_rejects_checksum_headers_and_demands_equal_parts_takes_a_push() {
    let (minio, parts) = (Minio::start(), Arc::new(Mutex::new(Vec::new())));
    let seen = Arc::clone(&parts);
    let host = behind(&minio, move |request, forward| {
        let head = request.head.join("\n").to_lowercase();
        if [
            "x-amz-checksum",
            "x-amz-sdk-checksum",
            "x-amz-trailer",
            "aws-chunked",
        ]
        .iter()
        .any(|sign| head.contains(sign))
        {
            return Some(Message::error(501, "NotImplemented"));
        }
        if let Some((_, rest)) = request.head[0].split_once("partNumber=") {
            seen.lock()
                .unwrap()
                .push((rest[..1].to_owned(), request.body.len()));
        }
        Some(forward(request))
    });
    // Half of each frame compresses, so the frames' ends fall anywhere in a part.
    let mut image = noise(1, 48 * MIB);
    image
        .chunks_mut(3001)
        .step_by(2)
        .for_each(|chunk| chunk.fill(1));
    host.import("base", &image);
    host.ok("push base");
    let mut parts = parts.lock().unwrap().clone();
    parts.sort();
    let (last, others) = parts.split_last().unwrap();
    assert!(
        others.len() >= 2
            && others.iter().all(|part| part.1 == others[0].1)
            && last.1 <= others[0].1,
        "{parts:?}"
    );
    assert_same(&host.neighbour().export("base"), &image);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_pull_survives_cuts_errors_flipped_bytes_and_short_or_wrong_ranges() {
    let image = noise(1, 12 * MIB);
    let (minio, ranges) = (minio_with(&image), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&ranges);
    let host = behind(&minio, move |request, forward| {
        let mut answer = forward(request);
        if answer.body.len() < MIB {
            return Some(answer);
        }
        match counted.fetch_add(1, SeqCst) {
            0 => return None,
            1 => return Some(Message::error(503, "SlowDown")),
            2 => return Some(Message::error(500, "InternalError")),
            3 => answer.body.truncate(300_000),
            4 => answer.body[300_000] ^= 1,
            5 => {
                answer.body.truncate(100_000);
                answer.set_header("content-length", Some("100000".into()));
            }
            6 => {
                answer.head[0] = "HTTP/1.1 200 OK".into();
                answer.set_header("content-range", None);
                answer.body.fill(0);
            }
            _ => {}
        }
        Some(answer)
    });
    assert_same(&host.export("base"), &image);
    assert!(ranges.load(SeqCst) > 7);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_push_whose_replies_are_lost_publishes_one_generation() {
    let (minio, lost) = (
        Minio::start(),
        Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]),
    );
    let counted = Arc::clone(&lost);
    let host = behind(&minio, move |request, forward| {
        let kind = [
            request.is("POST", "uploadId="),
            request.is("PUT", "/names/"),
        ]
        .iter()
        .position(|&is| is);
        Some(forward(request))
            .filter(|_| kind.is_none_or(|kind| counted[kind].fetch_add(1, SeqCst) > 0))
    });
    host.import("base", &noise(1, 10 * MIB));
    assert_eq!(host.ok("push base --as base")["generation"], 1);
    assert!(lost.iter().all(|sent| sent.load(SeqCst) >= 2), "{lost:?}");
    assert_eq!(minio.host().names("--remote"), ["base@1"]);
    assert_same(&minio.host().export("base"), &noise(1, 10 * MIB));
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn an_interrupted_push_publishes_nothing_and_aborts_its_upload() {
    let (minio, parts) = (Minio::start(), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&parts);
    let host = behind(&minio, move |request, forward| {
        if request.is("PUT", "partNumber=") && counted.fetch_add(1, SeqCst) < 11 {
            std::thread::sleep(Duration::from_secs(2));
        }
        Some(forward(request))
    });
    host.import("base", &noise(1, 128 * MIB));
    let mut push = Process::spawn(&mut host.command("push base"));
    wait_until("a part to be sent", || parts.load(SeqCst) > 0);
    let helpers = snapblk_tests::process::descendants(push.id());
    push.signal(Signal::INT);
    push.wait();
    wait_until("the snapshotter to exit", || {
        !snapblk_tests::process::is_alive(helpers[0])
    });
    assert!(host.names("--remote").is_empty());
    let uploads = files_in(minio.folder.path().join("data/.minio.sys/multipart"));
    assert!(
        !uploads.iter().any(|file| file.ends_with("xl.meta")),
        "{uploads:?}"
    );
    assert_eq!(host.ok("push base")["generation"], 1);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_pull_that_fails_half_way_names_nothing_and_the_next_one_resumes() {
    let image = noise(1, 24 * MIB);
    let (minio, allowance) = (minio_with(&image), Arc::new(AtomicUsize::new(8)));
    let left = Arc::clone(&allowance);
    let host = behind(&minio, move |request, forward| {
        let refused = request.is("GET", ".vhs")
            && left
                .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
                .is_err();
        Some(if refused {
            Message::error(403, "AccessDenied")
        } else {
            forward(request)
        })
    });
    host.fails("pull base", UNAVAILABLE, "denies access");
    assert!(host.names("").is_empty());
    allowance.store(usize::MAX, SeqCst);
    assert!(number(&host.ok("pull base")["downloaded_bytes"]) < 20 * MIB);
    assert_same(&host.export("base"), &image);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_store_that_ignores_conditional_writes_is_named_and_used_only_if_allowed() {
    let minio = Minio::start();
    // The condition is signed, so it cannot be taken out, but its refusal can.
    let host = behind(&minio, |request, forward| {
        let answer = forward(request);
        let accepted = Message {
            head: vec!["HTTP/1.1 200 OK".into(), "content-length: 0".into()],
            ..Message::default()
        };
        Some(if answer.head[0].contains("412") {
            accepted
        } else {
            answer
        })
    });
    host.import("base", &noise(1, MIB));
    host.fails(
        "push base",
        UNSUPPORTED,
        "s3://snapshots/team ignores conditional writes",
    );
    let settings = "[stores.lax]\nurl = \"s3://snapshots/team/\"\nallow_overwrites = true";
    std::fs::write(host.root.join("snapblk.toml"), settings).unwrap();
    host.ok("push base");
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_named_store_passes_on_its_encryption_and_its_storage_class() {
    let (minio, made) = (Minio::start(), Arc::new(Mutex::new(Vec::new())));
    let seen = Arc::clone(&made);
    let address = proxy::start(minio.address, move |request, forward| {
        let answer = forward(request);
        if request.is("POST", "?uploads")
            || request.is("PUT", "")
                && !request.is("PUT", "partNumber")
                && request
                    .header("if-none-match")
                    .is_none_or(|_| answer.head[0].contains("200"))
        {
            let is_encrypted = request.header("x-amz-server-side-encryption") == Some("aws:kms")
                && request.header("x-amz-server-side-encryption-bucket-key-enabled")
                    == Some("true")
                && answer.head[0].contains("200");
            seen.lock().unwrap().push((
                is_encrypted,
                request.is("", ".vhs"),
                request.header("x-amz-storage-class").is_some(),
            ));
        }
        Some(answer)
    });
    let mut host = host_at(address);
    host.environment
        .retain(|(name, _)| name.contains("ACCESS_KEY"));
    host.add_disk(&noise(1, 10 * MIB));
    host.serve("disk").connect().write(0, &[1; BLOCK]);
    let settings = format!(
        "store = 'safe'\n[stores.safe]\nurl = 's3://snapshots/safe'\nendpoint = 'http://{address}'\nregion = 'us-east-1'\n\
         sse = 'aws:kms'\nsse_kms_key_id = '{}'\nstorage_class = 'REDUCED_REDUNDANCY'",
        snapblk_tests::minio::KMS_KEY
    );
    std::fs::write(host.root.join("snapblk.toml"), settings).unwrap();
    assert_eq!(
        host.ok("snapshot disk later --push")["push"]["store"],
        "s3://snapshots/safe"
    );
    host.ok("verify later --remote --store safe");
    let mut made = made.lock().unwrap().clone();
    made.sort_unstable();
    assert_eq!(
        made,
        [
            [(true, false, false); 4].as_slice(),
            &[(true, true, true); 2]
        ]
        .concat()
    );
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_small_upload_that_is_never_answered_is_sent_again() {
    let (minio, (again, sent_again)) = (Minio::start(), std::sync::mpsc::channel());
    let first = Mutex::new(Some(sent_again));
    let host = behind(&minio, move |request, forward| {
        if request.is("PUT", "/layers/") {
            let first = first.lock().unwrap().take();
            match first {
                Some(sent_again) => return sent_again.recv().ok().and(None),
                None => again.send(()).ok()?,
            }
        }
        Some(forward(request))
    });
    host.import("base", &noise(1, BLOCK));
    assert!(
        Process::spawn(&mut host.command("-q push base"))
            .wait()
            .success()
    );
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_layer_is_fetched_from_where_it_came_whatever_endpoint_its_server_is_given() {
    let image = noise(1, MIB);
    let minio = minio_with(&image);
    let mut host = minio.host();
    let other = proxy::start(minio.address, |_, _| {
        Some(Message::error(404, "NoSuchBucket"))
    });
    let own = format!(
        "[services own]\ns3 =\n  endpoint_url = http://{}",
        minio.address
    );
    let profile = format!("[default]\nendpoint_url = http://{other}\nservices = own\n{own}\n");
    std::fs::write(host.path("config"), profile).unwrap();
    host.environment
        .retain(|variable| variable.0 != "AWS_ENDPOINT_URL");
    host.environment
        .push(("AWS_CONFIG_FILE", host.path("config").into()));
    host.ok("create disk --from base");
    let recorded = tool(
        Command::new("sqlite3")
            .arg(host.root.join("catalog.db"))
            .arg("SELECT origin FROM origins"),
    );
    assert!(recorded.contains(&minio.address.to_string()), "{recorded}");
    host.environment
        .push(("AWS_ENDPOINT_URL", format!("http://{other}").into()));
    assert_same(
        &host.serve("disk --io-deadline 20s").connect().read_all(),
        &image,
    );
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn nothing_evicts_a_clean_disks_layer_while_its_name_leaves_the_store() {
    let (minio, prune) = (
        minio_with(&noise(1, MIB)),
        Arc::new(Mutex::new(None::<Command>)),
    );
    let armed = Arc::clone(&prune);
    let host = behind(&minio, move |request, forward| {
        if request.is("PUT", "/holds/") {
            armed
                .lock()
                .unwrap()
                .take()
                .map(|mut prune| tool(&mut prune));
        }
        Some(forward(request))
    });
    host.ok("create box --from base --persist");
    let server = host.serve("box --prefetch none");
    server.connect().write(0, &[7; BLOCK]);
    server.stop();
    host.ok("gc");
    *prune.lock().unwrap() = Some(host.command("cache prune --max-bytes 0"));
    host.ok("rm box --remote");
    assert!(
        prune.lock().unwrap().is_none(),
        "the base's layer needed a hold"
    );
    host.ok("gc --remote --grace 0s");
    assert_same(
        &host.serve("box --io-deadline 2s").connect().read(0, BLOCK),
        &[7; BLOCK],
    );
}
