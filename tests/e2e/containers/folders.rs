//! A folder becomes the filesystem that its tar would, whoever imports it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use rustix::fs::{Mode, OFlags, XattrFlags};
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;
use snapblk_tests::{MIB, assert_same, guest, noise};

use super::fidelity::{ACL, ODD_NAMES};
use super::{assert_nothing_is_left, debugfs, unprivileged};
use crate::exit::USAGE;

/// Makes the folder `tree`, with every kind of file that this user can make and a tar can hold.
fn make_varied_folder(host: &Host) {
    host.shell(
        "mkdir -p tree/sub/empty tree/odd; cd tree
        echo hello >file; ln file sub/link; : >nothing; mkfifo fifo
        ln -s file symlink; ln -P symlink sub/symlink; ln -s $(printf %0200d 0) long
        touch -d '2100-01-01 00:00:00.5 UTC' future; touch -d '1969-12-31 UTC' past
        echo ordinary >.wh.file; chmod 1777 sub",
    );
    let tree = host.path("tree");
    for name in ODD_NAMES {
        fs::write(tree.join("odd").join(OsStr::from_bytes(name)), name).unwrap();
    }
    let sparse = File::create(tree.join("sparse")).unwrap();
    for offset in [1000, 5 * MIB as u64 + 1] {
        sparse
            .write_all_at(&noise(offset, 2 * MIB), offset)
            .unwrap();
    }
    sparse.set_len(9 * MIB as u64 + 1).unwrap();

    let set_xattr = |path: &str, name: &str, value: &[u8]| {
        rustix::fs::lsetxattr(tree.join(path), name, value, XattrFlags::empty()).unwrap();
    };
    set_xattr("file", "user.large", &noise(1, 3000));
    set_xattr("file", "user.empty", b"");
    set_xattr("past", "system.posix_acl_access", ACL);
    set_xattr("fifo", "system.posix_acl_access", ACL);
    set_xattr("sub", "system.posix_acl_default", ACL);
    if rustix::process::geteuid().is_root() {
        host.shell(
            "cd tree; mknod null c 1 3; mknod nvme b 259 70000; chown -h 100000:70000 file symlink",
        );
        set_xattr("symlink", "trusted.note", b"on a symlink");
    }
    host.shell("chmod 6711 tree/file");
}

#[track_caller]
fn assert_stat_shows(image: &Path, path: &str, fact: &str) {
    let said = debugfs(image, &format!("stat {path}"));
    let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(said.contains(fact), "{path}: no {fact:?} in {said}");
}

/// All that `debugfs` says about the names, inodes and contents below the root folder.
fn describe(host: &Host, image: &Path) -> String {
    let mut requests = String::from("stat /\nls\nls sub\nls odd\nea_get -x file user.large\n");
    for inode in 11..50 {
        requests += &format!("stat <{inode}>\nea_list <{inode}>\n");
    }
    requests += "cat file\ncat long\ncat .wh.file\n";
    let script = host.path("requests");
    fs::write(&script, requests).unwrap();
    tool(Command::new("debugfs").arg("-f").arg(script).arg(image))
}

#[test]
fn a_folder_gives_the_same_filesystem_as_its_tar() {
    let host = Host::default();
    make_varied_folder(&host);
    host.shell("tar -C tree --format=posix --sparse --xattrs --xattrs-include='*' -cf tar .");
    let [from_tar, from_folder] = ["tar", "tree"].map(|source| {
        host.ok(&format!("import {source} {source}"));
        let image = guest::check_filesystem(&host, source, false);
        assert_stat_shows(&image, "future", "mtime: 0xf4865700:77359401");
        assert_stat_shows(&image, "sub/symlink", "Links: 2");
        assert_stat_shows(&image, "sub", "system.posix_acl_default");
        let copy = host.path("copy");
        debugfs(&image, &format!("dump sparse {}", copy.display()));
        assert_same(
            &fs::read(copy).unwrap(),
            &fs::read(host.path("tree/sparse")).unwrap(),
        );
        describe(&host, &image)
    });
    assert_eq!(from_folder, from_tar);
}

#[test]
fn a_fifo_keeps_its_hard_links_although_gnu_tar_splits_them() {
    let host = Host::default();
    host.shell("mkdir tree; mkfifo tree/a; ln tree/a tree/b");
    host.ok("import tree base");
    let image = guest::check_filesystem(&host, "base", false);
    assert_stat_shows(&image, "b", "Links: 2");
}

