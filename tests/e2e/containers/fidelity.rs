//! What an image holds is what e2fsprogs and a guest's kernel find in the filesystem.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use snapblk_tests::host::Host;
use snapblk_tests::process::tool;
use snapblk_tests::{BLOCK, MIB, assert_same, guest, noise};
use tar::EntryType::{Block, Char, Directory, Fifo, Link, Regular, Symlink};

use super::images::{Layer, build, busybox_layer};
use super::{debugfs, unprivileged};

/// `cap_net_raw` and two more, chosen so that the value has a newline and NULs in it.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\x0a\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// `user::rwx`, `user:7:r--`, `group::---`, `mask::r--` and `other::---`.
pub const ACL: &[u8] =
    b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x02\0\x04\0\x07\0\0\0\x04\0\0\0\xff\xff\xff\xff\
    \x10\0\x04\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";
pub const ODD_NAMES: [&[u8]; 5] = [
    "déjà vu 日本".as_bytes(),
    b"\xff\xfe",
    b"a\"b'c\\",
    b"two\nlines",
    &[b'n'; 255],
];
/// With names this long, enough for two levels of index.
const CROWD: usize = 8000;

fn layers() -> Vec<Vec<u8>> {
    let (mut lower, mut upper) = (Layer::new(), Layer::new());
    lower.pax(&[
        ("uid", b"100000"),
        ("gid", b"4000000000"),
        ("mtime", b"4102444800.5"),
    ]);
    lower.entry(Regular, "t/setuid", b"program", |header| {
        header.set_mode(0o6711)
    });
    lower
        .pax(&[("mtime", b"-86400")])
        .entry(Directory, "t/sticky", b"", |header| header.set_mode(0o1777));
    lower
        .entry(Directory, "t/closed", b"", |header| header.set_mode(0))
        .file("t/closed/in", "within");
    lower
        .link(Link, "t/link", "t/setuid")
        .link(Link, "t/doomed", "t/setuid");
    lower
        .link(Symlink, "t/short", "s".repeat(59))
        .link(Symlink, "t/long", "l".repeat(60));
    for (kind, path, major, minor) in [
        (Char, "t/null", 1, 3),
        (Block, "t/nvme", 259, 70_000),
        (Fifo, "t/fifo", 0, 0),
    ] {
        lower.entry(kind, path, b"", |header| {
            header
                .set_device_major(major)
                .and_then(|()| header.set_device_minor(minor))
                .unwrap();
        });
    }
    lower.pax(&[
        ("SCHILY.xattr.security.capability", CAPABILITY),
        ("SCHILY.xattr.system.posix_acl_access", ACL),
        ("SCHILY.xattr.user.large", &noise(1, 3000)),
        ("SCHILY.xattr.user.empty", b""),
        ("SCHILY.xattr.trusted.é", b"accent"),
        ("SCHILY.xattr.com.apple.quarantine", b"dropped"),
    ]);
    lower.file("t/ping", "");
    for name in ODD_NAMES {
        lower.file([b"odd/", name].concat(), name);
    }
    for number in 0..CROWD {
        lower.file(format!("crowd/é{number:0250}"), "");
    }
    lower.file(format!("{}deep", "folder/".repeat(100)), "deep");
    lower
        .file("w/gone/file", "")
        .file("w/opaque/old", "")
        .file("w/replaced", "old");
    upper
        .file("t/.wh.doomed", "")
        .file("w/.wh.gone", "")
        .file("w/replaced", "new");
    upper
        .file("w/opaque/new", "")
        .file("w/opaque/.wh..wh..opq", "");
    vec![lower.bytes(), upper.bytes()]
}

