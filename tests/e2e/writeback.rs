//! `mount --cache writeback`, where the kernel completes writes that snapblk has not seen.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use snapblk_tests::host::Host;
use snapblk_tests::process::{Process, descendants, signal, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::{BUSY, UNSUPPORTED};
use crate::mounting::open;

/// Writes the mounted file from its start, and keeps it open.
///
/// The kernel writes its cache back at every close, even of the copy that a child of ours drops as it
/// starts. So the file must be open in another process than the test's.
struct Writer {
    dd: Process,
    written: usize,
}

impl Writer {
    fn start(host: &Host) -> Self {
        let mut dd = Command::new("dd");
        dd.args(["of=file", "bs=4k", "conv=notrunc,fsync", "status=none"])
            .current_dir(host.path(""))
            .stdin(Stdio::piped())
            .stderr(Stdio::null());
        Self {
            dd: Process::spawn(&mut dd),
            written: 0,
        }
    }

    /// Returns once the write has completed.
    fn write(&mut self, bytes: &[u8]) {
        self.dd.0.stdin.as_mut().unwrap().write_all(bytes).unwrap();
        self.written += bytes.len();
        let position = format!("pos:\t{}\n", self.written);
        wait_until("the write", || {
            let file = fs::read_to_string(format!("/proc/{}/fdinfo/1", self.dd.id()));
            file.unwrap().starts_with(&position)
        });
    }

    /// Ends its input, at which it syncs the file and exits.
    fn has_synced(mut self) -> bool {
        self.dd.0.stdin = None;
        self.dd.wait().success()
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_snapshot_and_a_push_have_the_writes_that_only_the_kernel_had() {
    let (host, data) = (Host::with_disk(&vec![0; MIB]), noise(1, 3 * BLOCK));
    let mount = host.mount("disk file --cache writeback");
    let mut writer = Writer::start(&host);

    writer.write(&data[..BLOCK]);
    assert_eq!(
        host.ok("stats disk")["disks"][0]["counters"]["write"]["requests"],
        0
    );
    host.ok("snapshot disk first");
    assert_same(&host.export("first")[..BLOCK], &data[..BLOCK]);

    writer.write(&data[BLOCK..2 * BLOCK]);
    host.ok("push disk --as second");
    assert_same(&host.export("second@1")[..2 * BLOCK], &data[..2 * BLOCK]);

    // Once the file has left its path, nothing can make the kernel write it back but its writer.
    writer.write(&data[2 * BLOCK..]);
    signal(mount.keeper, Signal::TERM);
    wait_until("the mount to go", || !host.path("file").exists());
    host.fails("snapshot disk third", BUSY, "taken from its path");
    assert!(writer.has_synced() && { mount }.process.wait().success());
    host.ok("snapshot disk third");
    assert_same(&host.export("third")[..3 * BLOCK], &data);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_snapshot_fails_during_a_stall_and_does_not_block_the_remedy() {
    let (host, data) = (Host::with_disk(&noise(1, MIB)), noise(2, 32 * BLOCK));
    host.ok("limit disk --max-overlay-bytes 64K");
    let _mount = host.mount("disk file --cache writeback");
    let mut writer = Writer::start(&host);
    writer.write(&data);

    host.fails("snapshot disk early", BUSY, "cannot write back its cache");
    host.ok("limit disk --max-overlay-bytes 0");
    assert!(writer.has_synced());
    wait_until("the stall to end", || {
        host.status("disk")["stalled"].is_null()
    });
    host.ok("snapshot disk late");
    assert_same(&host.export("late")[..data.len()], &data);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_write_past_the_end_fails_the_sync_and_keeps_the_bytes_before_it() {
    let (host, data) = (Host::with_disk(&noise(1, 4 * BLOCK)), noise(2, 5 * BLOCK));
    let _mount = host.mount("disk file --cache writeback");
    let mut writer = Writer::start(&host);
    writer.write(&data);
    let _reader = Process::spawn(Command::new("sleep").arg("600").stdin(open(&host)));
    assert!(!writer.has_synced());
    host.ok("snapshot disk cut");
    assert_eq!(fs::read(host.path("file")).unwrap().len(), 4 * BLOCK);
    assert_same(&host.export("cut"), &data[..4 * BLOCK]);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_keeper_that_is_killed_while_a_snapshot_waits_for_the_kernel_lets_go_of_the_disk() {
    let host = Host::with_disk(&noise(1, MIB));
    let mount = host.mount("disk file --cache writeback");
    let mut writer = Writer::start(&host);
    writer.write(&noise(2, BLOCK));

    let worker = host.worker("disk");
    signal(worker, Signal::STOP);
    let mut snapshot = Process::spawn(&mut host.command("-q snapshot disk taken"));
    wait_until("the sync to start", || descendants(mount.keeper).len() > 1);
    drop(mount);
    assert!(snapshot.wait().success() && !writer.has_synced());
    host.mount("disk file").stop();
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_snapshot_of_several_disks_is_refused() {
    let host = Host::with_disk(&noise(1, MIB));
    host.ok("create other --from base");
    let mount = host.mount("disk file --cache writeback");
    for line in [
        "snapshot disk one --with other=two",
        "snapshot other two --with disk=one",
    ] {
        host.fails(line, UNSUPPORTED, "--cache writeback");
    }
    mount.stop();
    host.ok("snapshot disk one --with other=two");
}
