//! Has `e2fsck` and `debugfs` judge an image, since they share no code with our writer.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::process::Command;

use snapblk_cache::host::process::path_for_others;
use snapblk_cache::model::block::BLOCK_BYTES;
use snapblk_snapshotter::fuzzing::{Inode, InodeKind, Listing};

use crate::archive::memory_file;
use crate::entry::SECOND;

/// Of a larger tree or file, only an even sample is read back.
const MAX_PATHS: usize = 32;
const MAX_BLOCKS: usize = 64;
/// The prefixes of the extended attributes that an import keeps.
const KEPT_XATTRS: [&str; 4] = ["user.", "trusted.", "security.", "system.posix_acl_"];

pub fn check_consistency(image: &File) {
    let output = Command::new("e2fsck")
        .arg("-fn")
        .arg(path_for_others(image))
        .output();
    let output = output.expect("e2fsprogs is installed");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success(),
        "{said}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    // It exits with 0 after some faults, such as a wrong count of free blocks. Its guess that a date
    // after 2310 was meant to be one before 1970 is no fault.
    let questions = said.matches("? no").count();
    assert_eq!(
        questions,
        said.matches("are likely pre-1970").count(),
        "{said}"
    );
}

/// Checks that the image holds what `listing` says.
pub fn check_contents(image: &File, listing: &Listing) {
    // The writer puts a folder in the place of any other file of this name.
    let kept = listing
        .iter()
        .filter(|(path, _)| path[..] != b"lost+found"[..]);
    let mut questions = Vec::new();
    for (path, inode) in kept.step_by(listing.len() / MAX_PATHS + 1) {
        questions.extend(questions_about(path, inode));
    }
    let answers = ask(image, &questions);
    assert_eq!(answers.len(), questions.len());
    for (question, answer) in questions.iter().zip(answers) {
        question.check(&answer, image);
    }
}

struct Question<'a> {
    command: Vec<u8>,
    expected: Expected<'a>,
}

enum Expected<'a> {
    /// The answer has each of these, with every run of white space made one space.
    Phrases(Vec<String>),
    /// The answer is the number of a block that has these bytes.
    Block(&'a [u8]),
    Hole,
}

impl Question<'_> {
    fn check(&self, answer: &str, image: &File) {
        let command = self.command.escape_ascii();
        match &self.expected {
            Expected::Phrases(phrases) => {
                for phrase in phrases {
                    assert!(
                        answer.contains(phrase),
                        "{command}: no {phrase:?} in {answer:?}"
                    );
                }
            }
            Expected::Block(bytes) => {
                let number: u64 = answer.trim().parse().expect("bmap prints a number");
                let mut block = [0; BLOCK_BYTES];
                image
                    .read_exact_at(&mut block, number * BLOCK_BYTES as u64)
                    .unwrap();
                assert!(
                    block == **bytes,
                    "{command}: block {number} has other bytes"
                );
            }
            Expected::Hole => assert_eq!(answer.trim(), "0", "{command}"),
        }
    }
}

fn questions_about<'a>(path: &[u8], inode: &'a Inode) -> Vec<Question<'a>> {
    let question = |verb: &str, argument: &[u8], expected| {
        let command = [verb.as_bytes(), b" /", path, b" ", argument].concat();
        Question { command, expected }
    };
    let mut questions = vec![question(
        "stat",
        b"",
        Expected::Phrases(stat_phrases(inode)),
    )];
    for (name, value) in &inode.xattrs {
        if KEPT_XATTRS
            .iter()
            .any(|prefix| name.starts_with(prefix.as_bytes()) && name.len() > prefix.len())
        {
            questions.push(question(
                "ea_get -x",
                name,
                Expected::Phrases(vec![xattr_phrase(name, value)]),
            ));
        }
    }
    match &inode.kind {
        InodeKind::File { blocks, .. } => {
            for (number, expected) in sample(blocks) {
                questions.push(question("bmap", number.to_string().as_bytes(), expected));
            }
        }
        // `stat` shows a shorter one, which lies in the inode.
        InodeKind::Symlink(target) if target.len() >= 60 => {
            let phrase = String::from_utf8_lossy(target).into_owned();
            questions.push(question("cat", b"", Expected::Phrases(vec![phrase])));
        }
        _ => {}
    }
    questions
}

