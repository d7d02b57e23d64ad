//! Container images of any shape, written as ext4 of any size, which e2fsprogs must find sound and faithful.

#![no_main]

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use snapblk_cache::Code;
use snapblk_cache::model::block::{BLOCK_BYTES, SECTOR_BYTES};
use snapblk_fuzz::archive::{Archive, Format, memory_file};
use snapblk_fuzz::e2fsprogs;
use snapblk_fuzz::entry::{Entry, Piece, file};
use snapblk_snapshotter::fuzzing::{InodeKind, Unpacked};

/// So few that entries meet: they replace, hide and lead through each other.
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
const BLOCK: u64 = BLOCK_BYTES as u64;
const GROUP_BYTES: u64 = 128 << 20;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // A run is too slow for the fuzzer to build long inputs byte by byte, so the first one asks for noise to follow.
    let Some((&count, input)) = input.split_first() else {
        return;
    };
    let mut noise = vec![0; usize::from(count) * 8];
    blake3::Hasher::new()
        .update(input)
        .finalize_xof()
        .fill(&mut noise);
    run(&mut Unstructured::new(&[input, &noise].concat()))
        .expect("input that runs out reads as zeroes");
});

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let size_bytes = disk_size(input)?;
    let mut layers = vec![large_layer(input)?];
    let mut small_layers = Vec::new();
    for _ in 0..input.int_in_range(1..=3)? {
        small_layers.push(memory_file());
        for _ in 0..input.int_in_range(0..=10)? {
            append_if_accepted(&small_layers, &entry(input)?);
        }
    }
    layers.extend(small_layers);
    let unpacked = Unpacked::from_layers(layers).expect("each entry was accepted before");

    let listing = unpacked.list();
    let image = memory_file();
    match unpacked.write_ext4(size_bytes, &image) {
        Ok(()) => {
            e2fsprogs::check_consistency(&image);
            e2fsprogs::check_contents(&image, &listing);
        }
        Err(error) if error.code == Code::Usage => assert!(size_bytes.is_some(), "{error:?}"),
        Err(error) => assert_eq!(error.code, Code::Unsupported, "{error:?}"),
    }
    Ok(())
}

/// The default, or a size that is barely enough, or one that ends a few blocks into a group.
fn disk_size(input: &mut Unstructured<'_>) -> Result<Option<u64>> {
    let groups = match input.int_in_range(0..=15)? {
        0..=3 => return Ok(None),
        4..=7 => 0,
        8..=14 => input.int_in_range(1..=260)?,
        _ => input.int_in_range(1..=4100)?,
    };
    let sectors = input.int_in_range(1..=u64::from(u16::MAX))?;
    Ok(Some(groups * GROUP_BYTES + sectors * SECTOR_BYTES))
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

/// A layer that takes one structure of ext4 to where it gains a level or meets its limit, or an empty one.
///
/// The larger it is, the longer it takes, and so the rarer it is.
fn large_layer(input: &mut Unstructured<'_>) -> Result<File> {
    let layer = memory_file();
    match input.int_in_range(0..=999)? {
        0..=799 => {}
        800..=929 => add_crowd(
            &layer,
            input.int_in_range(1..=600)?,
            input.int_in_range(1..=255)?,
        ),
        930..=993 => add_scattered_file(&layer, input.int_in_range(1..=1500)?),
        // The root of an index has room for 508 leaves, and a leaf for 15 such names.
        994..=997 => add_crowd(&layer, input.int_in_range(7600..=8300)?, 255),
        _ => add_hard_links(&layer, input.int_in_range(64_999..=65_001)?),
    }
    Ok(layer)
}

fn add_crowd(layer: &File, files: usize, name_bytes: usize) {
    for number in 0..files {
        let mut name = number.to_string().into_bytes();
        name.resize(name_bytes.max(name.len()), 0xe9);
        let kind = if number % 5 == 0 {
            InodeKind::Folder
        } else {
            InodeKind::Fifo
        };
        append(
            layer,
            &Entry::plain([b"crowd/", &name[..]].concat(), kind),
            Format::Gnu,
        );
    }
}

fn add_scattered_file(layer: &File, extents: u64) {
    let piece = |number: u64| Piece {
        offset: number * 2 * BLOCK,
        bytes: number.to_string().into(),
    };
    let pieces: Vec<Piece> = (0..extents).map(piece).collect();
    let kind = file(extents * 2 * BLOCK, &pieces);
    append(
        layer,
        &Entry {
            pieces,
            ..Entry::plain("scattered".into(), kind)
        },
        Format::Pax,
    );
}

fn add_hard_links(layer: &File, names: u32) {
    let first = Entry::plain("links/0".into(), InodeKind::Fifo);
    append(layer, &first, Format::Gnu);
    for number in 1..names {
        let path = format!("links/{number}").into();
        append(
            layer,
            &Entry {
                path,
                hard_link: Some(first.path.clone()),
                ..first.clone()
            },
            Format::Gnu,
        );
    }
}

/// One entry at a time, since a whole layer may be longer than one allocation.
fn append(mut layer: &File, entry: &Entry, format: Format) {
    let mut archive = Archive::default();
    archive.add(entry, format);
    layer.write_all(&archive.bytes).unwrap();
}
