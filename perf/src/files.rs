//! `files` on a cold host, for a few changed files among many.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;

use snapblk_tests::host::{Host, number};
use snapblk_tests::noise;
use snapblk_tests::process::tool;

use crate::Options;
use crate::distant::Distant;
use crate::report::{Report, in_turns, time_ms};

const FILES: usize = 200_000;
const CHANGED_FILES: usize = 100;
const FILES_PER_FOLDER: usize = 100;
const FOLDERS_PER_PACKAGE: usize = 40;
/// Each file has this many bytes, which do not compress.
const FILE_BYTES: usize = 4000;

fn path_of(file: usize) -> String {
    let folder = file / FILES_PER_FOLDER;
    let package = folder / FOLDERS_PER_PACKAGE;
    format!("package-{package}/folder-{folder}/file-{file}")
}

/// It needs root, since a loop device changes the files.
pub fn measure(options: &Options, report: &mut Report) {
    let distant = Distant::new();
    let source = &distant.source;
    write_tar(source);
    source.ok("import files.tar base");
    fs::remove_file(source.path("files.tar")).expect("it was just made");
    let stored_bytes = number(&source.ok("push base")["uploaded_bytes"]) as f64;

    let scattered = (0..CHANGED_FILES).map(|step| step * (FILES / CHANGED_FILES) + step);
    push_changed(source, "scattered", scattered);
    push_changed(
        source,
        "together",
        (0..CHANGED_FILES).map(|step| FILES / 2 + 5 * step),
    );

    let file = path_of(FILES / 3);
    let rows = [
        (
            "diff, each file in another folder",
            "files diff base scattered".into(),
            "changes",
            CHANGED_FILES,
        ),
        (
            "diff, in five folders",
            "files diff base together".into(),
            "changes",
            CHANGED_FILES,
        ),
        (
            "ls of one file",
            format!("files ls scattered {file}"),
            "entries",
            1,
        ),
    ]
    .map(|(title, line, list, length): (&str, String, &str, usize)| {
        let [cold_ms, bytes, warm_ms] = in_turns(options.rounds, |_| {
            let host = distant.cold();
            let run = || assert_eq!(host.ok(&line)[list].as_array().map(Vec::len), Some(length));
            let before = distant.link.down.load(Relaxed);
            let cold_ms = time_ms(run);
            let bytes = distant.link.down.load(Relaxed) - before;
            [cold_ms, bytes as f64, time_ms(run)]
        });
        let share = 100.0 * bytes.median() / stored_bytes;
        let figures = vec![
            cold_ms.median(),
            cold_ms.spread(),
            bytes.median() / 1e6,
            share,
            warm_ms.median(),
        ];
        (title.to_owned(), figures)
    });
    report.table(
        &format!(
            "{CHANGED_FILES} changed files among {FILES}, in {:.0} MB",
            stored_bytes / 1e6
        ),
        &[
            "cold ms",
            "spread %",
            "MB fetched",
            "% of the snapshot",
            "ms again",
        ],
        &rows,
    );
}

fn write_tar(host: &Host) {
    let output = File::create(host.path("files.tar")).expect("there is room");
    let mut tar = tar::Builder::new(std::io::BufWriter::new(output));
    for file in 0..FILES {
        let mut header = tar::Header::new_gnu();
        header.set_size(FILE_BYTES as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_700_000_000 + file as u64);
        let data = noise(file as u64, FILE_BYTES);
        tar.append_data(&mut header, path_of(file), &data[..])
            .expect("there is room");
    }
    tar.into_inner()
        .and_then(|mut output| output.flush())
        .expect("there is room");
}

/// Overwrites these files in place, which changes no folder, and pushes a snapshot whose journal is live.
fn push_changed(host: &Host, name: &str, files: impl Iterator<Item = usize>) {
    host.ok(&format!("create {name}-disk --from base"));
    let server = host.mount(&format!("{name}-disk disk.img"));
    host.shell("mkdir -p top; mount -o loop disk.img top");
    for number in files {
        let path = host.path("top").join(path_of(number));
        let file = File::options()
            .write(true)
            .open(path)
            .expect("it was imported");
        file.write_all_at(b"changed", 0).expect("there is room");
        file.sync_all().expect("the disk works");
    }
    host.ok(&format!("snapshot {name}-disk {name} --push"));
    tool(Command::new("umount").arg(host.path("top")));
    server.stop();
}
