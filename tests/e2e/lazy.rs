//! Lazy restore: a disk is served while its data is still in the store, whatever happens to the store.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::Signal;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::fill_protocol::{Attach, Filling};
use snapblk_cache::ipc::socket;
use snapblk_tests::client::{IO_ERROR, OK};
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::{Host, Server, files_in, number, text};
use snapblk_tests::minio::{PASSWORD, USER, host_at};
use snapblk_tests::process::{descendants, is_alive, signal, wait_for, wait_until};
use snapblk_tests::proxy::{self, Message};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::s3::{behind, minio_with};

const FRAME: usize = 256 << 10;

/// A host that has pushed `base` to its own directory, and a cold one with the disk `disk` on that.
pub fn cold(image: &[u8]) -> (Host, Host) {
    let source = Host::default();
    source.import("base", image);
    source.ok("push base");
    let host = source.neighbour();
    host.ok("create disk --from base");
    (source, host)
}

pub fn resident(host: &Host, name: &str) -> usize {
    number(&host.ok(&format!("inspect {name}"))["resident_bytes"])
}

pub fn downloaded(host: &Host) -> usize {
    number(&host.ok("cache ls")["downloaded_bytes"])
}

pub fn daemon_of(server: &Server) -> u32 {
    let is_daemon = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.contains("\0daemon\0"))
    };
    wait_for("the daemon", || {
        descendants(server.keeper).into_iter().find(is_daemon)
    })
}

fn stall(host: &Host, cause: &str) {
    wait_until(cause, || {
        host.status("disk")["stalled"]
            .as_str()
            .is_some_and(|why| why.contains(cause))
    });
}

#[test]
fn only_what_is_read_is_fetched_and_a_push_uploads_only_what_was_written() {
    let mut model = noise(1, 16 * MIB);
    let (source, host) = cold(&model);
    assert!(downloaded(&host) < 16 << 10 && resident(&host, "base") == 0);
    let server = host.serve("disk --prefetch none");
    let mut client = server.connect();
    assert_same(&client.read(5 * MIB, BLOCK), &model[5 * MIB..][..BLOCK]);
    // Part of a block needs the rest of it, and a whole one needs nothing.
    for (offset, length) in [(9 * MIB + 512, 512), (12 * MIB, BLOCK)] {
        client.write(offset, &vec![7; length]);
        model[offset..][..length].fill(7);
    }
    assert_eq!(
        host.ok("snapshot disk later --push")["push"]["uploaded_layers"],
        1
    );
    assert_eq!(resident(&host, "base"), 2 * FRAME);
    assert_eq!(
        host.ok("ls base")["entries"][0]["resident_share"],
        2.0 / 64.0
    );
    assert_same(&source.export("later"), &model);

    // A pull fills the layer beside the daemon.
    host.ok("pull later");
    assert_same(&client.read_all(), &model);
    wait_until("the hold to go", || {
        files_in(source.root.join("store/holds")).is_empty()
    });
}

#[test]
fn the_rest_is_filled_and_sealed_the_hold_is_dropped_and_the_daemon_leaves() {
    let image = noise(1, 16 * MIB);
    let (source, host) = cold(&image);
    assert_eq!(files_in(source.root.join("store/holds")).len(), 1);
    let server = host.serve("disk");
    let daemon = daemon_of(&server);
    host.wait_until_sealed("base");
    wait_until("the hold to go", || {
        files_in(source.root.join("store/holds")).is_empty()
    });
    assert_eq!(host.ok("verify base")["stack"][0]["verdict"], "matches");
    wait_until("the daemon to leave", || !is_alive(daemon));
    assert_same(&server.connect().read_all(), &image);
}