#[test]
fn an_ordinary_user_keeps_the_top_folders_attributes_and_leaves_sockets_out_as_tar_does() {
    let host = Host::default();
    host.shell(
        "mkdir -m 750 tree; mkdir -m 400 tree/unsearchable tree/sibling; echo hi >tree/hello",
    );
    UnixListener::bind(host.path("tree/socket")).unwrap();
    tool(&mut unprivileged(&host, "import tree base"));
    tool(&mut unprivileged(&host, "export base image"));
    host.shell("e2fsck -fn image");
    let image = host.path("image");
    let owner = format!("User: {} ", host.shell("stat -c %u tree").trim());
    assert_stat_shows(&image, "/", "Mode: 0750");
    assert_stat_shows(&image, "/", &owner);
    assert_stat_shows(&image, "hello", &owner);
    assert_stat_shows(&image, "unsearchable", "Mode: 0400");
    assert!(!debugfs(&image, "ls").contains("socket"));
}

#[test]
fn a_file_or_folder_that_cannot_be_read_is_named() {
    let host = Host::default();
    host.shell("mkdir -p tree/sub/closed; echo hi >tree/sub/secret");
    for path in ["sub/closed", "sub/secret"] {
        host.shell(&format!("chmod 0 tree/{path}"));
        let output = unprivileged(&host, "import tree base").output().unwrap();
        host.shell(&format!("chmod 700 tree/{path}"));
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{said}");
        let expected = format!("cannot read {path:?}: Permission denied");
        assert!(said.contains(&expected), "{said}");
    }
    assert_nothing_is_left(&host);
}

#[test]
fn a_symlink_out_of_the_folder_stays_a_symlink() {
    let host = Host::default();
    host.shell(
        "mkdir tree outside; echo secret >outside/file
        ln -s ../outside tree/folder; ln -s ../outside/file tree/file; ln -s tree alias",
    );
    // The source itself may be a symlink.
    host.ok("import alias base");
    let image = guest::check_filesystem(&host, "base", false);
    assert_stat_shows(&image, "folder", r#"dest: "../outside""#);
    assert_stat_shows(&image, "file", r#"dest: "../outside/file""#);
}

#[test]
fn a_folder_deeper_than_any_path_needs_few_descriptors() {
    const DEPTH: usize = 200;
    let host = Host::default();
    let name = "n".repeat(30);
    fs::create_dir(host.path("tree")).unwrap();
    let mut folder = File::open(host.path("tree")).unwrap();
    for _ in 0..DEPTH {
        rustix::fs::mkdirat(&folder, &name, Mode::RWXU).unwrap();
        let below = rustix::fs::openat(&folder, &name, OFlags::CLOEXEC, Mode::empty());
        folder = below.unwrap().into();
        let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&folder, "file", flags, Mode::RWXU).unwrap();
        rustix::io::write(file, b"deep").unwrap();
    }
    tool(&mut host.wrapped(&["prlimit", "--nofile=64"], "import tree base"));
    let image = guest::check_filesystem(&host, "base", false);
    let requests = format!("cd {name}\n").repeat(DEPTH) + "cat file\n";
    fs::write(host.path("requests"), requests).unwrap();
    let said = host.shell(&format!("debugfs -f requests {}", image.display()));
    assert!(said.ends_with("deep"), "{said}");
}

#[test]
fn a_disk_too_small_for_both_the_files_and_a_journal_goes_without_the_journal() {
    let host = Host::default();
    let bytes = noise(1, 3 * MIB / 2);
    fs::create_dir(host.path("tree")).unwrap();
    fs::write(host.path("tree/file"), &bytes).unwrap();

    // At 5M the journal fits, and it is the file that then finds no room.
    for (mib, has_journal) in [(2, false), (5, false), (7, true)] {
        host.ok(&format!("import tree base{mib} --size {mib}M"));
        let image = guest::check_filesystem(&host, &format!("base{mib}"), false);
        let features = debugfs(&image, "features");
        assert_eq!(features.contains("has_journal"), has_journal, "{mib} MiB");
        let copy = host.path("copy");
        debugfs(&image, &format!("dump file {}", copy.display()));
        assert_same(&fs::read(copy).unwrap(), &bytes);
    }
    host.fails("import tree tight --size 1M", USAGE, "do not fit");
}
