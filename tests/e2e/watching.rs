//! What an operator sees: counters, logs, checks, and mistakes in the settings.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;
use snapblk_tests::client::IO_ERROR;
use snapblk_tests::host::{Host, list, number, text};
use snapblk_tests::minio::{Minio, PASSWORD};
use snapblk_tests::process::{Process, signal, tool};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::exit::*;

#[test]
fn the_counters_outlive_a_worker_and_read_the_same_as_json_and_for_prometheus() {
    let (_source, host) = crate::lazy::cold(&noise(1, 4 * MIB));
    let server = host.serve("disk --prefetch none");
    let mut client = server.connect();
    (0..3).for_each(|_| _ = client.read(0, BLOCK));
    client.request(virtio_bindings::virtio_blk::VIRTIO_BLK_T_GET_ID, 0, 20);
    signal(host.worker("disk"), Signal::KILL);
    client.write(MIB, &[1; 2 * BLOCK]);
    client.flush();
    assert_eq!(client.try_write(4 * MIB, &[1; BLOCK]), IO_ERROR);

    let stats = host.ok("stats");
    let (disk, counters) = (&stats["disks"][0], &stats["disks"][0]["counters"]);
    let counted = [
        "/read/requests",
        "/read/bytes",
        "/write/bytes",
        "/flush/requests",
        "/errors",
        "/misses",
    ];
    assert_eq!(
        counted.map(|path| number(counters.pointer(path).unwrap())),
        [3, 3 * BLOCK, 2 * BLOCK, 1, 1, 1]
    );
    assert_eq!(
        (
            number(&disk["unpushed_bytes"]),
            number(&disk["missing_bytes"])
        ),
        (2 * BLOCK, 4 * MIB - (256 << 10))
    );
    assert_eq!(
        (&stats["host"]["misses"], &stats["host"]["missing_bytes"]),
        (&1.into(), &disk["missing_bytes"])
    );

    let metrics = tool(&mut host.command("stats --prometheus"));
    let value = |name: &str| {
        metrics.lines().find_map(|line| {
            line.strip_prefix(name)?
                .strip_prefix(' ')?
                .parse::<f64>()
                .ok()
        })
    };
    for (name, expected) in [
        ("snapblk_cache_misses_total", 1.0),
        ("snapblk_disk_worker_restarts_total{disk=\"disk\"}", 1.0),
        (
            "snapblk_disk_bytes_total{disk=\"disk\",op=\"write\"}",
            8192.0,
        ),
        (
            "snapblk_disk_request_seconds_bucket{le=\"+Inf\",disk=\"disk\",op=\"read\"}",
            3.0,
        ),
    ] {
        assert_eq!(value(name), Some(expected), "{name} in {metrics}");
    }
    let manual = include_str!("../../docs/monitoring.md");
    for name in metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE snapblk_")?.split(' ').next())
    {
        assert!(manual.contains(&format!("`{name}")), "{name}");
    }
    assert!(tool(&mut host.command("stats")).contains("RESTARTS"));
}

#[test]
fn watching_prints_what_is_new_and_ends_with_its_reader() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    // A request is counted just after it has completed, and so before the next one has.
    client.read(0, BLOCK);
    client.flush();
    let mut watch = Process::spawn(
        host.command("stats disk --watch --interval 10ms --json")
            .stdout(Stdio::piped()),
    );
    let lines = BufReader::new(watch.0.stdout.take().unwrap())
        .lines()
        .take(2);
    let rate = |line: std::io::Result<String>| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["disks"][0]["recent"]["read"]["bytes_per_second"].as_f64().unwrap() > 0.0
    };
    assert_eq!(Vec::from_iter(lines.map(rate)), [true, false]);
    assert!(watch.wait().success());
}

#[test]
fn with_json_the_keeper_and_its_worker_log_one_object_a_line() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    assert_eq!(server.connect().try_write(MIB, &[1; BLOCK]), IO_ERROR);
    let lines = Vec::from_iter(
        server
            .log()
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert!(
        lines
            .iter()
            .any(|line| line["level"] == "WARN" && text(&line["message"]).contains("past the end"))
    );
}