#[test]
fn what_one_boot_reads_is_fetched_ahead_of_the_next_on_any_host() {
    let (source, first) = cold(&noise(1, 16 * MIB));
    let server = first.serve("disk --prefetch none");
    let mut client = server.connect();
    (0..10).for_each(|n| _ = client.read((n * 7 % 16) * MIB, BLOCK));
    drop(client);
    wait_until("the hints to be shared", || {
        !files_in(source.root.join("store/hints"))
            .iter()
            .all(|file| file.to_str().unwrap().contains("/.upload"))
    });

    let second = source.neighbour();
    second.ok("create disk --from base");
    let server = second.serve("disk --prefetch hints");
    wait_until("the hinted frames", || {
        resident(&second, "base") == 10 * FRAME
    });
    fs::rename(source.root.join("store"), source.path("away")).unwrap();
    let mut client = server.connect();
    (0..10).for_each(|n| _ = client.read((n * 7 % 16) * MIB, BLOCK));
    assert_eq!(resident(&second, "base"), 10 * FRAME);
}

#[test]
fn frames_come_from_the_store_that_holds_them_and_never_into_an_overlay() {
    let (host, image) = (Host::with_disk(&noise(1, MIB)), noise(1, MIB));
    let overlay = host.layers("disk").remove(1);
    ["a", "b"]
        .iter()
        .for_each(|store| _ = host.ok(&format!("push base --store {store}")));
    let manifest = files_in(host.path("a/names")).remove(0);
    let ids = [&host.layers("base")[0], &overlay]
        .map(|layer| layer.file_name().unwrap().to_str().unwrap().to_owned());
    fs::write(
        &manifest,
        fs::read_to_string(&manifest)
            .unwrap()
            .replace(&ids[0], &ids[1]),
    )
    .unwrap();
    for line in [
        "pull base --store a",
        "create other --from base@latest --store a",
    ] {
        host.fails(line, crate::exit::CORRUPT, "a disk's overlay");
    }

    fs::remove_dir_all(host.path("a/layers")).unwrap();
    host.ok("rm disk");
    host.ok("cache prune --max-bytes 0");
    host.ok("create disk --from base --store b");
    assert!(host.serve("disk --io-deadline 5s").connect().holds(&image));
}

#[test]
fn a_cap_slows_the_fill_and_not_a_miss_and_a_killed_daemon_resumes() {
    let image = noise(1, 16 * MIB);
    let (_source, host) = cold(&image);
    fs::write(
        host.root.join("snapblk.toml"),
        "[cache]\nprefetch_bytes_per_second = \"1K\"",
    )
    .unwrap();
    let server = host.serve("disk");
    let mut client = server.connect();
    wait_until("the fill to start", || resident(&host, "base") > 0);
    assert_same(&client.read(8 * MIB, 2 * MIB), &image[8 * MIB..10 * MIB]);
    assert!(resident(&host, "base") < 12 * MIB);

    fs::remove_file(host.root.join("snapblk.toml")).unwrap();
    signal(daemon_of(&server), Signal::KILL);
    assert_same(&client.read_all(), &image);
    host.wait_until_sealed("base");
    assert!(downloaded(&host) < 18 * MIB, "it began again");
}