/// Some blocks of a file, and the holes that follow them.
fn sample(blocks: &BTreeMap<u64, Vec<u8>>) -> Vec<(u64, Expected<'_>)> {
    let mut sample = Vec::new();
    for (&number, bytes) in blocks.iter().rev().step_by(blocks.len() / MAX_BLOCKS + 1) {
        sample.push((number, Expected::Block(bytes)));
        if !blocks.contains_key(&(number + 1)) {
            sample.push((number + 1, Expected::Hole));
        }
    }
    sample
}

fn stat_phrases(inode: &Inode) -> Vec<String> {
    let device = |major, minor| format!("Device major/minor number: {major:02}:{minor:02} ");
    let (kind, detail) = match &inode.kind {
        InodeKind::Folder => ("directory", "EXTENTS:".into()),
        InodeKind::Fifo => ("FIFO", "Size: 0 ".into()),
        InodeKind::File { size_bytes, .. } => {
            ("regular", format!("Project: 0 Size: {size_bytes} "))
        }
        InodeKind::Symlink(target) if target.len() < 60 => (
            "symlink",
            format!("Fast link dest: \"{}\"", String::from_utf8_lossy(target)),
        ),
        InodeKind::Symlink(target) => ("symlink", format!("Project: 0 Size: {} ", target.len())),
        InodeKind::CharacterDevice(major, minor) => ("character special", device(major, minor)),
        InodeKind::BlockDevice(major, minor) => ("block special", device(major, minor)),
    };
    vec![
        format!("Type: {kind} Mode: 0{:03o} ", inode.mode),
        format!(
            "User: {} Group: {} ",
            inode.uid.cast_signed(),
            inode.gid.cast_signed()
        ),
        time_phrase(inode.modified),
        detail,
    ]
}

/// ext4 keeps 32 bits of the seconds, and below the nanoseconds, which span of 2³² seconds from 1901 on they are in.
fn time_phrase(nanoseconds: i128) -> String {
    let earliest = i128::from(i32::MIN);
    let seconds = nanoseconds
        .div_euclid(SECOND)
        .clamp(earliest, earliest + (4 << 32) - 1);
    let extra = (nanoseconds.rem_euclid(SECOND) << 2) | ((seconds - earliest) >> 32);
    format!("mtime: {:#010x}:{extra:08x} ", seconds as u32)
}

fn xattr_phrase(name: &[u8], value: &[u8]) -> String {
    let mut value = value.to_vec();
    if name.starts_with(b"system.") {
        // `debugfs` gives 0 as the ID of an ACL's entry that has none.
        for entry in value[4..]
            .chunks_mut(8)
            .filter(|entry| !matches!(entry[0], 0x02 | 0x08))
        {
            entry[4..].fill(0);
        }
    }
    if value.is_empty() {
        return "(0) ".into();
    }
    let hex: String = value.iter().map(|byte| format!("{byte:02x} ")).collect();
    format!("({}) = {hex}", value.len())
}

/// Runs all the commands in one `debugfs`, and returns what each has printed.
fn ask(image: &File, questions: &[Question<'_>]) -> Vec<String> {
    let mut script = memory_file();
    for question in questions {
        script
            .write_all(&[&question.command[..], b"\n"].concat())
            .unwrap();
    }
    script.rewind().unwrap();
    let output = Command::new("debugfs")
        .args(["-f", "-"])
        .arg(path_for_others(image))
        .stdin(script)
        .output();
    let output = output.expect("e2fsprogs is installed");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    let mut answers = Vec::new();
    // It prints each command after a prompt, and then the answer.
    for exchange in String::from_utf8_lossy(&output.stdout)
        .split("debugfs: ")
        .skip(1)
    {
        let (_command, answer) = exchange.split_once('\n').expect("a command ends its line");
        answers.push(
            answer
                .split_whitespace()
                .flat_map(|word| [word, " "])
                .collect(),
        );
    }
    answers
}