pub fn check(host: &Host, name: &str) -> (i32, String, String) {
    let (status, diagnosis) = host.attempt("doctor");
    assert!(
        list(&diagnosis["checks"])
            .iter()
            .all(|check| (check["status"] == "ok") == check["remedy"].is_null())
    );
    let check = list(&diagnosis["checks"])
        .iter()
        .find(|check| check["name"] == name)
        .unwrap();
    (
        status,
        text(&check["status"]).into(),
        text(&check["detail"]).into(),
    )
}

#[test]
fn the_doctor_names_each_fault_with_its_remedy() {
    let mut host = Host::default();
    assert_eq!(check(&host, "conditional_writes").1, "ok");
    host.ok("create box --size 1M --persist");
    host.ok("resize box 2M");
    assert_eq!(
        check(&host, "disks"),
        (
            0,
            "warning".into(),
            "1 of the disks must still be pushed".into()
        )
    );
    let limited = host
        .wrapped(
            &["sh", "-c", "ulimit -f 100000; exec \"$0\" \"$@\""],
            "doctor",
        )
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&limited.stdout).contains("ulimit -f unlimited")
            && !limited.status.success()
    );

    host.environment
        .push(("SNAPBLK_STORE", "/no/such/store".into()));
    assert!(
        matches!(check(&host, "store"), (1, _, detail) if detail.contains("is not a directory"))
    );
    fs::write(host.root.join("snapblk.toml"), "\nstor = 'x'").unwrap();
    assert!(matches!(check(&host, "root"), (1, _, detail) if detail.contains("line 2")));
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn the_doctor_tries_an_s3_store_and_tells_no_secret() {
    let minio = Minio::start();
    let mut host = minio.host();
    assert_eq!(check(&host, "conditional_writes").1, "ok");
    host.environment.push(("AWS_ACCESS_KEY_ID", "wrong".into()));
    let (status, _, detail) = check(&host, "store");
    assert!(
        status == 1 && detail.contains("rejects the credentials") && !detail.contains(PASSWORD)
    );
}

#[test]
fn flags_beat_the_environment_which_beats_the_settings() {
    let mut host = Host::default();
    host.import("base", &noise(1, MIB));
    let settings = "\u{feff}store = \"near\"\r\n[stores.near]\r\nurl = \"nearby\"\r\n[stores.far]\r\nurl = \"far-off\"\r\n";
    fs::write(host.root.join("snapblk.toml"), settings).unwrap();
    let store =
        |host: &Host, flag| text(&host.ok(&format!("push base {flag}"))["store"]).to_owned();
    assert_eq!(store(&host, ""), host.root.join("nearby").to_str().unwrap());
    host.environment.push(("SNAPBLK_STORE", "far".into()));
    assert_eq!(
        store(&host, ""),
        host.root.join("far-off").to_str().unwrap()
    );
    assert_eq!(
        store(&host, "--store here"),
        host.path("here").to_str().unwrap()
    );

    fs::write(
        host.root.join("snapblk.toml"),
        "[serve]\n\niodeadline = \"1m\"",
    )
    .unwrap();
    host.fails(
        "ls",
        USAGE,
        "snapblk.toml: line 3: unknown key \"iodeadline\"; did you mean \"io_deadline\"?",
    );
}

#[test]
fn the_settings_in_the_manual_are_valid_and_the_completions_load() {
    let (host, manual) = (Host::default(), include_str!("../../docs/configuration.md"));
    host.ok("ls");
    fs::write(
        host.root.join("snapblk.toml"),
        manual
            .split("```toml")
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap(),
    )
    .unwrap();
    host.ok("ls");
    fs::write(
        host.path("script"),
        tool(&mut host.command("completions bash")),
    )
    .unwrap();
    let complete = "source \"$0\"; COMP_WORDS=(snapblk sna); COMP_CWORD=1; _snapblk snapblk sna snapblk; echo \"${COMPREPLY[@]}\"";
    assert_eq!(
        tool(
            Command::new("bash")
                .args(["-c", complete])
                .arg(host.path("script"))
        ),
        "snapshot\n"
    );
}