#[test]
fn a_damaged_frame_is_named_and_fails_only_its_own_reads_at_the_deadline() {
    let image = noise(1, 4 * MIB);
    let (source, host) = cold(&image);
    let object = files_in(source.root.join("store/layers")).remove(0);
    let mut bytes = fs::read(&object).unwrap();
    bytes[MIB + FRAME / 2] ^= 1;
    fs::write(&object, bytes).unwrap();
    let server = host.serve("disk --io-deadline 3s");
    let mut client = server.connect();
    assert_eq!(client.request(VIRTIO_BLK_T_IN, MIB, BLOCK), IO_ERROR);
    assert!(
        server
            .log()
            .contains(&format!("{}: frame 4 does not match", object.display())),
        "{}",
        server.log()
    );
    assert_same(&client.read(MIB + FRAME, MIB), &image[MIB + FRAME..][..MIB]);
    host.fails("verify base --remote", crate::exit::CORRUPT, "frame 4");
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn frames_that_were_not_synced_are_fetched_again_after_a_power_cut() {
    let (filesystem, image) = (Filesystem::new("ext4", 64), noise(1, 4 * MIB));
    let ((source, _), mut host) = (cold(&image), filesystem.host());
    host.environment = source.neighbour().environment.clone();
    host.ok("create disk --from base");
    let server = host.serve("disk --prefetch none");
    let daemon = daemon_of(&server);
    server.connect().read(MIB, BLOCK);
    // The kernel may write any dirty page back at any time.
    for name in ["filled", "extents.pending", ""] {
        fs::File::open(host.layers("base")[0].join(name))
            .unwrap()
            .sync_all()
            .unwrap();
    }
    filesystem.cut_power();
    drop(server);
    signal(daemon, Signal::KILL);
    filesystem.restore_power();
    assert_eq!(resident(&host, "base"), 0);
    let server = host.serve("disk");
    assert_same(&server.connect().read_all(), &image);
    signal(daemon_of(&server), Signal::KILL);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn ten_cold_disks_download_each_frame_once_and_a_hit_needs_no_store() {
    let image = noise(1, 24 * MIB);
    let minio = minio_with(&image);
    let host = behind(&minio, |request, forward| {
        // Long enough for the disks to ask for the same frames, and too short for a request to be hedged.
        std::thread::sleep(Duration::from_millis(10));
        Some(forward(request))
    });
    std::thread::scope(|scope| {
        for n in 0..10 {
            let (host, image) = (&host, &image);
            scope.spawn(move || {
                host.ok(&format!("create disk-{n} --from base"));
                assert!(host.serve(&format!("disk-{n}")).connect().holds(image));
            });
        }
    });
    assert!(
        downloaded(&host) <= image.len() * 105 / 100,
        "{}",
        downloaded(&host)
    );
    host.wait_until_sealed("base");

    drop(minio);
    let before = downloaded(&host);
    host.ok("create warm --from base");
    assert!(host.serve("warm").connect().holds(&image));
    let summary = host.ok("cache ls");
    assert_eq!(
        (
            number(&summary["downloaded_bytes"]),
            number(&summary["hits"]) + number(&summary["misses"])
        ),
        (before, 11)
    );
    assert!(number(&summary["hits"]) >= 1 && number(&summary["misses"]) >= 1);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn in_an_outage_a_miss_waits_loudly_while_cached_blocks_go_on() {
    let image = noise(1, 8 * MIB);
    let (minio, is_down) = (minio_with(&image), Arc::new(AtomicBool::new(false)));
    let switch = Arc::clone(&is_down);
    let host = behind(&minio, move |request, forward| {
        (!is_down.load(SeqCst)).then(|| forward(request))
    });
    host.ok("create disk --from base");
    let server = host.serve("disk --prefetch none");
    let mut client = server.connect();
    client.read(0, BLOCK);

    switch.store(true, SeqCst);
    client.offer(1, VIRTIO_BLK_T_IN, 4 * MIB, BLOCK);
    client.publish();
    stall(&host, "cannot be reached");
    assert_same(&client.read(BLOCK, BLOCK), &image[BLOCK..2 * BLOCK]);
    client.write(6 * MIB, &[1; BLOCK]);
    client.flush();
    signal(host.worker("disk"), Signal::KILL);

    switch.store(false, SeqCst);
    assert_eq!((client.reap(), client.status(1)), (1, OK));
    assert_same(
        &client.ring.get(client.data_at(1), BLOCK),
        &image[4 * MIB..][..BLOCK],
    );
    wait_until("the stall to end", || {
        host.status("disk")["stalled"].is_null()
    });
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_guest_reads_no_wrong_byte_through_cuts_stalls_errors_wrong_ranges_and_flipped_bytes() {
    let image = noise(1, 32 * MIB);
    let (minio, ranges) = (minio_with(&image), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&ranges);
    let host = behind(&minio, move |request, forward| {
        let mut answer = forward(request);
        if answer.body.len() < FRAME / 2 {
            return Some(answer);
        }
        match counted.fetch_add(1, SeqCst) % 16 {
            0 => return None,
            2 => return Some(Message::error(503, "SlowDown")),
            4 => return Some(Message::error(500, "InternalError")),
            6 => answer.body.truncate(100_000),
            8 => answer.body[100_000] ^= 1,
            10 => answer.set_header("content-range", Some("bytes 1-2/3".into())),
            12 => answer.stall_after = Some(100_000),
            14 => {
                answer.head[0] = "HTTP/1.1 200 OK".into();
                answer.set_header("content-range", None);
            }
            _ => {}
        }
        Some(answer)
    });
    host.ok("create disk --from base");
    let server = host.serve("disk");
    assert!(server.connect().holds(&image) && ranges.load(SeqCst) > 32);
    host.wait_until_sealed("base");
    assert_eq!(host.ok("verify base")["stack"][0]["verdict"], "matches");
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_request_that_is_never_answered_is_hedged() {
    let (minio, first) = (minio_with(&noise(1, MIB)), Arc::new(AtomicBool::new(true)));
    let host = behind(&minio, move |request, forward| {
        if request.is("GET", ".vhs") && first.swap(false, SeqCst) {
            std::thread::sleep(Duration::from_secs(600));
        }
        // A retry after a timeout would say that it is one.
        let is_retry = request
            .header("amz-sdk-request")
            .is_some_and(|attempt| !attempt.contains("attempt=1"));
        Some(if is_retry {
            Message::error(403, "AccessDenied")
        } else {
            forward(request)
        })
    });
    host.ok("pull base");
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn the_daemon_takes_up_keys_that_were_replaced_after_they_expired() {
    let image = noise(1, 2 * MIB);
    let minio = minio_with(&image);
    let mut host = host_at(proxy::start(minio.address, |request, forward| {
        Some(forward(request))
    }));
    host.environment
        .retain(|(name, _)| !name.contains("ACCESS_KEY"));
    host.environment
        .push(("AWS_SHARED_CREDENTIALS_FILE", host.path("keys").into()));
    let keys = |secret| {
        fs::write(
            host.path("keys"),
            format!("[default]\naws_access_key_id={USER}\naws_secret_access_key={secret}"),
        )
        .unwrap()
    };
    keys(PASSWORD);
    host.ok("create disk --from base");
    keys("expired-secret");
    let server = host.serve("disk --prefetch none");
    let mut client = server.connect();
    client.offer(1, VIRTIO_BLK_T_IN, 0, BLOCK);
    client.publish();
    stall(&host, "rejects the credentials");
    keys(PASSWORD);
    assert_eq!((client.reap(), client.status(1)), (1, OK));
    assert!(!server.log().contains("secret") && !server.log().contains(PASSWORD));
}

#[test]
fn layers_are_not_fetched_whole_while_a_vm_is_resumed_from_them() {
    let image = noise(1, 16 * MIB);
    let (_source, host) = cold(&image);
    let frugal = host.serve("disk --prefetch none");
    frugal.connect().read(0, BLOCK);

    // This is what a resume sends the daemon, which that read has started.
    let root = Root::open(&host.root).unwrap();
    let resume = Channel(socket::connect(&root.daemon_socket()).unwrap().unwrap());
    let layer = host.ok("inspect base")["layers"][0].take();
    let attach = Attach {
        skips_hidden: false,
        filling: Filling::Frozen(vec![text(&layer).parse().unwrap()], None),
        prefetch: Prefetch::Hints,
        store: String::new(),
        mirror: None,
        is_resuming: true,
    };
    let (daemon_end, _worker_end) = UnixDatagram::pair().unwrap();
    resume.send_with(&attach, &[daemon_end.as_fd()]).unwrap();

    host.ok("create fork --from base");
    let server = host.serve("fork");
    assert_same(&server.connect().read(MIB, BLOCK), &image[MIB..][..BLOCK]);
    std::thread::sleep(Duration::from_millis(1500));
    assert_eq!(resident(&host, "base"), 2 * FRAME);

    // The fork has asked for the rest, and that outlasts it.
    server.stop();
    drop(resume);
    wait_until("the rest", || resident(&host, "base") == image.len());
}
