//! Filesystems of several layouts, some with a live journal, in which any block that is in use is corrupted.

#![no_main]

use std::fs;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use snapblk_fuzz::spoil;
use snapblk_snapshotter::fuzzing::read_files;

/// The unit in which an edit chooses its place.
const PIECE_BYTES: usize = 256;
const LAYOUTS: [&str; 4] = [
    "-t ext4 -b 1024 -O ^metadata_csum",
    "-t ext4 -b 1024 -O inline_data,ea_inode,^64bit",
    "-t ext3 -b 1024 -I 128",
    "-t ext4 -b 4096 -O ^has_journal",
];
/// Makes a filesystem with each kind of file and of map. If it has a journal, that has a block and a revocation.
const SCRIPT: &str = r#"
    mkdir -p tree/a/b tree/many
    echo short > tree/a/file; ln tree/a/file tree/a/b/link; ln -s a/b tree/near; mkfifo tree/pipe
    ln -s "$(printf 'a/../%.0s' $(seq 20))a/file" tree/far
    for n in $(seq 40); do : > tree/many/a-name-that-fills-the-folder-$n; done
    for n in 0 2 4 6 8 90; do echo $n | dd of=tree/sparse bs=4096 seek=$n conv=notrunc; done
    mke2fs -q $0 -N 80 -d tree image 2M
    head -c 300 /dev/zero | tr '\0' v > value
    printf 'ea_set a/file user.short 1\nea_set -f value a/file user.long\n' | debugfs -w -f - image
    block=$(debugfs -R 'bmap many 0' image)
    dd if=image of=copy bs=1024 skip=$block count=1
    printf 'jo\njw -b %s copy\njw -r 99\njc\n' $block | debugfs -w -f - image
"#;

struct Disk {
    bytes: Vec<u8>,
    /// Where the pieces start that are not all zeroes.
    used: Vec<usize>,
}

static DISKS: LazyLock<[Disk; 4]> = LazyLock::new(|| LAYOUTS.map(make_disk));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&layout, edits)) = input.split_first() else {
        return;
    };
    let disk = &DISKS[usize::from(layout) % DISKS.len()];
    let mut bytes = disk.bytes.clone();
    for [low, high, edit @ ..] in edits.as_chunks::<6>().0 {
        let piece = usize::from(u16::from_le_bytes([*low, *high])) % disk.used.len();
        spoil(&mut bytes[disk.used[piece]..][..PIECE_BYTES], edit);
    }
    read_files(&disk.bytes, &bytes);
});

fn make_disk(options: &str) -> Disk {
    let folder = tempfile::tempdir().unwrap();
    let mut make = Command::new("sh");
    make.args(["-c", SCRIPT, options]).current_dir(&folder);
    make.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap();

    let bytes = fs::read(folder.path().join("image")).unwrap();
    assert!(read_files(&bytes, &bytes), "{options}");
    let starts = (0..bytes.len()).step_by(PIECE_BYTES);
    let used = starts.filter(|&start| bytes[start..][..PIECE_BYTES] != [0; PIECE_BYTES]);
    Disk {
        used: used.collect(),
        bytes,
    }
}
