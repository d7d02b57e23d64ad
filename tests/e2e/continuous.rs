//! A disk that is pushed every few seconds makes few requests, and its shortcuts lose nothing.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use snapblk_tests::client::{Client, OK};
use snapblk_tests::host::{Host, Server, files_in, number, text};
use snapblk_tests::minio::Minio;
use snapblk_tests::process::{descendants, signal, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, noise};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_DISCARD;

use crate::events::{await_event, codes};
use crate::s3::behind;

const CREATE: &str = "create box --size 64M --persist --persist-every 50ms";

/// A served `box`, and what it must hold.
struct Sandbox<'a> {
    host: &'a Host,
    client: Client,
    server: Server,
    mirror: Vec<u8>,
    writes: u64,
}

impl<'a> Sandbox<'a> {
    fn start(host: &'a Host, flags: &str) -> Self {
        host.ok(&format!("{CREATE} {flags}"));
        let server = host.serve("box");
        Self {
            host,
            client: server.connect(),
            server,
            mirror: vec![0; 64 * MIB],
            writes: 0,
        }
    }

    fn write(&mut self, offset: usize, length: usize) {
        self.writes += 1;
        let bytes = noise(self.writes, length);
        self.client.write(offset, &bytes);
        self.mirror[offset..][..length].copy_from_slice(&bytes);
    }

    /// Writes, and waits for a push that has that.
    fn tick(&mut self, offset: usize, length: usize) {
        let before = pushes(self.host);
        self.write(offset, length);
        wait_until("a push", || {
            let stats = self.host.ok("stats box");
            pushes(self.host) > before && stats["disks"][0]["unpushed_age_seconds"] == 0.0
        });
    }

    /// This waits, since the push that a tick has seen may only have been that of a merged layer.
    #[track_caller]
    fn assert_is_in_store(&self, name: &str) {
        wait_until("the store to have every write", || {
            self.host.neighbour().export(&format!("{name}@latest")) == self.mirror
        });
    }

    fn stop(self) {
        drop(self.client);
        self.server.stop();
    }

    fn snapshotters(&self) -> Vec<u32> {
        let is_snapshotter = |pid: &u32| {
            let name = fs::read_to_string(format!("/proc/{pid}/comm"));
            name.is_ok_and(|name| name.starts_with("snapblk-snap"))
        };
        let all = descendants(self.server.keeper).into_iter();
        all.filter(is_snapshotter).collect()
    }
}

fn pushes(host: &Host) -> usize {
    let codes = codes(host, "box");
    codes.iter().filter(|code| *code == "pushed").count()
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_push_makes_a_few_requests_from_one_process_and_an_idle_disk_makes_none() {
    let minio = Minio::start();
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&requests);
    let host = behind(&minio, move |request, forward| {
        seen.lock().unwrap().push(request.head[0].clone());
        Some(forward(request))
    });
    let take_requests = || std::mem::take(&mut *requests.lock().unwrap());
    let mut sandbox = Sandbox::start(&host, "--keep 2");
    take_requests();
    thread::sleep(Duration::from_millis(500));
    assert_eq!(take_requests(), [""; 0]);

    sandbox.tick(0, BLOCK);
    let resident = sandbox.snapshotters();
    take_requests();
    for block in 1..6 {
        sandbox.tick(block * BLOCK, BLOCK);
        let made = take_requests();
        assert!(made.len() <= 7, "{made:#?}");
    }
    assert_eq!((resident.len(), &sandbox.snapshotters()), (1, &resident));
    thread::sleep(Duration::from_millis(500));
    assert_eq!(take_requests(), [""; 0]);

    signal(resident[0], Signal::KILL);
    sandbox.tick(0, BLOCK);
    assert_eq!(host.names("--remote"), ["box@6", "box@7"]);
    sandbox.assert_is_in_store("box");
    sandbox.stop();
    wait_until("its holds to go", || host.ok("stats")["host"]["holds"] == 0);
}

