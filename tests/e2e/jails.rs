//! Reaching into a jail that only its own user can enter, from a root that a service user owns.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::process::Command;

use snapblk_tests::host::{Host, files_in};
use snapblk_tests::packaged::{self, SERVICE_USER};
use snapblk_tests::process::tool;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::{NOT_FOUND, USAGE};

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
