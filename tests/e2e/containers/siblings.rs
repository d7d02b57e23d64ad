//! Small images that have layers or files in common, and a check that an import of one is exact.

use snapblk_tests::host::Host;
use snapblk_tests::{MIB, guest, noise};
use tar::EntryType::{Directory, Link, Regular, Symlink};
use tar::Header;

use super::debugfs;
use super::images::{Layer, build};

/// The length of the files in [`base`].
pub const BASE_BYTES: usize = 8 * MIB;

/// A lower layer whose files have this time. `patch` changes one of them in the middle.
pub fn base(time: u64, patch: u8) -> Vec<u8> {
    let mut layer = Layer::new();
    for number in 0..8 {
        let mut bytes = noise(number, MIB);
        // One has a hole, and the patch leaves the length and both ends of another as they were.
        match number {
            0 => bytes[MIB / 2] ^= patch,
            1 => bytes[MIB / 4..MIB / 2].fill(0),
            _ => {}
        }
        layer.entry(Regular, format!("usr/lib/{number}.so"), &bytes, |header| {
            header.set_mtime(time)
        });
    }
    for number in 0..300 {
        layer.file(
            format!("usr/share/a-rather-long-name-{number}"),
            number.to_string(),
        );
    }
    layer.file("etc/secret", noise(99, 5000));
    layer
        .entry(Link, "etc/second-name", b"", link_to("usr/lib/2.so"))
        .entry(Symlink, "lib", b"", link_to("usr/lib"))
        .bytes()
}

/// An upper layer that adds a MiB, and replaces, deletes and links files of [`base`].
pub fn task(number: u64) -> Vec<u8> {
    Layer::new()
        .file("opt/task", noise(100 + number, MIB))
        .file("lib/added.so", "through a symlink")
        .file("usr/share/a-rather-long-name-7", "replaced")
        .file("etc/.wh.secret", "")
        .file("etc/.wh.second-name", "")
        .entry(Link, "opt/linked", b"", link_to("usr/lib/3.so"))
        .entry(Directory, "usr/share", b"", |header| header.set_mode(0o711))
        .bytes()
}

/// umoci reads only the last PAX header of an entry, so a target goes into the entry's own header.
fn link_to(target: &str) -> impl FnOnce(&mut Header) {
    move |header| header.set_link_name(target).unwrap()
}

/// Adds `a` and `b` on one base, `rebuilt` with other times, and `patched` with one other byte.
pub fn build_all(host: &Host) {
    build(host, "a", &[base(1, 0), task(0)], &[]);
    build(host, "b", &[base(1, 0), task(1)], &[]);
    build(host, "rebuilt", &[base(2, 0), task(0)], &[]);
    build(host, "patched", &[base(1, 1), task(0)], &[]);
}

/// Checks a snapshot with `e2fsck`, and compares its files with those that umoci unpacks from `builder`'s layout.
#[track_caller]
pub fn assert_exact(host: &Host, snapshot: &str, builder: &Host, tag: &str) {
    let image = guest::check_filesystem(host, snapshot, false);
    builder.shell(&format!(
        "rm -rf ours theirs; mkdir ours; umoci raw unpack --rootless --image layout:{tag} theirs"
    ));
    debugfs(
        &image,
        &format!("rdump / {}", builder.path("ours").display()),
    );
    builder.shell("rmdir ours/lost+found; diff -r --no-dereference ours theirs");
    let describe = |folder| {
        builder.shell(&format!(
            "cd {folder}; find . -type f -printf '%p %m %Ts\\n' | sort"
        ))
    };
    assert_eq!(describe("ours"), describe("theirs"));
}