#[test]
fn merges_keep_the_stack_short_while_another_host_collects_all_that_it_can() {
    let host = Host::default();
    let mut sandbox = Sandbox::start(&host, "--keep 1");
    let collector = host.neighbour();
    // The merged layer is large enough to be uploaded ahead of its push.
    for place in 0..40 {
        sandbox.tick(place * MIB, 600 << 10);
        collector.ok("gc --remote --grace 0 --prune-tombstones");
    }
    wait_until("a merge", || host.layers("box").len() < 20);
    sandbox.tick(0, BLOCK);
    sandbox.assert_is_in_store("box");
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_gc_just_before_each_manifest_takes_no_layer_that_it_names() {
    let minio = Minio::start();
    let collector = minio.host();
    let host = behind(&minio, move |request, forward| {
        if request.is("PUT", "/team/names/") && request.header("if-none-match").is_some() {
            for _pass in ["mark", "delete"] {
                collector.ok("gc --remote --grace 0");
            }
        }
        Some(forward(request))
    });
    let mut sandbox = Sandbox::start(&host, "--keep 1");
    for block in 0..3 {
        sandbox.tick(block * BLOCK, BLOCK);
    }
    sandbox.assert_is_in_store("box");
}

#[test]
fn a_guest_that_rewrites_most_of_its_cap_is_not_stopped_by_hidden_data() {
    let host = Host::default();
    let mut sandbox = Sandbox::start(&host, "");
    host.ok("limit box --max-bytes 8M");
    for round in 0..16 {
        sandbox.tick(round % 5 * MIB, MIB);
    }
    sandbox.assert_is_in_store("box");
}

#[test]
fn a_guest_at_its_cap_goes_on_once_it_has_discarded_enough() {
    let host = Host::default();
    let mut sandbox = Sandbox::start(&host, "");
    host.ok("limit box --max-bytes 8M");
    for place in 0..8 {
        sandbox.tick(place * MIB, MIB);
    }
    assert_eq!(sandbox.client.clear(VIRTIO_BLK_T_DISCARD, 0, 4 * MIB), OK);
    sandbox.write(8 * MIB, MIB);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_merge_that_outlasts_many_pushes_is_not_wasted() {
    let minio = Minio::start();
    let is_slow = Arc::new(AtomicBool::new(true));
    let uploads = Arc::new(AtomicUsize::new(0));
    let shared = (Arc::clone(&is_slow), Arc::clone(&uploads));
    let host = behind(&minio, move |request, forward| {
        if request.is("POST", "?uploads") {
            shared.1.fetch_add(1, SeqCst);
            while shared.0.load(SeqCst) {
                thread::sleep(Duration::from_millis(10));
            }
        }
        Some(forward(request))
    });
    let mut sandbox = Sandbox::start(&host, "");
    for place in 0..32 {
        sandbox.tick(place * MIB, 600 << 10);
    }
    wait_until("the merged layer's upload", || uploads.load(SeqCst) > 0);
    let run = host.layers("box")[..30].to_vec();
    for place in 0..40 {
        sandbox.tick(place * BLOCK, BLOCK);
    }
    wait_until("a merge above the run", || host.layers("box").len() < 60);
    assert_eq!(host.layers("box")[..30], run);

    is_slow.store(false, SeqCst);
    wait_until("the long merge", || host.layers("box")[0] != run[0]);
    sandbox.tick(0, BLOCK);
    sandbox.assert_is_in_store("box");
}

#[test]
fn a_streak_ends_with_its_vm_and_the_age_of_a_write_outlasts_its_server() {
    let host = Host::default();
    let mut sandbox = Sandbox::start(&host, "");
    sandbox.tick(0, BLOCK);
    assert_eq!(host.ok("stats")["host"]["holds"], 1);
    drop(sandbox.client);
    wait_until("its hold to go", || host.ok("stats")["host"]["holds"] == 0);
    sandbox.server.stop();

    let server = host.serve("box --persist-every 1h");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    let age = || {
        let metrics = tool(&mut host.command("stats --prometheus"));
        let sample = r#"snapblk_disk_unpushed_age_seconds{disk="box"} "#;
        let value = metrics.lines().find_map(|line| line.strip_prefix(sample));
        value.unwrap().parse::<f64>().unwrap()
    };
    wait_until("the write to be noted", || age() > 0.0);
    drop(server);
    assert!(age() > 0.0);
}

#[test]
fn a_name_that_is_removed_between_two_pushes_comes_back_whole() {
    let host = Host::default();
    let mut sandbox = Sandbox::start(&host, "");
    sandbox.tick(0, BLOCK);
    sandbox.tick(BLOCK, BLOCK);
    host.neighbour().ok("rm box --remote");
    // Not even a hold keeps a person from doing this.
    fs::remove_dir_all(host.root.join("store/layers")).unwrap();
    sandbox.tick(2 * BLOCK, BLOCK);
    sandbox.assert_is_in_store("box");
}

#[test]
fn nothing_is_written_into_the_mount_point_of_a_store_that_has_gone() {
    let host = Host::with_outside_store();
    fs::create_dir(host.path("store")).unwrap();
    let mut sandbox = Sandbox::start(&host, "");
    sandbox.tick(0, BLOCK);
    fs::rename(host.path("store"), host.path("away")).unwrap();
    fs::create_dir(host.path("store")).unwrap();
    sandbox.write(BLOCK, BLOCK);
    await_event(&host, "box", "push_failed");
    assert_eq!(files_in(host.path("store")).len(), 0);

    fs::rename(host.path("away"), host.path("store")).unwrap();
    sandbox.tick(2 * BLOCK, BLOCK);
    sandbox.assert_is_in_store("box");
}

#[test]
fn a_push_by_hand_is_followed_and_another_hosts_is_never_replaced() {
    let host = Host::default();
    let mut sandbox = Sandbox::start(&host, "--keep 3");
    sandbox.tick(0, BLOCK);
    sandbox.write(BLOCK, BLOCK);
    host.ok("push box");
    sandbox.tick(2 * BLOCK, BLOCK);
    sandbox.assert_is_in_store("box");

    let other = host.neighbour();
    other.import("theirs", &[9; BLOCK]);
    let theirs = number(&other.ok("push theirs --as box")["generation"]);
    sandbox.write(3 * BLOCK, BLOCK);
    let saved = await_event(&host, "box", "diverged");
    sandbox.tick(4 * BLOCK, BLOCK);
    sandbox.tick(5 * BLOCK, BLOCK);
    sandbox.assert_is_in_store(text(&saved["snapshot"]));
    assert_eq!(other.ok("inspect box@latest")["generation"], theirs);

    let count = pushes(&host);
    thread::sleep(Duration::from_millis(300));
    assert_eq!(pushes(&host), count);
}

#[test]
fn pushes_go_on_although_nobody_reads_the_servers_output() {
    let host = Host::default();
    let mut sandbox = Sandbox::start(&host, "--label note=long");
    sandbox.tick(0, BLOCK);
    let output = sandbox.server.process.0.stdout.as_ref().unwrap();
    wait_until("the output to pile up", || {
        rustix::io::ioctl_fionread(output).unwrap() > 32 << 10
    });
    thread::sleep(Duration::from_secs(8));
    sandbox.tick(BLOCK, BLOCK);
    sandbox.stop();
}
