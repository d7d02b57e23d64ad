//! Evicting frames: a disk may be larger than the cache, and no evicted frame is ever read as zeroes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::root::Root;
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::{Host, binaries, files_in, list, number, text};
use snapblk_tests::process::{Process, signal, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::checkpoints::kill_any_process_at_every_step;
use crate::lazy::{cold, daemon_of, downloaded, resident};
use crate::released::{install, release, running};

fn set_budget(host: &Host, mib: usize) {
    let config = format!("[cache]\nmax_bytes = \"{mib}M\"");
    fs::write(host.root.join("snapblk.toml"), config).unwrap();
}

fn prune(host: &Host) -> usize {
    number(&host.ok("cache prune --max-bytes 0")["evicted_frames"])
}

/// A host whose `disk` is on `base`, which it has imported and pushed.
fn with_pushed_base(image: &[u8]) -> Host {
    let host = Host::with_outside_store();
    host.add_disk(image);
    host.ok("push base");
    host
}

#[test]
fn a_disk_larger_than_the_budget_is_read_within_it_and_leaves_the_working_set_cached() {
    let image = noise(1, 192 * MIB);
    let (source, host) = cold(&image);
    set_budget(&host, 32);
    let server = host.serve("disk");
    let mut client = server.connect();
    let working_set = 100 * MIB..116 * MIB;
    client.read(working_set.start, working_set.len());

    let data = host.layers("base")[0].join("data");
    for at in (0..image.len()).step_by(MIB) {
        assert_same(&client.read(at, MIB), &image[at..][..MIB]);
        let cached_mib = fs::metadata(&data).unwrap().blocks() / 2048;
        assert!(cached_mib <= 40, "{cached_mib} MiB are cached at {at}");
    }

    fs::rename(source.root.join("store"), source.path("away")).unwrap();
    let again = client.read(working_set.start, working_set.len());
    assert_same(&again, &image[working_set]);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_disk_larger_than_its_filesystem_is_read_while_a_neighbour_writes() {
    let image = noise(1, 256 * MIB);
    let (source, _) = cold(&image);
    let filesystem = Filesystem::new("ext4", 160);
    let mut host = filesystem.host();
    host.environment = source.neighbour().environment.clone();
    host.ok("create disk --from base");
    host.ok("create neighbour --size 32M");
    let servers =
        ["disk", "neighbour"].map(|name| host.serve(&format!("{name} --io-deadline 20s")));
    let [mut reader, mut writer] = servers.each_ref().map(|server| server.connect());

    let written = noise(2, 32 * MIB);
    for at in (0..image.len()).step_by(8 * MIB) {
        assert_same(&reader.read(at, 8 * MIB), &image[at..][..8 * MIB]);
        writer.write(at / 8, &written[at / 8..][..MIB]);
    }
    assert_same(&writer.read_all(), &written);
    signal(daemon_of(&servers[0]), Signal::KILL);
}

#[test]
fn a_sealed_layer_under_a_running_guest_gives_up_its_frames_and_gets_them_back() {
    let image = noise(1, 8 * MIB);
    let host = with_pushed_base(&image);
    let server = host.serve("disk");
    let mut client = server.connect();

    // The second round finds the layer sealed again, and the server without a daemon.
    for _ in 0..2 {
        // From the second read on, the worker copies from its mapping.
        assert!(client.holds(&image) && client.holds(&image));
        host.wait_until_sealed("base");
        assert_eq!(prune(&host), 32);
        assert_eq!(resident(&host, "base"), 0);
        assert_eq!(files_in(host.path("store/holds")).len(), 1);
    }
    assert!(client.holds(&image));
}

#[test]
fn guests_and_exports_read_no_wrong_byte_while_frames_keep_being_evicted() {
    let image = noise(1, 4 * MIB);
    let host = with_pushed_base(&image);
    let server = host.serve("disk --prefetch none");
    let is_done = AtomicBool::new(false);

    thread::scope(|scope| {
        let guest = scope.spawn(|| {
            let mut client = server.connect();
            while !is_done.load(SeqCst) {
                assert!(client.holds(&image));
            }
        });
        let exporter = scope.spawn(|| {
            for _ in 0..10 {
                assert_same(&host.export("base"), &image);
            }
        });
        let mut evictions = 0;
        while (evictions < 30 || !exporter.is_finished()) && !guest.is_finished() {
            evictions += usize::from(prune(&host) > 0);
        }
        is_done.store(true, SeqCst);
    });
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_mounted_snapshot_gives_up_frames_too() {
    let image = noise(1, 4 * MIB);
    let (_source, host) = cold(&image);
    host.ok("rm disk");
    let mount = host.mount("base file --read-only");
    let head = |length| host.shell(&format!("head -c {length} file | b2sum"));
    fs::write(host.path("image"), &image[..2 * MIB]).unwrap();
    let expected = host.shell("b2sum < image");

    assert_eq!(head(2 * MIB), expected);
    assert!(prune(&host) >= 8);
    assert_eq!(head(2 * MIB), expected);
    mount.stop();
}

#[test]
fn frames_stay_if_the_stores_copy_is_damaged_or_marked_or_cannot_be_held() {
    let image = noise(1, MIB);
    let spoil = |spoil_store: &dyn Fn(&Host), reason: &str| {
        let host = with_pushed_base(&image);
        spoil_store(&host);
        let pruned = host.ok("cache prune --max-bytes 0");
        assert_eq!(pruned["evicted_frames"], 0);
        let unconfirmed = text(&list(&pruned["unconfirmed"])[0]["reason"]);
        assert!(unconfirmed.contains(reason), "{unconfirmed}");
        assert_eq!(host.ok("verify base")["stack"][0]["verdict"], "matches");
    };
    let object_of = |host: &Host| files_in(host.path("store/layers")).remove(0);

    spoil(
        &|host| {
            let mut bytes = fs::read(object_of(host)).unwrap();
            bytes[MIB / 2] ^= 1;
            fs::write(object_of(host), bytes).unwrap();
        },
        "does not match",
    );
    spoil(
        &|host| {
            let object = object_of(host);
            let key = object.strip_prefix(host.path("store/layers")).unwrap();
            let mark = host.path("store/marks").join(key);
            fs::create_dir_all(mark.parent().unwrap()).unwrap();
            fs::write(mark, "").unwrap();
        },
        "is marked",
    );
    spoil(
        &|host| {
            host.shell("rm -rf store/holds && touch store/holds");
        },
        "holds",
    );
}

#[test]
fn evicted_frames_outlive_the_removal_of_their_snapshot_from_the_store() {
    let image = noise(1, MIB);
    let host = with_pushed_base(&image);
    assert_eq!(prune(&host), 4);

    let other = host.neighbour();
    other.ok("rm base --remote");
    for _ in 0..2 {
        other.ok("gc --remote --grace 0s");
    }
    assert!(host.serve("disk").connect().holds(&image));
}

#[test]
fn a_whole_snapshot_that_has_left_the_store_keeps_its_frames() {
    let image = noise(1, MIB);
    let host = with_pushed_base(&image);
    let other = host.neighbour();
    other.ok("rm base --remote");
    assert_eq!(prune(&host), 0);

    host.ok("rm disk");
    host.ok("gc");
    for _ in 0..2 {
        other.ok("gc --remote --grace 0s");
    }
    assert_same(&host.export("base"), &image);
}

#[test]
fn a_layer_keeps_its_frames_until_the_worker_has_left_it_behind() {
    let image = noise(1, MIB);
    let host = Host::with_outside_store();
    host.ok("create disk --size 1M");
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &image);
    // The server has written this layer itself, so its worker watches no map of it.
    host.ok("snapshot disk written --push");
    host.ok("create fork --from written");
    let layer = host.layers("written").pop().unwrap();
    let id = layer
        .file_name()
        .unwrap()
        .to_str()
        .unwrap()
        .parse()
        .unwrap();

    // The record loses the layer, as at a merge, while the worker cannot take the new stack.
    let worker = host.worker("disk");
    signal(worker, Signal::STOP);
    let catalog = Catalog::open(&Root::open(&host.root).unwrap()).unwrap();
    let disk = "disk".parse().unwrap();
    let mut record = catalog.get(&disk, "").unwrap().record;
    record.layers.retain(|&other| other != id);
    catalog.edit(|edit| edit.update(&record)).unwrap();
    let mut reload =
        Process::spawn(&mut host.command("--quiet limit disk --requests-per-second 1000000"));
    thread::sleep(Duration::from_millis(500));
    let evicted_meanwhile = prune(&host);
    signal(worker, Signal::CONT);

    assert!(reload.wait().success());
    assert_eq!((evicted_meanwhile, prune(&host)), (0, 4));
}

#[test]
fn an_eviction_of_frames_that_is_killed_at_any_step_loses_none() {
    let image = noise(1, MIB);
    let host = with_pushed_base(&image);
    let prepare = |_: &str| {
        host.ok("pull base");
        host.wait_until_sealed("base");
        "cache prune --max-bytes 0".into()
    };
    kill_any_process_at_every_step(&host, prepare, |_, _| {
        assert_same(&host.export("base"), &image);
    });
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_power_cut_keeps_the_frames_that_were_synced_and_none_that_were_evicted() {
    let image = noise(1, 4 * MIB);
    let (source, _) = cold(&image);
    let filesystem = Filesystem::new("ext4", 128);
    let mut host = filesystem.host();
    host.environment = source.neighbour().environment.clone();
    host.ok("create disk --from base");
    let map = host.layers("base")[0].join("filled");
    let read_then_cut_power = |before_cut: &dyn Fn()| {
        let server = host.serve("disk --prefetch none");
        assert_same(&server.connect().read(MIB, BLOCK), &image[MIB..][..BLOCK]);
        let daemon = daemon_of(&server);
        before_cut();
        filesystem.cut_power();
        drop(server);
        signal(daemon, Signal::KILL);
        filesystem.restore_power();
    };

    read_then_cut_power(&|| {
        wait_until("a checkpoint", || {
            fs::metadata(&map).unwrap().len() > 1 << 20
        });
        fs::File::open(&map).unwrap().sync_data().unwrap();
    });
    let downloaded_before = downloaded(&host);
    assert_eq!(resident(&host, "base"), 256 << 10);

    read_then_cut_power(&|| {
        assert!(downloaded(&host) - downloaded_before < 16 << 10);
        assert_eq!(prune(&host), 1);
        // The hole reaches the disk.
        let data = fs::File::open(map.with_file_name("data")).unwrap();
        data.sync_all().unwrap();
    });
    assert_eq!(resident(&host, "base"), 0);
    assert_same(&host.export("base"), &image);
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn no_frame_is_evicted_under_the_first_release_which_fetches_those_that_were() {
    let image = noise(1, MIB);
    let host = with_pushed_base(&image);
    let mut host = running(host.path("bin"), host);
    let prune_today = |host: &mut Host| {
        let installed = std::mem::replace(&mut host.binaries, binaries());
        let frames = prune(host);
        host.binaries = installed;
        frames
    };

    // Its keeper.
    install(&host, &release());
    let server = host.serve("disk");
    assert_eq!(prune_today(&mut host), 0);
    server.stop();

    // Its worker, under today's keeper.
    install(&host, &binaries());
    let server = host.serve("disk");
    install(&host, &release());
    let mut client = server.connect();
    assert!(client.holds(&image));
    assert_eq!(prune_today(&mut host), 0);
    drop(client);
    server.stop();

    assert_eq!(prune_today(&mut host), 4);
    assert_same(&host.export("base"), &image);
}
