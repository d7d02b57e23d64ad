//! Exported tars and images give back the files that went in.

use std::fs;

use rustix::fs::XattrFlags;
use serde_json::{Value, json};
use snapblk_tests::host::Host;
use snapblk_tests::{BLOCK, MIB};

use super::trees::{self, Mounted, assert_same_files, random_work};
use super::{changes, edit_image};
use crate::containers::images;
use crate::exit::*;

/// Lets the user 1234 read a file, in the form that `setxattr` takes.
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\xd2\x04\0\0\
    \x04\0\x04\0\xff\xff\xff\xff\x10\0\x04\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn an_exported_image_unpacks_and_imports_to_the_same_files() {
    let host = Host::default();
    images::greeter(
        &host,
        "greeter",
        &[
            "--config.env=A=b",
            "--config.workingdir=/a",
            "--config.cmd=run",
            "--config.user=12:34",
            "--config.stopsignal=SIGINT",
        ],
    );
    let image = host.ok("import oci:layout:greeter base --size 128M")["image"].take();
    host.ok("create disk --from base");
    let _server = host.mount("disk disk.img");
    let mounted = Mounted::new(&host, "disk.img", 0);
    let work = |script: &str, snapshot: &str| {
        host.shell(&format!("cd disk.img.top; {script}"));
        host.shell("sync -f disk.img.top");
        host.ok(&format!("snapshot disk {snapshot}"));
    };

    rustix::fs::setxattr(
        mounted.0.join("hello"),
        "system.posix_acl_access",
        ACL,
        XattrFlags::empty(),
    )
    .unwrap();
    rustix::fs::setxattr(
        mounted.0.join("hello"),
        "user.bytes",
        b"\0\n=\xff",
        XattrFlags::empty(),
    )
    .unwrap();
    let long = "n".repeat(200);
    let first = format!(
        "mkdir -p gone/inner to-file {long}; touch gone/inner/file to-file/file to-folder; echo 1 > {long}/{long}; \
         mkfifo pipe; echo 1 | dd of=sparse bs=1M seek=20; touch -d '1960-01-01 0:0:0.25' old; chown 3000000 old"
    );
    work(&format!("{first}; {}", random_work(1, 80)), "one");
    let second = format!(
        "rm -r gone to-file to-folder; touch to-file; mkdir to-folder; ln {long}/{long} link"
    );
    work(&format!("{second}; {}", random_work(2, 80)), "two");
    let expected = trees::in_kernel(&host, "two", 0);

    host.ok("export two oci:out:whole");
    host.ok("export two oci:out:layered --since one");
    for tag in ["whole", "layered"] {
        host.shell(&format!("umoci unpack --image out:{tag} {tag}"));
        assert_same_files(&trees::read(&host.path(format!("{tag}/rootfs"))), &expected);

        let imported = host.ok(&format!("import oci:out:{tag} {tag}"));
        for setting in ["env", "workdir", "entrypoint", "cmd"] {
            assert_eq!(imported["image"][setting], image[setting]);
        }
        assert_eq!(changes(&host, "two", tag), [""; 0]);
    }
    let config = host.shell("skopeo inspect --config oci:out:whole");
    let config: Value = serde_json::from_str(&config).unwrap();
    assert_eq!(config["config"]["User"], "12:34");
    assert_eq!(config["config"]["StopSignal"], "SIGINT");

    host.ok("export two two.tar");
    host.ok("import two.tar again");
    assert_eq!(changes(&host, "two", "again"), [""; 0]);
}

#[test]
fn a_tar_of_changes_has_only_those_and_their_folders() {
    let host = Host::default();
    host.shell("mkdir -p tree/a/gone tree/b; touch tree/a/gone/file tree/a/kept tree/b/kept");
    host.ok("import tree one");
    host.shell("rm -r tree/a/gone; echo new > tree/a/new");
    host.ok("import tree two");
    assert_eq!(
        host.ok("export two changes.tar --since one")["data_bytes"],
        4
    );
    assert_eq!(
        host.shell("tar -tf changes.tar"),
        "a/.wh.gone\n./\na/\na/new\n"
    );

    let piped = host.command("export two - --since one").output().unwrap();
    assert_eq!(piped.stdout, fs::read(host.path("changes.tar")).unwrap());
    host.fails(
        "export two disk.img --since one",
        USAGE,
        "--since writes files",
    );

    host.shell("touch tree/b/.wh.kept");
    host.ok("import tree three");
    host.ok("export three whole.tar");
    host.fails(
        "export three changes.tar --since two",
        UNSUPPORTED,
        "would mean a whiteout",
    );
}

