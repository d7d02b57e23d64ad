//! The layers of container images, whose entries replace, hide and lead through each other.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use snapblk_cache::Code;
use snapblk_snapshotter::fuzzing::{InodeKind, Unpacked};

use crate::archive::{Archive, Format, memory_file};
use crate::entry::Entry;

/// So few that entries meet.
const NAMES: [&[u8]; 10] = [
    b"a",
    b"b",
    b"c",
    b"d",
    b"\xe9\xff",
    b"..",
    b"lost+found",
    b".wh.a",
    b".wh.b",
    b".wh..wh..opq",
];

/// Up to three layers of up to ten entries, which an import accepts.
pub fn small_layers(input: &mut Unstructured<'_>) -> Result<Vec<File>> {
    let mut layers = Vec::new();
    for _ in 0..input.int_in_range(1..=3)? {
        layers.push(memory_file());
        for _ in 0..input.int_in_range(0..=10)? {
            append_if_accepted(&layers, &entry(input)?);
        }
    }
    Ok(layers)
}

fn path(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let mut names = Vec::new();
    for _ in 0..input.int_in_range(1..=3)? {
        names.push(*input.choose(&NAMES)?);
    }
    Ok(names.join(&b'/'))
}

fn entry(input: &mut Unstructured<'_>) -> Result<Entry> {
    let own_path = path(input)?;
    let entry = match input.int_in_range(0..=7)? {
        0..=5 => Entry::arbitrary(input, own_path, Format::Pax)?,
        6 => {
            let start = *input.choose(&[&b""[..], b"/"])?;
            Entry::plain(
                own_path,
                InodeKind::Symlink([start, &path(input)?].concat()),
            )
        }
        _ => Entry {
            hard_link: Some(path(input)?),
            ..Entry::plain(own_path, InodeKind::Fifo)
        },
    };
    Ok(entry)
}

/// Leaves out an entry whose path leads through a file or a loop of symlinks, and a hard link to nothing.
fn append_if_accepted(layers: &[File], entry: &Entry) {
    let mut top = layers.last().expect("there is a layer");
    let length = top.metadata().unwrap().len();
    append(top, entry, Format::Pax);
    if let Err(error) = Unpacked::from_layers(
        layers
            .iter()
            .map(|layer| layer.try_clone().unwrap())
            .collect(),
    ) {
        assert_eq!(error.code, Code::Corrupt, "{error:?}");
        top.set_len(length).unwrap();
    }
    top.seek(SeekFrom::End(0)).unwrap();
}

/// One entry at a time, since a whole layer may be longer than one allocation.
pub fn append(mut layer: &File, entry: &Entry, format: Format) {
    let mut archive = Archive::default();
    archive.add(entry, format);
    layer.write_all(&archive.bytes).unwrap();
}
