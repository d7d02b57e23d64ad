//! Reaching into a jail that only its own user can enter, from a root that a service user owns.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use snapblk_tests::host::{Host, files_in};
use snapblk_tests::packaged::{self, SERVICE_USER};
use snapblk_tests::process::{descendants, is_alive, signal, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::{BUSY, FAILED, NOT_FOUND, USAGE};

const JAILED_USER: u32 = 61000;

/// Some data, and then a hole.
fn image() -> Vec<u8> {
    [noise(1, MIB), vec![0; 7 * MIB]].concat()
}

/// Gives a host the snapshot `base`, the disk `disk` and the folder `jail`.
fn with_jail(host: Host) -> Host {
    host.add_disk(&image());
    packaged::private_folder(&host, "jail", JAILED_USER);
    host
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "becoming another user takes root")]
fn a_vm_is_taken_from_a_jail_and_exported_into_one() {
    let host = with_jail(packaged::host());
    let memory = noise(2, 4 * BLOCK);
    for (name, bytes) in [("jail/memory", &memory[..]), ("jail/state", b"state")] {
        fs::write(host.path(name), bytes).unwrap();
        fs::set_permissions(host.path(name), Permissions::from_mode(0o600)).unwrap();
        lchown(host.path(name), Some(JAILED_USER), Some(JAILED_USER)).unwrap();
    }
    host.ok("snapshot disk vm --memory jail/memory --vm-state jail/state");

    fs::write(host.path("jail/memory"), "old").unwrap();
    host.ok("export vm jail/memory --part memory");
    host.ok("export vm jail/disk");
    host.fails("export absent jail/state", NOT_FOUND, "absent");

    let metadata = |name: &str| fs::metadata(host.path(name)).unwrap();
    assert_same(&fs::read(host.path("jail/memory")).unwrap(), &memory);
    assert_eq!(metadata("jail/memory").mode() & 0o777, 0o600);
    assert_same(&fs::read(host.path("jail/disk")).unwrap(), &image());
    assert!(metadata("jail/disk").blocks() * 512 < 2 * MIB as u64);
    assert_eq!(fs::read(host.path("jail/state")).unwrap(), b"state");

    let owners = |folder| {
        Vec::from_iter(
            files_in(folder)
                .iter()
                .flat_map(fs::metadata)
                .map(|file| file.uid()),
        )
    };
    assert_eq!(owners(host.path("jail")), [JAILED_USER; 3]);
    assert!(
        owners(host.root.clone())
            .iter()
            .all(|&user| user == SERVICE_USER)
    );
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "becoming another user takes root")]
fn root_follows_its_own_links_and_none_that_a_jail_could_have_planted() {
    for host in [packaged::host(), Host::default()].map(with_jail) {
        let precious = noise(2, BLOCK);
        fs::write(host.path("precious"), &precious).unwrap();
        symlink(host.path("precious"), host.path("jail/file")).unwrap();
        symlink(host.path(""), host.path("jail/folder")).unwrap();
        lchown(host.path("jail/file"), Some(JAILED_USER), None).unwrap();
        symlink("jail", host.path("ours")).unwrap();

        for path in ["jail/file", "jail/folder/precious", "ours/file"] {
            for line in [
                format!("export base {path}"),
                format!("mount disk {path} --until-unused"),
                format!("snapshot disk vm --memory {path} --vm-state precious"),
            ] {
                host.fails(&line, USAGE, "symbolic link");
            }
        }
        assert_same(&fs::read(host.path("precious")).unwrap(), &precious);

        tool(Command::new("mkfifo").arg(host.path("jail/fifo")));
        let line = "snapshot disk vm --memory jail/fifo --vm-state precious";
        host.fails(line, USAGE, "not a regular file");
        assert_ne!(host.attempt("export base jail/fifo").0, 0);

        host.ok("export base ours/image");
        host.ok("snapshot disk vm --memory ours/image --vm-state precious");
    }
}