#[test]
fn a_moved_folder_brings_the_other_names_of_its_files() {
    check_moved_folder("true", "ln a b; unlink a");
    check_moved_folder(
        "mkdir tree/b; echo other > tree/b/f",
        "rm b/f; rmdir b; ln a b; unlink a",
    );
}

/// The requests of `debugfs` move `a` to `b`.
fn check_moved_folder(set_up: &str, requests: &str) {
    let host = Host::default();
    host.shell("mkdir -p tree/a tree/c; echo 1 > tree/a/f; ln tree/a/f tree/c/g");
    host.shell(set_up);
    host.shell("mke2fs -q -t ext4 -b 4096 -d tree fs.img 16M");
    host.ok("import fs.img one");
    host.ok("create disk --from one");
    let before = fs::read(host.path("fs.img")).unwrap();
    edit_image(&host, requests);
    let after = fs::read(host.path("fs.img")).unwrap();
    let server = host.serve("disk");
    let mut client = server.connect();
    for (block, (old, new)) in before.chunks(BLOCK).zip(after.chunks(BLOCK)).enumerate() {
        if old != new {
            client.write(block * BLOCK, new);
        }
    }
    host.ok("snapshot disk two");

    host.ok("export two changes.tar --since one");
    let listing = host.shell("tar -tvf changes.tar");
    assert!(listing.contains("c/g link to b/f"), "{listing}");
}

#[test]
fn holes_are_filled_only_so_far_and_a_sparse_entry_has_a_made_up_name() {
    let host = Host::default();
    host.shell("mkdir tree; for n in $(seq 10 40); do truncate -s 16M tree/$n; done");
    host.shell("mke2fs -q -t ext4 -b 4096 -d tree fs.img 16M");
    host.ok("import fs.img holes");
    host.ok("export holes holes.tar");
    let tar = fs::File::open(host.path("holes.tar")).unwrap();
    assert!(tar.metadata().unwrap().len() < 257 * MIB as u64);

    // This reader knows nothing of the format, and must not take the map for the file.
    let mut archive = tar::Archive::new(tar);
    let entries = archive.entries_with_seek().unwrap();
    let paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path().unwrap().into_owned()));
    assert!(paths.contains(&"GNUSparseFile.0/40".into()), "{paths:?}");
    assert!(host.shell("tar -tvf holes.tar 40").contains(" 16777216 "));
}

#[test]
fn a_failed_export_leaves_a_valid_layout() {
    let host = Host::default();
    host.import("noise", &[1; 4096]);
    host.fails("export noise oci:out:tag", UNSUPPORTED, "no filesystem");
    assert_eq!(host.shell("umoci list --layout out"), "");
}

#[test]
fn a_tag_moves_and_leaves_the_layouts_other_images() {
    let host = Host::default();
    images::greeter(&host, "greeter", &[]);
    host.ok("import oci:layout:greeter base");
    host.shell("chmod 640 layout/index.json");
    host.ok("export base oci:layout:copy");
    host.ok("export base oci:layout:copy");
    assert_eq!(host.shell("stat -c %a layout/index.json"), "640\n");
    let index: Value = serde_json::from_str(&host.shell("cat layout/index.json")).unwrap();
    let entries = index["manifests"].as_array().unwrap().iter();
    let tags =
        entries.map(|entry| entry["annotations"]["org.opencontainers.image.ref.name"].clone());
    assert_eq!(Value::from_iter(tags), json!(["greeter", "copy"]));

    host.fails("export base oci:.:copy", USAGE, "no OCI image layout");
    host.fails("export base oci:new:", USAGE, "is no tag");
}

#[test]
fn an_explicit_format_wins_over_the_name() {
    let host = Host::default();
    host.import("base", &[1; 4096]);
    for name in ["disk.tar", "oci:disk"] {
        host.ok(&format!("export base {name} --format raw"));
        assert_eq!(fs::read(host.path(name)).unwrap(), [1; 4096]);
    }
}
