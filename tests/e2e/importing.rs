//! Images and folders in, images out.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use snapblk_tests::host::{Host, files_in};
use snapblk_tests::process::{Process, descendants, is_alive, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, guest, noise};

use crate::exit::*;

#[test]
fn data_that_is_only_in_the_page_cache_is_not_taken_for_a_hole() {
    let host = Host::default();
    let (file, places) = (
        File::create(host.path("sparse")).unwrap(),
        [0, (5 << 30) + 512, (1 << 40) - 2 * BLOCK as u64],
    );
    file.set_len(1 << 40).unwrap();
    rustix::fs::fallocate(
        &file,
        rustix::fs::FallocateFlags::empty(),
        5 << 30,
        MIB as u64,
    )
    .unwrap();
    places
        .iter()
        .for_each(|&at| file.write_all_at(&noise(at, 2 * BLOCK), at).unwrap());
    assert_eq!(host.ok("import sparse base")["data_bytes"], 7 * BLOCK);

    // The overlay is never flushed, and its server is killed.
    host.ok("create disk --from base");
    host.serve("disk")
        .connect()
        .write(9 << 30, &noise(9 << 30, 2 * BLOCK));
    host.ok("snapshot disk later");
    host.ok("export later out");
    let out = File::open(host.path("out")).unwrap();
    assert_eq!(out.metadata().unwrap().len(), 1 << 40);
    assert!(out.metadata().unwrap().blocks() * 512 < MIB as u64);
    for at in places.into_iter().chain([9 << 30]) {
        let mut bytes = vec![0; 2 * BLOCK];
        out.read_exact_at(&mut bytes, at).unwrap();
        assert_same(&bytes, &noise(at, 2 * BLOCK));
    }
}

#[test]
fn an_image_is_padded_to_whole_sectors_and_never_cut_off() {
    let host = Host::default();
    let mut image = noise(1, 5000);
    assert_eq!(host.import("odd", &image)["size_bytes"], 5120);
    host.fails("import import.img short --size 4K", USAGE, "cut off");
    host.ok("import import.img long --size 1M");
    image.resize(MIB, 0);
    assert_same(&host.export("odd"), &image[..5120]);
    assert_same(&host.export("long"), &image);
    fs::write(host.path("empty"), "").unwrap();
    host.fails("import empty none", USAGE, "not 0 bytes");
}

#[test]
fn a_foreign_or_compressed_image_is_never_taken_for_a_raw_one() {
    let host = Host::default();
    fs::write(host.path("raw"), noise(1, MIB)).unwrap();
    let convert = |format| format!("qemu-img convert -O {format} raw foreign");
    for (make, what) in [
        (convert("qcow2"), "qcow2"),
        (convert("vmdk"), "VMDK"),
        (convert("vmdk -o subformat=monolithicFlat"), "VMDK"),
        (convert("vdi"), "VDI"),
        (convert("vhdx"), "VHDX"),
        (convert("vpc"), "VHD"),
        (convert("vpc -o subformat=fixed"), "VHD"),
        ("gzip <raw >foreign".into(), "gzip"),
        ("xz <raw >foreign".into(), "xz"),
        ("bzip2 <raw >foreign".into(), "bzip2"),
        ("zstd <raw >foreign".into(), "zstd"),
    ] {
        tool(
            Command::new("sh")
                .args(["-c", &make])
                .current_dir(host.path("")),
        );
        let error = host.fails("import foreign image", USAGE, what);
        assert!(error["message"].as_str().unwrap().contains("--format raw"));
    }
    assert!(host.names("").is_empty() && files_in(host.root.join("layers")).is_empty());
    host.ok("import foreign image --format raw");
    assert!(
        host.export("image")
            .starts_with(&fs::read(host.path("foreign")).unwrap())
    );
}

#[test]
fn a_folder_becomes_a_sound_filesystem_whatever_its_names() {
    let host = Host::default();
    let tree = host.path(std::ffi::OsStr::from_bytes(b"-tree, \xff"));
    fs::create_dir_all(tree.join("déjà vu")).unwrap();
    fs::write(tree.join("déjà vu/file"), "hello").unwrap();
    fs::write(tree.join("large"), noise(1, 20 * MIB)).unwrap();
    tool(host.command("import").arg(&tree).arg("base"));
    let image = guest::check_filesystem(&host, "base", false);
    assert_eq!(
        tool(
            Command::new("debugfs")
                .args(["-R", "cat \"/déjà vu/file\""])
                .arg(image)
        ),
        "hello"
    );

    fs::rename(tree, host.path("tree")).unwrap();
    host.fails("import tree tight --size 16M", USAGE, "do not fit");
    host.fails("import . itself", USAGE, "the root lies inside it");
    assert_eq!(fs::read_dir(host.root.join("layers")).unwrap().count(), 2);
}

#[test]
fn an_image_goes_through_a_pipe_or_a_file_in_either_format() {
    let (mut image, host) = (noise(1, 3 * MIB + 512), Host::default());
    image[BLOCK..2 * MIB].fill(0);
    host.import("base", &image);
    for format in ["raw", "vhs"] {
        let mut export = Process::spawn(
            host.command(&format!("export base - --json --format {format}"))
                .stdout(Stdio::piped())
                .stderr(Stdio::null()),
        );
        tool(
            host.command(&format!("import - {format}"))
                .stdin(export.0.stdout.take().unwrap()),
        );
        assert!(export.wait().success());
        assert_same(&host.export(format), &image);
    }
    host.ok("export base one.vhs");
    host.ok("import one.vhs copy");
    assert_same(&host.export("copy"), &image);

    let whole = fs::read(host.path("one.vhs")).unwrap();
    assert!(whole.len() < MIB + 5 * BLOCK);
    fs::write(host.path("cut.vhs"), &whole[..whole.len() - 100]).unwrap();
    host.fails("import cut.vhs cut", CORRUPT, "cut.vhs");
}

#[test]
fn an_interrupted_import_leaves_no_name_and_no_process() {
    for signal in [Signal::INT, Signal::KILL] {
        let host = Host::default();
        let mut import = Process::spawn(host.command("import - base").stdin(Stdio::piped()));
        let mut input = import.0.stdin.take().unwrap();
        std::io::Write::write_all(&mut input, &noise(1, 4 * MIB)).unwrap();
        let helpers = descendants(import.id());
        assert_eq!(helpers.len(), 1);
        import.signal(signal);
        import.wait();
        // A pipe's writer is interrupted too, and what it had sent must not pass for the whole image.
        drop(input);
        wait_until("the snapshotter to exit", || !is_alive(helpers[0]));
        assert!(host.names("").is_empty());
        assert_eq!(fs::read_dir(host.root.join("layers")).unwrap().count(), 0);
    }
}
