//! `reload` replaces the workers of servers and mounts, and `doctor` notices a mount that has died.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;
use snapblk_tests::host::{Host, binaries, files_in, list, text};
use snapblk_tests::process::{is_alive, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::{FAILED, NOT_FOUND, UNSUPPORTED};
use crate::mounting::open;
use crate::released;

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn reload_replaces_the_worker_of_one_disk_or_of_everything_under_its_users() {
    let image = noise(1, 4 * MIB);
    let host = Host::with_disk(&image);
    host.ok("create served --from base");
    host.ok("create idle --from base");
    host.fails("reload disk", NOT_FOUND, "nothing serves");
    assert!(list(&host.ok("reload")["reloaded"]).is_empty());

    let (server, _idle) = (host.serve("served"), host.serve("idle"));
    let mut client = server.connect();
    client.read(0, BLOCK);
    let _mounts = [
        host.mount("disk file"),
        host.mount("base frozen --read-only"),
    ];
    let (file, frozen) = (open(&host), File::open(host.path("frozen")).unwrap());

    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for seed in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let (written, mut read) = (noise(seed, 3 * BLOCK), [0; 3 * BLOCK]);
                file.write_all_at(&written, 100).unwrap();
                file.read_exact_at(&mut read, 100).unwrap();
                assert_same(&read, &written);
            }
        });
        let reloads = std::panic::catch_unwind(|| {
            for _ in 0..20 {
                let (mounted, served) = (host.worker("disk"), host.worker("served"));
                let reloaded = &host.ok("reload disk")["reloaded"][0];
                assert_eq!(reloaded["server"]["worker_pid"], host.worker("disk"));
                assert!(!is_alive(mounted) && is_alive(served));
            }
        });
        is_done.store(true, Ordering::Relaxed);
        reloads.unwrap();
    });

    let all = host.ok("reload");
    let summary = |reloaded: &Value| {
        let restarts = &reloaded["server"]["worker_restarts"];
        format!("{} {restarts}", reloaded["name"].as_str().unwrap_or("-"))
    };
    let summaries: Vec<_> = list(&all["reloaded"]).iter().map(summary).collect();
    assert_eq!(summaries, ["disk 21", "idle 0", "served 1", "- 1"]);

    let mut read = vec![0; image.len()];
    frozen.read_exact_at(&mut read, 0).unwrap();
    assert_same(&read, &image);
    assert_same(&client.read(0, BLOCK), &image[..BLOCK]);
}

/// A host that runs copies of these binaries, which a test may replace.
fn host_with_installed(source: &Path) -> Host {
    let mut host = Host::default();
    host.binaries = host.path("bin");
    fs::create_dir(&host.binaries).unwrap();
    install(
        &host,
        source,
        &["snapblk", "snapblk-backend", "snapblk-snapshotter"],
    );
    host.add_disk(&noise(1, MIB));
    host
}

fn install(host: &Host, source: &Path, programs: &[&str]) {
    let sources = programs.iter().map(|program| source.join(program));
    tool(Command::new("install").args(sources).arg(&host.binaries));
}

#[test]
#[cfg_attr(
    not(all(has_mounts, has_release)),
    ignore = "it needs root and the first release"
)]
fn a_mount_keeps_its_worker_if_the_installed_one_cannot_serve_it() {
    let host = host_with_installed(&binaries());
    let _mount = host.mount("disk file");
    let worker = host.worker("disk");

    install(&host, &released::release(), &["snapblk-backend"]);
    host.fails("reload disk", UNSUPPORTED, "too old to be a mount's worker");
    fs::remove_file(host.binaries.join("snapblk-backend")).unwrap();
    host.fails("reload", FAILED, "the old worker goes on");
    assert_eq!(host.worker("disk"), worker);
    assert_same(&fs::read(host.path("file")).unwrap(), &noise(1, MIB));
}

#[test]
#[cfg_attr(
    not(all(has_mounts, has_release)),
    ignore = "it needs root and the first release"
)]
fn reload_upgrades_a_keeper_of_the_first_release_and_leaves_its_mount_running() {
    let host = host_with_installed(&released::release());
    host.ok("create served --from base");
    let (server, _mount) = (host.serve("served"), host.mount("disk file"));
    let mut client = server.connect();
    client.write(0, &[7; BLOCK]);
    let worker = host.worker("served");

    install(
        &host,
        &binaries(),
        &["snapblk", "snapblk-backend", "snapblk-snapshotter"],
    );
    host.fails(
        "reload",
        UNSUPPORTED,
        "a mount of the first release has no worker",
    );
    assert!(!is_alive(worker));
    assert_same(&client.read(0, BLOCK), &[7; BLOCK]);
    assert_same(&fs::read(host.path("file")).unwrap(), &noise(1, MIB));
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn doctor_reports_a_mount_whose_keeper_has_died_until_that_mount_is_gone() {
    let host = Host::with_disk(&noise(1, MIB));
    let check = || {
        let (_, diagnosis) = host.attempt("doctor");
        let mut checks = list(&diagnosis["checks"]).iter();
        checks
            .find(|check| check["name"] == "mounts")
            .unwrap()
            .clone()
    };
    let mounts = [
        host.mount("disk file"),
        host.mount("base frozen --read-only"),
    ];
    assert_eq!(check()["status"], "ok");

    drop(mounts);
    wait_until("both to be reported", || {
        let check = check();
        let detail = text(&check["detail"]);
        check["status"] == "failed" && detail.contains("/file") && detail.contains("/frozen")
    });
    host.ok("gc");
    let mount = host.mount("disk file");
    let detail = check()["detail"].to_string();
    assert!(
        !detail.contains("/file") && detail.contains("/frozen"),
        "{detail}"
    );

    tool(Command::new("umount").arg("-l").arg(host.path("frozen")));
    mount.stop();
    assert_eq!(check()["status"], "warning");
    host.ok("gc");
    assert_eq!(check()["status"], "ok");
    let left = files_in(host.root.join("run"));
    assert!(!format!("{left:?}").contains("mount-"), "{left:?}");
}