#[test]
fn an_ordinary_user_keeps_owners_devices_xattrs_and_odd_names() {
    let host = Host::default();
    build(&host, "app", &layers(), &[]);
    tool(&mut unprivileged(&host, "import oci:layout base"));
    tool(&mut unprivileged(&host, "export base image"));
    let image = host.path("image");
    host.shell("e2fsck -fn image");
    for (request, facts) in [
        (
            "stat t/setuid",
            &[
                "Mode: 06711",
                "User: 100000",
                "Group: -294967296",
                "Links: 2",
            ][..],
        ),
        ("stat t/setuid", &["mtime: 0xf4865700:77359401"]),
        (
            "stat t/sticky",
            &[
                "Type: directory",
                "Mode: 01777",
                "mtime: 0xfffeae80:00000000",
            ],
        ),
        ("stat t/null", &["character special", "number: 01:03"]),
        ("stat t/nvme", &["block special", "number: 259:70000"]),
        ("stat t/fifo", &["FIFO"]),
        ("stat t/short", &[&format!("dest: \"{}\"", "s".repeat(59))]),
        ("cat t/long", &[&"l".repeat(60)]),
        ("cat t/closed/in", &["within"]),
        ("cat w/replaced", &["new"]),
        (&format!("cat {}deep", "folder/".repeat(100)), &["deep"]),
        (
            "ea_list t/ping",
            &["user.empty (0)", "accent", "system.posix_acl_access"],
        ),
        ("htree crowd", &["Indirect levels: 1"]),
        ("stats -h", &["has_journal"]),
    ] {
        let said = debugfs(&image, request)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        assert!(
            facts.iter().all(|fact| said.contains(fact)),
            "{request}: no {facts:?} in {said:.2000}"
        );
    }
    for (name, value) in [
        ("security.capability", CAPABILITY),
        ("user.large", &noise(1, 3000)),
    ] {
        debugfs(
            &image,
            &format!("ea_get -f {} t/ping {name}", host.path("value").display()),
        );
        assert_eq!(fs::read(host.path("value")).unwrap(), value);
    }
    let found = host.shell("mkdir out; debugfs -R 'rdump w odd out' image; cd out; find w | sort");
    assert_eq!(found, "w\nw/opaque\nw/opaque/new\nw/replaced\n");
    for name in ODD_NAMES {
        assert_eq!(
            fs::read(host.path("out/odd").join(OsStr::from_bytes(name))).unwrap(),
            name
        );
    }
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_guest_finds_it_all_changes_it_and_grows_it_while_mounted() {
    let host = Host::default();
    let tools = busybox_layer(&host, &["/usr/bin/tar", "/sbin/resize2fs"]);
    build(&host, "app", &[vec![tools], layers()].concat(), &[]);
    host.ok("import oci:layout base --size 200M");
    host.ok("create disk --from base --size 20G");
    let script = "cd /t
        stat -c '%n %A %u %g %Y %h %t:%T' link sticky nvme
        /usr/bin/tar --xattrs --acls -cf - ping | /usr/bin/tar --xattrs --xattrs-include='*' --acls -tvvf - | sed 1d | sort
        find /crowd -size 0 | wc -l
        cat /odd/* | wc -c
        rm -r /w ping /crowd/*00; touch /crowd/new
        /usr/bin/resize2fs /dev/vda >&2
        df -m / | awk 'END { print ($2 > 19000) }'";
    let said = guest::run(&host, "disk", script);
    let expected = [
        "link -rws--s--x 100000 4000000000 4102444800 2 0:0",
        "sticky drwxrwxrwt 0 0 -86400 2 0:0",
        "nvme brwxr-xr-x 0 0 0 1 103:11170",
        "a: user::rwx,user:7:r--,group::---,mask::r--,other::---",
        "x: 0 user.empty",
        "x: 20 security.capability",
        "x: 3000 user.large",
        "x: 44 system.posix_acl_access",
        "x: 6 trusted.é",
        &CROWD.to_string(),
        &ODD_NAMES.concat().len().to_string(),
        "1",
    ];
    assert_eq!(said.lines().map(str::trim).collect::<Vec<_>>(), expected);
    host.ok("snapshot disk after");
    guest::check_filesystem(&host, "after", false);
}

#[test]
fn holes_and_scattered_blocks_come_through_each_format_of_tar() {
    let host = Host::default();
    // More pieces than one level of an extent tree holds.
    let (file, name) = (File::create(host.path("file")).unwrap(), "n".repeat(150));
    (0..1500).for_each(|n| {
        file.write_all_at(&noise(n, 700), n * 2 * BLOCK as u64 + 1000)
            .unwrap()
    });
    file.set_len(13 * MIB as u64 + 1).unwrap();
    host.shell(&format!(
        "mv file {name}; ln -s {name} link; mkdir -p folder/inner"
    ));
    for options in [
        "--format=gnu -S",
        "--format=posix -S --hole-detection=raw",
        "--format=gnu -V label",
        "--format=posix -S --sparse-version=0.0 --hole-detection=raw",
        "--format=posix -S --sparse-version=0.1 --hole-detection=raw",
        "--format=gnu -g gnu.snar",
        "--format=posix -g posix.snar",
    ] {
        host.shell(&format!("tar {options} -cf tar folder {name} link"));
        host.ok("import tar base");
        let image = guest::check_filesystem(&host, "base", false);
        debugfs(
            &image,
            &format!("dump {name} {}", host.path("copy").display()),
        );
        assert_same(
            &fs::read(host.path("copy")).unwrap(),
            &fs::read(host.path(&name)).unwrap(),
        );
        assert_eq!(debugfs(&image, "cat link"), name);
        host.ok("rm base");
    }
}

#[test]
fn a_filesystem_of_any_size_is_sound_and_can_be_grown() {
    let host = Host::default();
    fs::write(host.path("tar"), Layer::new().file("hello", "hi").bytes()).unwrap();
    // Tiny, a last group too short for its tables, one just long enough, and two blocks of descriptors.
    for size in ["5M", "131076K", "130M", "16500M"] {
        host.ok(&format!("import tar base --size {size}"));
        guest::check_filesystem(&host, "base", false);
        host.shell("truncate -s 20G check.img; resize2fs check.img; e2fsck -fn check.img");
        assert!(
            debugfs(&host.path("check.img"), "stats -h").contains(" 5242880\n"),
            "{size}"
        );
        host.ok("rm base");
    }
}

#[test]
fn a_file_may_span_block_groups() {
    let host = Host::default();
    let data = noise(1, 140 * MIB);
    fs::write(host.path("tar"), Layer::new().file("large", &data).bytes()).unwrap();
    host.ok("import tar base --size 160M");
    let image = guest::check_filesystem(&host, "base", false);
    debugfs(
        &image,
        &format!("dump large {}", host.path("copy").display()),
    );
    assert_same(&fs::read(host.path("copy")).unwrap(), &data);
}
