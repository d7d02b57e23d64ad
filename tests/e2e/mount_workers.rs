//! A mounted file's worker is killed or replaced, in each cache mode, and the file's users see only a pause.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::{Host, KEEP_OVERLAYS, number};
use snapblk_tests::process::{Process, descendants, is_alive, signal, tool, wait_for, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, nested, noise};

use crate::mounting::{CACHE_MODES, open};

/// How many workers to kill in each mode. `SNAPBLK_TEST_KILLS` asks for more.
fn kills() -> usize {
    std::env::var("SNAPBLK_TEST_KILLS").map_or(60, |count| count.parse().unwrap())
}

/// Kills a keeper's worker, once that has a thread for the kernel's requests.
fn kill_worker(keeper: u32) {
    let serves = |pid: &u32| {
        let threads = fs::read_dir(format!("/proc/{pid}/task"));
        let mut threads = threads.into_iter().flatten().flatten();
        threads
            .any(|thread| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"fuse\n"))
    };
    let worker = wait_for("a worker", || descendants(keeper).into_iter().find(serves));
    signal(worker, Signal::KILL);
    wait_until("its end", || !descendants(keeper).contains(&worker));
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn fio_verifies_its_data_while_workers_are_killed() {
    let mut random = fastrand::Rng::with_seed(1);
    for cache in CACHE_MODES {
        let host = Host::with_disk(&noise(1, 32 * MIB));
        let mount = host.mount(&format!("disk file --cache {cache}"));
        // Each round of each job drops the kernel's cache, and then checks what it has written.
        let arguments = "--filename=file --size=8M --offset_increment=8M --numjobs=4 --name=job --thread \
            --rw=randwrite --bssplit=512/10:4k/60:68k/25:1M/5 --blockalign=512 --fsync=50 --ioengine=psync \
            --fallocate=none --verify=crc32c --verify_fatal=1 --verify_state_save=0 --invalidate=1 \
            --serialize_overlap=1 --end_fsync=1";

        let mut killed = 0;
        let mut round = 0;
        while killed < kills() {
            round += 1;
            let mut fio = Command::new("fio");
            fio.args(arguments.split_whitespace())
                .arg(format!("--randseed={round}"))
                .current_dir(host.path(""))
                .stdout(Stdio::null());
            let mut fio = Process::spawn(&mut fio);
            while fio.0.try_wait().unwrap().is_none() {
                std::thread::sleep(std::time::Duration::from_millis(random.u64(20..40)));
                let is_open = host.status("disk")["attached"] == true;
                kill_worker(mount.keeper);
                killed += usize::from(is_open);
            }
            assert!(fio.wait().success(), "--cache {cache}: {}", mount.log());
            host.ok(&format!("snapshot disk s{round}"));
        }

        let stats = &host.ok("stats disk")["disks"][0];
        assert_eq!(stats["counters"]["errors"], 0, "{stats}");
        assert!(number(&stats["server"]["worker_restarts"]) >= killed);
        let through_file = fs::read(host.path("file")).unwrap();
        assert_same(&host.export(&format!("s{round}")), &through_file);
        // This would hang if an open or a close had been counted twice, or not at all.
        mount.stop();
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn the_requests_that_a_dead_worker_had_parked_are_finished_by_the_next() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    let mut model = noise(1, 8 * MIB);
    host.add_disk(&model);
    let mount = host.mount("disk file");
    let file = open(&host);
    filesystem.fill();

    model[..4 * MIB].copy_from_slice(&noise(2, 4 * MIB));
    std::thread::scope(|scope| {
        let mut writers = Vec::new();
        for offset in (0..4 * MIB).step_by(MIB / 2) {
            let (file, data) = (&file, &model[offset..][..MIB / 2]);
            writers.push(scope.spawn(move || file.write_all_at(data, offset as u64)));
        }
        for _ in 0..5 {
            wait_until("the stall", || host.status("disk")["stalled"].is_string());
            // This takes the place of the last write in the inbox.
            file.read_exact_at(&mut [0; BLOCK], 6 << 20).unwrap();
            kill_worker(mount.keeper);
        }
        filesystem.make_room();
        for writer in writers {
            writer.join().unwrap().unwrap();
        }
    });
    assert_same(&fs::read(host.path("file")).unwrap(), &model);

    // The slots still name those writes, which no worker may run again.
    model[..4 * MIB].fill(7);
    file.write_all_at(&model[..4 * MIB], 0).unwrap();
    kill_worker(mount.keeper);
    assert_same(&fs::read(host.path("file")).unwrap(), &model);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_snapshots_file_outlives_its_workers_too() {
    let image = noise(1, 8 * MIB);
    let host = Host::with_disk(&image);
    let mount = host.mount("base file --read-only");
    let file = File::open(host.path("file")).unwrap();
    let mut read = vec![0; image.len()];
    for (number, chunk) in read.chunks_mut(MIB).enumerate() {
        kill_worker(mount.keeper);
        file.read_exact_at(chunk, (number * MIB) as u64).unwrap();
    }
    assert_same(&read, &image);
    drop(file);
    mount.stop();
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_mounts_worker_is_confined_and_ends_with_its_keeper() {
    let host = Host::with_disk(&noise(1, MIB));
    let mount = host.mount("disk file");
    let worker = host.worker("disk");
    let status = fs::read_to_string(format!("/proc/{worker}/status")).unwrap();
    assert!(
        status.contains("Seccomp:\t2") && !status.contains("VmLck:\t       0"),
        "{status}"
    );

    let file = open(&host);
    drop(mount);
    assert!(file.write_all_at(b"too late", 0).is_err());
    wait_until("the worker's end", || !is_alive(worker));
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_write_that_has_killed_three_workers_is_failed_and_reads_go_on() {
    let image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let strace = "strace -fqo /dev/null -e trace=pwritev2 -e inject=pwritev2:signal=KILL";
    let _mount = host.mount_wrapped(&Vec::from_iter(strace.split(' ')), "disk file");

    let error = open(&host).write_all_at(&[1; BLOCK], 0).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO));
    assert_eq!(host.status("disk")["worker_restarts"], 3);
    assert_same(&fs::read(host.path("file")).unwrap(), &image);
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_user_without_root_mounts_in_each_mode_and_loses_a_worker_on_debians_kernel() {
    const AS_USER: &str = r#"cd /tmp; export SNAPBLK_ROOT=/tmp/root; mkfifo said
        head -c 2097152 /dev/urandom >data
        for cache in none read writeback; do
            snapblk -q create $cache --size 2M
            snapblk --json mount $cache file --cache $cache >said & keeper=$!
            read -r _ <said; exec 3<>file
            head -c 1048576 data >&3
            worker=$(snapblk --json inspect $cache | grep -o '"worker_pid":[0-9]*'); kill -9 ${worker#*:}
            tail -c 1048576 data >&3
            snapblk -q snapshot $cache $cache-1; snapblk -q export $cache-1 image
            cmp data image; cmp data file
            exec 3>&-; kill $keeper; wait $keeper; test ! -e file; echo $cache
        done"#;
    let host = Host::default();
    // This unpacks the kernel, whose modules the tree needs.
    nested::is_needed();
    let tree = nested::tree(&host);
    tree.add_program("/usr/bin/fusermount3", "fusermount3");
    fs::write(tree.0.join("as-user"), AS_USER).unwrap();

    let script = "mkdir -p /etc; ln -s /proc/self/mounts /etc/mtab
        echo user:x:1000:1000::/tmp:/bin/sh >/etc/passwd
        chmod 755 /; chmod 666 /dev/fuse; chmod 1777 /tmp; su user -c 'PATH=/usr/bin:/bin sh -e /as-user'";
    let said = tool(&mut nested::command(&host, "512M", script));
    assert_eq!(Vec::from_iter(said.lines()), CACHE_MODES);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_slow_sync_holds_up_no_read() {
    let image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let data = host.layers("disk")[1].join("data");
    let strace = "strace -fo trace -e fdatasync,linkat -e inject=fdatasync:delay_enter=2s -P";
    let mut wrapper = Vec::from_iter(strace.split(' '));
    wrapper.push(data.to_str().unwrap());
    wrapper.extend(KEEP_OVERLAYS);
    let _mount = host.mount_wrapped(&wrapper, "disk file");
    let file = open(&host);
    let syncs_begun = || {
        let trace = fs::read_to_string(host.path("trace")).unwrap();
        trace.matches("fdatasync(").count()
    };

    // The thread that has taken over during one sync runs the next.
    for _ in 0..3 {
        let before = syncs_begun();
        file.write_all_at(&[1; BLOCK], 0).unwrap();
        std::thread::scope(|scope| {
            let sync = scope.spawn(|| file.sync_data().unwrap());
            wait_until("the sync to start", || syncs_begun() > before);
            let mut block = [0; BLOCK];
            file.read_exact_at(&mut block, BLOCK as u64).unwrap();
            assert_same(&block, &image[BLOCK..][..BLOCK]);
            let trace = fs::read_to_string(host.path("trace")).unwrap();
            assert_eq!(trace.matches("(DELAYED)").count(), before);
            assert!(!sync.is_finished());
        });
    }
}
