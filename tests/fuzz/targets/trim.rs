//! Filesystems of several layouts, whole or in a partition, whose superblock and tables are corrupted.

#![no_main]

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use snapblk_cache::host::process::path_for_others;
use snapblk_fuzz::archive::memory_file;
use snapblk_fuzz::spoil;
use snapblk_snapshotter::fuzzing::free_bytes;

const FILESYSTEM_BYTES: usize = 2 << 20;
const PARTITION_START: usize = 32 << 10;
const FILE_BYTES: usize = 300_000;
const FILE_FILL: u8 = 0xa7;
const LAYOUTS: [(&str, Option<&str>); 5] = [
    ("-t ext4 -b 4096 -O ^has_journal", None),
    (
        "-t ext4 -b 1024 -g 256 -O meta_bg,^resize_inode,^has_journal",
        None,
    ),
    ("-t ext2 -b 1024 -g 512", None),
    ("-t ext2 -b 2048", Some("label: dos")),
    ("-t ext2 -b 4096", Some("label: gpt\nfirst-lba: 34")),
];

struct Disk {
    bytes: Vec<u8>,
    /// Where its filesystem starts.
    start: usize,
    free: Vec<Range<usize>>,
}

static DISKS: LazyLock<[Disk; 5]> =
    LazyLock::new(|| LAYOUTS.map(|(options, label)| make_disk(options, label)));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&layout, edits)) = input.split_first() else {
        return;
    };
    let disk = &DISKS[usize::from(layout) % DISKS.len()];
    let mut bytes = disk.bytes.clone();
    // Each edit goes to the partition table, to the superblock, or to the descriptors and the bitmaps.
    let places = [
        440..1280,
        disk.start + 1024..disk.start + 1400,
        disk.start..disk.start + (64 << 10),
    ];
    for [place, edit @ ..] in edits.as_chunks::<5>().0 {
        spoil(&mut bytes[places[usize::from(*place) % 3].clone()], edit);
    }

    let free = free_bytes(&bytes);
    assert!(free.is_sorted_by(|earlier, later| earlier.end <= later.start));
    assert!(
        free.iter()
            .all(|range| range.start < range.end && range.end <= bytes.len())
    );

    // Whatever e2fsck accepts must still be whole after its trim.
    if !free.is_empty() && free != disk.free && is_sound(&bytes[disk.start..]) {
        for range in free {
            bytes[range].fill(0);
        }
        assert!(
            is_sound(&bytes[disk.start..]),
            "a trim has zeroed a block that is in use"
        );
    }
});

fn make_disk(options: &str, label: Option<&str>) -> Disk {
    let tree = tempfile::tempdir().unwrap();
    fs::write(tree.path().join("file"), vec![FILE_FILL; FILE_BYTES]).unwrap();
    let start = if label.is_some() { PARTITION_START } else { 0 };
    let image = memory_file();
    image
        .set_len((2 * start + FILESYSTEM_BYTES) as u64)
        .unwrap();

    if let Some(label) = label {
        let table = format!("{label}\n{},{}\n", start / 512, FILESYSTEM_BYTES / 512);
        let script = file_of(table.as_bytes());
        let script = File::open(path_for_others(&script)).unwrap();
        assert!(succeeds(
            Command::new("sfdisk")
                .arg(path_for_others(&image))
                .stdin(script)
        ));
    }
    let mut make = Command::new("mke2fs");
    make.args(options.split(' '))
        .arg(format!("-Eoffset={start},nodiscard"));
    make.arg("-d").arg(tree.path()).arg(path_for_others(&image));
    assert!(succeeds(make.arg(format!("{}k", FILESYSTEM_BYTES >> 10))));

    let bytes = fs::read(path_for_others(&image)).unwrap();
    let free = free_bytes(&bytes);
    assert!(!free.is_empty() && is_sound(&bytes[start..]), "{options}");
    Disk { bytes, start, free }
}

/// Whether `e2fsck` has no complaint, and the file reads as it should.
fn is_sound(filesystem: &[u8]) -> bool {
    let image = file_of(filesystem);
    let path = path_for_others(&image);
    let checked = Command::new("e2fsck")
        .arg("-fn")
        .arg(&path)
        .output()
        .unwrap();
    let read = Command::new("debugfs")
        .args(["-R", "cat file"])
        .arg(&path)
        .output()
        .unwrap();
    checked.status.success()
        && !String::from_utf8_lossy(&checked.stdout).contains("? no")
        && read.stdout == [FILE_FILL; FILE_BYTES]
}

fn file_of(bytes: &[u8]) -> File {
    let mut file = memory_file();
    file.write_all(bytes).unwrap();
    file
}

fn succeeds(command: &mut Command) -> bool {
    command.stdout(Stdio::null()).status().unwrap().success()
}
