//! What real S3 services do and MinIO does not. A proxy in front of MinIO plays each service's part.

use std::fs;
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use snapblk_tests::host::{Host, files_in};
use snapblk_tests::minio::{Minio, host_at};
use snapblk_tests::process::{Process, free_addresses, wait_until};
use snapblk_tests::proxy::Message;
use snapblk_tests::{MIB, assert_same, noise};

use crate::exit::*;
use crate::s3::{behind, minio_with};
use crate::watching::check;

/// Large enough for a multipart upload.
fn large_image() -> Vec<u8> {
    noise(1, 10 * MIB)
}

#[track_caller]
fn assert_round_trip(host: &Host) {
    for (name, image) in [("small", noise(2, MIB)), ("large", large_image())] {
        host.import(name, &image);
        host.ok(&format!("push {name}"));
        assert_same(&host.neighbour().export(name), &image);
    }
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_push_outlasts_throttling_and_backs_off_meanwhile() {
    const THROTTLED_REQUESTS: usize = 7;
    let minio = Minio::start();
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&arrivals);
    let host = behind(&minio, move |request, forward| {
        let mut arrivals = noted.lock().unwrap();
        if request.is("PUT", "partNumber=1") && arrivals.len() < THROTTLED_REQUESTS {
            arrivals.push(Instant::now());
            return Some(Message::error(503, "SlowDown"));
        }
        drop(arrivals);
        Some(forward(request))
    });
    assert_round_trip(&host);

    let arrivals = arrivals.lock().unwrap();
    assert!(arrivals[THROTTLED_REQUESTS - 1] - arrivals[0] >= Duration::from_secs(3));
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn one_count_bounds_the_attempts_at_a_range_whichever_way_they_fail() {
    let minio = minio_with(&noise(1, MIB));
    let attempts = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&attempts);
    let mut host = behind(&minio, move |request, forward| {
        let mut answer = forward(request);
        if !request.is("GET", ".vhs") {
            return Some(answer);
        }
        if counted.fetch_add(1, SeqCst).is_multiple_of(2) {
            return Some(Message::error(503, "SlowDown"));
        }
        answer.body.clear();
        Some(answer)
    });
    // The SDK knows no such mode, but the AWS CLI does.
    host.environment.push(("AWS_RETRY_MODE", "legacy".into()));
    host.environment.push(("AWS_MAX_ATTEMPTS", "3".into()));
    host.fails("pull base", UNAVAILABLE, "too busy");
    assert_eq!(attempts.load(SeqCst), 3);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_load_balancer_without_a_store_is_not_waited_for_as_if_it_throttled() {
    let minio = Minio::start();
    let attempts = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&attempts);
    let host = behind(&minio, move |request, _| {
        counted.fetch_add(request.is("GET", "list-type").into(), SeqCst);
        Some(Message::error(503, "NoBackend"))
    });
    host.fails("ls --remote", UNAVAILABLE, "NoBackend");
    assert_eq!(attempts.load(SeqCst), 5);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_store_may_take_its_time_to_join_the_parts() {
    let minio = Minio::start();
    let completions = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&completions);
    let host = behind(&minio, move |request, forward| {
        let mut answer = forward(request);
        if request.is("POST", "uploadId=") {
            counted.fetch_add(1, SeqCst);
            answer.body_delay = Duration::from_secs(12);
        }
        Some(answer)
    });
    assert_round_trip(&host);
    assert_eq!(completions.load(SeqCst), 1);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_store_that_refuses_conditions_restores_and_takes_pushes_if_overwrites_are_allowed() {
    let image = noise(1, MIB);
    let minio = minio_with(&image);
    let host = behind(&minio, |request, forward| {
        Some(match request.header("if-none-match") {
            Some(_) => Message::error(501, "NotImplemented"),
            None => forward(request),
        })
    });
    host.ok("create disk --from base");
    assert_same(&host.serve("disk").connect().read_all(), &image);
    host.fails("push disk", UNSUPPORTED, "allow_overwrites");
    let (_, status, detail) = check(&host, "store");
    assert!(status == "failed" && detail.contains("If-None-Match"));

    let settings = "[stores.lax]\nurl = 's3://snapshots/team'\nallow_overwrites = true";
    fs::write(host.root.join("snapblk.toml"), settings).unwrap();
    assert_round_trip(&host);
    assert_eq!(check(&host, "conditional_writes").1, "warning");
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_restore_needs_no_write_however_the_store_refuses_it() {
    let minio = minio_with(&noise(1, MIB));
    for (status, code) in [
        (400, "InvalidRequest"),
        (405, "MethodNotAllowed"),
        (507, "InsufficientStorage"),
    ] {
        let host = behind(&minio, move |request, forward| {
            Some(if request.is("PUT", "") {
                Message::error(status, code)
            } else {
                forward(request)
            })
        });
        host.ok("create disk --from base");
    }
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_bucket_with_object_lock_gets_the_checksums_that_it_demands() {
    let minio = Minio::start();
    // MinIO itself checks any MD5 that is sent.
    let host = behind(&minio, |request, forward| {
        if request.is("PUT", "") && request.header("content-md5").is_none() {
            let why = "Content-MD5 OR x-amz-checksum- HTTP header is required";
            return Some(Message::explained_error(400, "InvalidRequest", why));
        }
        Some(forward(request))
    });
    assert_round_trip(&host);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_store_that_allows_one_write_a_second_to_a_key_takes_pushes() {
    let minio = Minio::start();
    let written = Mutex::new(std::collections::HashMap::new());
    let host = behind(&minio, move |request, forward| {
        if request.is("PUT", "") {
            let mut written = written.lock().unwrap();
            let is_recent = |time: &Instant| time.elapsed() < Duration::from_secs(1);
            if written.get(&request.head[0]).is_some_and(is_recent) {
                return Some(Message::error(429, "TooManyRequests"));
            }
            written.insert(request.head[0].clone(), Instant::now());
        }
        Some(forward(request))
    });
    assert_round_trip(&host);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_redirect_names_the_buckets_region() {
    let minio = Minio::start();
    let host = behind(&minio, |_, _| {
        let mut answer = Message::error(301, "PermanentRedirect");
        answer.set_header("x-amz-bucket-region", Some("eu-north-1".into()));
        Some(answer)
    });
    host.fails("ls --remote", UNAVAILABLE, "AWS_REGION=eu-north-1");
}

#[test]
fn an_untrusted_certificate_is_named_with_a_remedy_that_works() {
    let [address] = free_addresses();
    let mut host = host_at(address);
    host.shell(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=store \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout key -out certificate",
    );
    let _server = Process::spawn(
        Command::new("openssl")
            .args(["s_server", "-www", "-key", "key", "-cert", "certificate"])
            .args(["-accept", &address.to_string()])
            .current_dir(host.path(""))
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    );
    wait_until("the server", || TcpStream::connect(address).is_ok());

    let endpoint = format!("https://{address}");
    host.environment.push(("AWS_ENDPOINT_URL", endpoint.into()));
    host.fails("ls --remote", UNAVAILABLE, "SSL_CERT_FILE");

    // It is no store, so the command still fails.
    host.environment
        .push(("SSL_CERT_FILE", host.path("certificate").into()));
    let (_, answer) = host.attempt("ls --remote");
    assert!(!answer.to_string().contains("certificate"), "{answer}");
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn the_doctor_tries_each_kind_of_request_and_leaves_nothing_behind() {
    let minio = Minio::start();
    assert_eq!(check(&minio.host(), "requests").1, "ok");
    let data = minio.folder.path().join("data");
    assert_eq!(
        files_in(data.join("snapshots")),
        [] as [std::path::PathBuf; 0]
    );
    let uploads = files_in(data.join(".minio.sys/multipart"));
    assert!(!uploads.iter().any(|file| file.ends_with("xl.meta")));

    type Matcher = fn(&Message) -> bool;
    let cases: [(Matcher, &str, &str); 4] = [
        (
            |request| request.is("DELETE", "/holds/"),
            "failed",
            "cannot drop",
        ),
        (
            |request| request.is("PUT", "partNumber"),
            "warning",
            "large layer",
        ),
        (
            |request| request.header("range").is_some(),
            "failed",
            "a range",
        ),
        (
            |request| request.is("PUT", "/holds/") && request.header("if-none-match").is_none(),
            "failed",
            "overwrite",
        ),
    ];
    for (is_denied, verdict, cause) in cases {
        let host = behind(&minio, move |request, forward| {
            Some(if is_denied(request) {
                Message::error(403, "AccessDenied")
            } else {
                forward(request)
            })
        });
        let (_, status, detail) = check(&host, "requests");
        assert!(status == verdict && detail.contains(cause), "{detail}");
    }
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn the_doctor_finds_a_store_that_denies_access_to_missing_keys() {
    let minio = minio_with(&noise(1, MIB));
    let host = behind(&minio, |request, forward| {
        let answer = forward(request);
        Some(if answer.head[0].contains("404") {
            Message::error(403, "AccessDenied")
        } else {
            answer
        })
    });
    let (_, status, detail) = check(&host, "store");
    assert!(status == "failed" && detail.contains("404"), "{detail}");
}