/// A command that runs as another user, who starts in `folder` as a jailed process does.
fn as_user(user: u32, folder: &Path, script: &str) -> Command {
    let mut command = Command::new("setpriv");
    command
        .args([format!("--reuid={user}"), format!("--regid={user}")])
        .args(["--clear-groups", "sh", "-ec", script])
        .current_dir(folder);
    command
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_disk_is_mounted_in_a_jail_by_a_server_that_is_not_root_and_leaves_nothing_there() {
    let host = with_jail(packaged::host());
    let line = format!("disk jail/disk --owner {JAILED_USER}:{JAILED_USER}");
    let is_empty = || fs::read_dir(host.path("jail")).unwrap().next().is_none();

    let mount = host.mount(&line);
    let write = "printf new | dd of=disk conv=notrunc status=none";
    tool(&mut as_user(JAILED_USER, &host.path("jail"), write));
    let server = fs::metadata(format!("/proc/{}", mount.keeper)).unwrap();
    assert_eq!(server.uid(), SERVICE_USER);
    host.fails(
        "mount base jail/disk --read-only",
        BUSY,
        "something is mounted",
    );
    mount.stop();
    assert!(is_empty());
    host.ok("snapshot disk written");
    assert_eq!(&host.export("written")[..3], b"new");

    // The helper cleans up after a server that is killed. If it is killed too, the next one does.
    drop(host.mount(&line));
    wait_until("the mount to be taken away", is_empty);
    let diagnosis = host.attempt("doctor").1.to_string();
    assert!(diagnosis.contains("jail/disk"), "{diagnosis}");

    // Without an owner, not even root can see that the mount is dead.
    for line in [&line, "disk jail/disk"] {
        let mount = host.mount(line);
        let children = descendants(mount.keeper);
        signal(mount.keeper, Signal::STOP);
        for &process in &children {
            signal(process, Signal::KILL);
        }
        drop(mount);
        wait_until("their end", || !children.iter().copied().any(is_alive));
        assert!(!is_empty());
        host.mount(line).stop();
        fs::remove_file(host.path("jail/disk")).unwrap();
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "becoming another user takes root")]
fn an_export_is_not_given_to_whoever_has_taken_its_name_in_a_shared_folder() {
    let host = with_jail(packaged::host());
    fs::create_dir(host.path("tmp")).unwrap();
    fs::set_permissions(host.path("tmp"), Permissions::from_mode(0o1777)).unwrap();
    tool(&mut as_user(JAILED_USER, &host.path("tmp"), "touch taken"));

    host.fails("export base tmp/taken", USAGE, "another user");
    assert!(fs::read(host.path("tmp/taken")).unwrap().is_empty());
    for _ in 0..2 {
        host.ok("export base tmp/free");
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn any_user_can_read_a_shared_mount_and_only_its_owner_any_other() {
    let host = with_jail(packaged::host());
    let _shared = host.mount("base shared --read-only --shared");
    let _private = host.mount(&format!(
        "base private --read-only --owner {JAILED_USER}:{JAILED_USER}"
    ));
    let can_read = |user, file| {
        let mut read = as_user(user, &host.path(""), &format!("head -c 1 {file}"));
        read.output().unwrap().status.success()
    };
    assert!(can_read(JAILED_USER, "shared") && can_read(JAILED_USER + 1, "shared"));
    assert!(can_read(JAILED_USER, "private") && !can_read(JAILED_USER + 1, "private"));
    host.fails("mount disk file --shared", USAGE, "--read-only");
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "becoming another user takes root")]
fn resize_says_when_a_guest_was_not_told() {
    let host = with_jail(packaged::host());
    assert!(host.ok("resize disk 9M")["guest_told"].is_null());

    let server = host.serve("disk");
    let client = server.connect();
    assert_eq!(host.ok("resize disk 10M")["guest_told"], false);
    drop((client, server));

    let server = host.serve("disk --firecracker-api jail/api --drive-id root");
    let mut client = server.connect();
    client.read_all();
    host.fails("resize disk 11M", FAILED, "its guest was not told");
    assert_eq!(client.read_capacity(), 11 * MIB);
}
